#pragma once

#include "backends/cuda/device/memory.cuh"
#include "network/dock.h"

namespace ferry::gpu {

// Where a kernel finds what ranks on other nodes have sent. In the kernels for one node, no rank is remote.
class Nodes {
 public:
  __device__ explicit Nodes(const Self& self) : self_(self) {}

  [[nodiscard]] __device__ bool are_several() const { return kAcrossNodes && crossing().outbox != nullptr; }
  [[nodiscard]] __device__ i32 node_of(i32 rank) const { return crossing().nodes[rank]; }
  [[nodiscard]] __device__ Outbox& outbox() const { return *crossing().outbox; }
  [[nodiscard]] __device__ std::byte* dock() const { return crossing().dock; }
  [[nodiscard]] __device__ bool use_gpudirect() const { return kAcrossNodes && dock() != nullptr; }
  [[nodiscard]] __device__ Window porch() const { return {crossing().porch, self_.layout}; }

  // False for a number that is no rank.
  [[nodiscard]] __device__ bool is_remote(i32 rank) const {
    return kAcrossNodes && rank >= 0 && rank < self_.ranks && crossing().mirrors[rank] != nullptr;
  }

  // These take a remote rank.
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it forgets that `is_remote` has checked the rank
  [[nodiscard]] __device__ i32 gateway_to(i32 rank) const { return crossing().gateways[rank]; }
  [[nodiscard]] __device__ MirrorHead& mirror_of(i32 rank) const { return *crossing().mirrors[rank]; }

  // The windows in which `peer` signals to this rank, and in which its rows land.
  [[nodiscard]] __device__ Window window_from(i32 peer) const {
    return is_remote(peer) ? porch() : self_.window();
  }
  [[nodiscard]] __device__ Window landing_for(i32 peer) const {
    return {is_remote(peer) ? crossing().landing : self_.base, self_.layout};
  }

  [[nodiscard]] __device__ u64 draw_sum() const {
    return system_word(crossing().sums_drawn).fetch_add(1, cuda::memory_order_relaxed);
  }

  [[nodiscard]] __device__ u64& invitation(i32 home, i32 slot) const {
    return is_remote(home) ? mirror_of(home).invited[slot] : self_.window().invite(home, slot);
  }

  // Waits until the port has every letter so far, which takes no peer.
  __device__ void await_handover() const {
    const u64 letters = system_word(crossing().letters).load(cuda::memory_order_relaxed);
    while (system_word(outbox().handed_over).load(cuda::memory_order_relaxed) < letters) __nanosleep(100);
  }

  // By a warp: calls `visit(rank, is_remote)` for one rank in each lane, until all have had their turn.
  template <class Visit>
  __device__ void for_each_rank(Visit visit) const {
    for_range(0, self_.ranks, kWarpLanes, [&](i32 first) {
      visit(lesser(first + this_lane(), self_.ranks - 1), is_remote(first + this_lane()));
    });
  }

 private:
  [[nodiscard]] __device__ Crossing& crossing() const { return self_.window().head().crossing; }

  const Self& self_;
};

// One letter, which a whole warp writes. Later letters wait behind it, so the warp must wait for no peer
// until it has sent it. In each method, lanes for which `wanted` holds add an order. A place in a peer's
// window is named by the same place in this rank's.
class Post {
 public:
  __device__ explicit Post(const Self& self)
      : self_(self), outbox_(Nodes(self).outbox()), dock_(Nodes(self).dock()) {
    u64 number = 0;
    if (this_lane() == 0) number = take_number();
    __syncwarp();
    number_ = __shfl_sync(kAllLanes, number, 0);
  }

  [[nodiscard]] __device__ std::byte* content() const { return letter().content; }

  // Where the letter's rows go.
  [[nodiscard]] __device__ std::byte* cargo() const {
    return dock_ == nullptr ? content() : dock_ + DockLayout::cargo(number_);
  }

  // `from` is in the outbox.
  __device__ void put(bool wanted, i32 peer, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {Record::kPut, peer, self_.window().offset_of(place)}, from, bytes, nullptr);
  }

  // In these two it is in the cargo.
  __device__ void put_cargo(bool wanted, i32 peer, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {Record::kPut, peer, self_.window().offset_of(place)}, from, bytes, dock_);
  }

  __device__ void relay(bool wanted, i32 gateway, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {Record::kRelay, gateway, self_.window().offset_of(place) - self_.layout.ring}, from,
              bytes, dock_);
  }

  __device__ void signal(bool wanted, i32 peer, const u64& word, u64 value) {
    add(wanted, {Record::kSignal, peer, self_.window().offset_of(&word), value});
  }

  __device__ void errand(bool wanted, i32 gateway, const Errand& errand) {
    add(wanted, {Record::kErrand, gateway, packed(errand), errand.side_columns});
  }

  __device__ void add(bool wanted, const Order& order) {
    const u32 lanes = __ballot_sync(kAllLanes, wanted);
    if (wanted) letter().orders[num_orders_ + count_bits_below(lanes, this_lane())] = order;
    num_orders_ += __popc(lanes);
  }

  // In place of orders.
  [[nodiscard]] __device__ Duty& duty() {
    num_orders_ = Letter::kHoldsDuty;
    return *reinterpret_cast<Duty*>(content());
  }

  // Releases all that the warp wrote.
  __device__ void send() const {
    __syncwarp();
    if (this_lane() == 0) {
      letter().num_orders = num_orders_;
      system_word(letter().posted).store(number_ + 1, cuda::memory_order_release);
    }
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ Letter& letter() const { return outbox_.letters[number_ % Outbox::kLetters]; }

  // The porter waits for nothing but earlier letters and their puts, so room always comes. Only the first in
  // line asks the host, because reads of one word there are served one after another.
  [[nodiscard]] __device__ u64 take_number() const {
    Crossing& crossing = self_.window().head().crossing;
    const u64 number = system_word(crossing.letters).fetch_add(1, cuda::memory_order_relaxed);
    const auto known = system_word(crossing.letters_taken);
    for (u64 taken = 0; number >= (taken = known.load(cuda::memory_order_acquire)) + Outbox::kLetters;) {
      if (number == taken + Outbox::kLetters)
        known.fetch_max(system_word(outbox_.taken).load(cuda::memory_order_acquire),
                        cuda::memory_order_release);
      __nanosleep(100);
    }
    return number;
  }

  __device__ void add_bytes(bool wanted, Order order, const void* from, i64 bytes, const std::byte* dock) {
    order.in_dock = dock != nullptr;
    order.word = bits_as<u64>(from) - bits_as<u64>(order.in_dock ? dock : outbox_.start());
    order.bytes = static_cast<i32>(bytes);
    add(wanted && bytes > 0, order);
  }

  const Self& self_;
  Outbox& outbox_;
  std::byte* dock_;
  u64 number_ = 0;
  i32 num_orders_ = 0;
};

}  // namespace ferry::gpu
