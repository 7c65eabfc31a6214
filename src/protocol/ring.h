#pragma once

#include "protocol/row_format.h"
#include "protocol/window_layout.h"

namespace ferry {

// A ring must hold one panel from every rank that a token can go to, or its sum could wait for its own
// credit.
inline i64 least_ring_bytes(int ranks) { return max(min(ranks, kMaxTopk), 2) * i64{kMaxPanelBytes}; }

// A dispatch stages each token once and a combine each term, so a dispatch needs less, and stays in cache.
inline i64 ring_bytes_for(StepKind kind, i64 ring_bytes) {
  return kind == StepKind::kDispatch ? max<i64>(ring_bytes / 3, 2 * kMaxPanelBytes) : ring_bytes;
}

// How one step cuts a ring into slots. Item i of a rank's step passes through slot i % slots of its ring.
struct Ring {
  i32 slots = 1;
  i32 slot_bytes = 0;

  static Ring of(i64 ring_bytes, i32 item_bytes) {
    const i32 slot_bytes = round_up(item_bytes, 128);
    return {static_cast<i32>(min<i64>(ring_bytes / slot_bytes, kMaxSlots)), slot_bytes};
  }

  // For a combine on the GPUs of one node. Senders that do not sum fill a slot at once, so a part of the ring
  // keeps them busy, and that much stays in L2. Narrow rows need a larger part. All ranks must cut alike.
  [[nodiscard]] Ring part_for_l2(i64 ring_bytes) const {
    const i32 percent = 42 + (232 << 10) / slot_bytes;
    const i64 enough = max<i64>(ring_bytes * percent / 100 / slot_bytes, kMaxTopk);
    return {static_cast<i32>(min<i64>(slots, enough)), slot_bytes};
  }

  [[nodiscard]] FERRY_HD i32 slot(i32 item) const {
    return static_cast<i32>(static_cast<u32>(item) % static_cast<u32>(slots));
  }
  [[nodiscard]] FERRY_HD bool first_lap(i32 item) const { return item < slots; }

  [[nodiscard]] FERRY_HD std::byte* memory(const Window& window, i32 item) const {
    return window.ring() + i64{slot(item)} * slot_bytes;
  }
};

// The value of a signal about `item`. After each step the epoch grows by the most items that any ring
// carried, so a signal never needs resetting.
FERRY_HD u64 sequence_value(u64 epoch, i32 item) { return epoch + static_cast<u64>(item) + 1; }

// An item's number, split into its panel and its row among the `count` rows of each panel.
struct PanelItem {
  i32 panel;
  i32 index;

  FERRY_HD static PanelItem of(i32 item, i32 count) {
    if (item < count) return {0, item};
    return {item / count, item % count};
  }
};

}  // namespace ferry
