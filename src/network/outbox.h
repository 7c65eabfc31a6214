#pragma once

#include "network/parcel.h"
#include "protocol/ring.h"

// How a kernel sends to other nodes: it posts letters in pinned host memory, and the porter turns them into
// parcels, in the order of their numbers.
namespace ferry {

// What a gateway must know about a step through the rings.
struct Duty {
  u64 step = 0;
  u64 epoch = 0;
  Ring ring;
  bool sums = false;  // the rest is for a combine
  DType dtype = DType::kFloat32;
  RowFormat format;
  i32 side_width = 0;
  i32 summing_warps = 0;  // that wait for a `SumOrder`
  i32 panel_items[kMaxRanks];
  bool sends_side[kMaxRanks];

  FERRY_HD void begin(const Standing& standing, const Header& own, const Ring& its_ring,
                      const RowFormat& its_format) {
    step = standing.number;
    epoch = standing.epoch;
    ring = its_ring;
    sums = own.signature.kind == StepKind::kCombine;
    dtype = own.signature.dtype;
    format = its_format;
    side_width = own.signature.scale_words;
  }

  FERRY_HD void note(i32 rank, const Header& header) {
    panel_items[rank] = header.panel_items;
    sends_side[rank] = header.sends_side != 0;
  }
};

// One record for one peer.
struct alignas(16) Order {
  Record kind;
  i32 peer;
  u64 value;
  u64 word;  // a signal's value, an errand's columns, or where in the outbox the bytes are
  i32 bytes;
  bool in_dock;  // in place of the outbox
};

struct Letter {
  static constexpr i32 kMostOrders = 4 * kMaxRanks;
  static constexpr i32 kHoldsDuty = -1;  // as `num_orders`

  // Neither a row in the log format nor an index step's `TileRecord` is sent in pieces.
  static constexpr i32 kWidestLogRow = 16384;
  static constexpr i32 kLargestTileRecord = 8 * (kMaxRanks + (kMaxRanks + kMaxTopk) * kTileTokens);
  static constexpr i32 kBytes = greater(2 * kWidestLogRow + 512, kLargestTileRecord);

  u64 posted;  // its number plus 1: written last, with release
  i32 num_orders;
  Order orders[kMostOrders];
  alignas(128) std::byte content[kBytes];
};
static_assert(sizeof(Duty) <= Letter::kBytes && kMaxTallyColumns * sizeof(i32) <= Letter::kBytes);

// With GPUDirect, the porter asks the kernel to sum a run of errands and send that home.
struct alignas(128) SumOrder {
  u64 posted;  // its number plus 1: written last, with release
  u64 taken;   // the same, once the kernel has read it
  i32 home;
  i32 count;  // 0 if the warp that takes this has no more to do in the step
  Errand terms[kMaxTopk];
};

// Drafts of manifests follow it, one for each bank and rank.
struct Outbox {
  static constexpr u64 kLetters = 256;
  static constexpr u64 kSums = 256;

  alignas(128) u64 taken;        // letters that the porter is done with
  alignas(128) u64 handed_over;  // and whose parcels the port has sent
  alignas(128) u64 duty_done;    // the last step whose errands it has run
  SumOrder sums[kSums];
  Letter letters[kLetters];

  static i64 bytes(i64 ranks, const SlotLayout& slots) {
    return round_up<i64>(i64{sizeof(Outbox)} + kBanks * ranks * slots.manifest_bytes, 4096);
  }

  [[nodiscard]] FERRY_HD std::byte* start() { return reinterpret_cast<std::byte*>(this); }

  [[nodiscard]] FERRY_HD Manifest draft(i32 bank, i32 rank, const SlotLayout& slots) {
    return slots.manifest_at(start() + sizeof(Outbox) + (i64{rank} * kBanks + bank) * slots.manifest_bytes);
  }
};

}  // namespace ferry
