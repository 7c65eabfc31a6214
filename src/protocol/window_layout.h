#pragma once

#include "protocol/bank_layout.h"

namespace ferry {

inline constexpr int kMaxSlots = 1024;

// What a rank may write to a peer ahead of a header.
inline constexpr i64 kHeaderPayloadBytes = 17 << 10;

struct ForwardBufferHead;
struct ProxyFifo;

// The addresses at which steps find the other nodes. All is 0 if there are none.
struct NetDeviceState {
  std::byte* staging_window;  // where remote ranks write: on a GPU, a second window in host memory
  std::byte* recv_region;     // where their rows go: the staging window, or with GPUDirect the window itself
  ProxyFifo* fifo;            // on a GPU
  std::byte* send_region;     // with GPUDirect
  ForwardBufferHead* forward_buffers[kMaxRanks];  // null unless the rank is remote
  u8 nodes[kMaxRanks];
  u8 gateways[kMaxRanks];         // on each remote rank's node, for this rank's rows
  alignas(128) u64 work_batches;  // that kernels have begun
  u64 work_batches_taken;         // as far as they know
  alignas(128) u64 sums_drawn;
};
static_assert(kMaxRanks <= 256, "`NetDeviceState` holds ranks and nodes in bytes");

// The start of every window.
struct WindowHead {
  // Every rank's window, as mapped in this process; null if it is masked. A captured graph holds none of
  // these. For a rank on another node, see `NetContext::nominal_window_of`.
  std::byte* windows[kMaxRanks];
  Progress progress;
  alignas(128) i64
      wait_nanoseconds[kMaxRanks];  // spent waiting for each rank to join a step; the user may zero it
  Header kept_headers[kMaxHooks][kMaxRanks];  // of hooked calls that later steps have overtaken
  alignas(128) u32 doorbell;                  // CPU backend: 1 while the owner may be asleep
  alignas(128) Header headers[2][kMaxRanks];
  u64 done[kMaxRanks];             // about exposed tensors; see `StepState::done_mark`
  u64 credits[kBanks][kMaxRanks];  // the last hooked message that each rank has taken out of its bank
  alignas(128) u64 turns[kMaxSlots];
  u64 end_of_step[kMaxRanks];  // the last step for which all that a remote rank sends has come; with
                               // `shrink`, any rank
  u32 is_sending;              // with `shrink`: 1 while the owner may write to its peers' banks
  u32 is_expelled;             // and 1 once a peer has forbidden that
  NetDeviceState net_state;
};

// Where everything lives in a window. It depends on no call's shape, and is the same on all ranks.
struct WindowLayout {
  i64 signals = 0;
  i64 payloads = 0;
  i64 flags = 0;
  i64 ring = 0;  // all before this starts as zero
  i64 ring_bytes = 0;
  i64 banks = 0;
  i64 arena = 0;
  BankLayout slots;

  // The operation's state follows the head, where a kernel needs no argument to find it.
  static WindowLayout of(i64 ranks, i64 ring_bytes, const BankLayout& slots, i64 state_bytes = 0) {
    constexpr i64 kPage = 4096;
    WindowLayout layout{.ring_bytes = ring_bytes, .slots = slots};
    layout.signals = round_up(i64{sizeof(WindowHead)} + state_bytes, kPage);
    layout.payloads = layout.signals + ranks * 2 * kMaxSlots * i64{sizeof(u64)};
    layout.flags = round_up(layout.payloads + ranks * 2 * kHeaderPayloadBytes, kPage);
    layout.ring = round_up(layout.flags + kBanks * slots.flags_in_bank() * i64{sizeof(u64)}, kPage);
    layout.banks = round_up(layout.ring + ring_bytes, kPage);
    layout.arena = round_up(layout.banks + kBanks * slots.bank_bytes, kPage);
    return layout;
  }
};

// One rank's window. Every signal has one writer, `from`, and is polled only by the window's owner.
class Window {
 public:
  FERRY_HD Window(std::byte* base, const WindowLayout& layout) : base_(base), layout_(layout) {}

  [[nodiscard]] FERRY_HD WindowHead& head() const { return *reinterpret_cast<WindowHead*>(base_); }
  [[nodiscard]] FERRY_HD Header& header(u64 step, int from) const { return head().headers[step % 2][from]; }
  [[nodiscard]] FERRY_HD std::byte* ring() const { return base_ + layout_.ring; }
  [[nodiscard]] FERRY_HD u64 offset_of(const void* place) const {
    return ferry::bit_cast<u64>(place) - ferry::bit_cast<u64>(base_);
  }

  [[nodiscard]] FERRY_HD const Header* headers(const StepState& step_state) const {
    return step_state.settled ? head().kept_headers[step_state.part.hook]
                              : head().headers[step_state.number % 2];
  }

  [[nodiscard]] FERRY_HD Bank bank(i32 number) const { return bank(number, *this); }

  // With this window's flags, and all else in another.
  [[nodiscard]] FERRY_HD Bank bank(i32 number, const Window& of_rows) const {
    const BankLayout& slots = layout_.slots;
    return {of_rows.base_ + layout_.banks + number * slots.bank_bytes,
            reinterpret_cast<u64*>(base_ + layout_.flags) + number * slots.flags_in_bank(), slots};
  }

  [[nodiscard]] FERRY_HD std::byte* operation_state() const { return base_ + sizeof(WindowHead); }

  [[nodiscard]] FERRY_HD std::byte* header_payload(u64 step, int from) const {
    return base_ + layout_.payloads + (2 * i64{from} + static_cast<i64>(step % 2)) * kHeaderPayloadBytes;
  }

  // From a ring's owner: this slot of my ring is yours to read (dispatch) or to write (combine).
  [[nodiscard]] FERRY_HD u64& invite(int from, int slot) const { return signals(from)[slot]; }

  // To a ring's owner: I have read, or written, this slot of your ring.
  [[nodiscard]] FERRY_HD u64& reply(int from, int slot) const { return signals(from)[kMaxSlots + slot]; }

  // From the owner to itself: keeps a slot's items in order when some of them involve no peer.
  [[nodiscard]] FERRY_HD u64& turn(int slot) const { return head().turns[slot]; }

  [[nodiscard]] FERRY_HD Matrix exposed_rows(const Exposure& exposure, i64 element_bytes) const {
    return {base_ + exposure.rows_offset, exposure.row_stride, element_bytes, exposure.group_stride,
            exposure.group_rows};
  }

  [[nodiscard]] FERRY_HD Matrix exposed_scales(const Exposure& exposure) const {
    return {base_ + exposure.scales_offset, exposure.scale_row_stride, exposure.scale_column_stride,
            exposure.scale_group_stride, exposure.scale_group_rows};
  }

  [[nodiscard]] FERRY_HD RowPlace exposed_row(const Exposure& exposure, i32 row) const {
    return RowPlace::of(exposed_rows(exposure, 0), exposed_scales(exposure), row);
  }

 private:
  [[nodiscard]] FERRY_HD u64* signals(int from) const {
    return reinterpret_cast<u64*>(base_ + layout_.signals) + i64{from} * 2 * kMaxSlots;
  }

  std::byte* base_;
  const WindowLayout& layout_;
};

}  // namespace ferry
