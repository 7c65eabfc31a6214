#pragma once

#include "protocol/row_format.h"
#include "protocol/window_layout.h"

namespace ferry {

// How one step cuts a ring into slots. Item i of a rank's step passes through slot i % slots of its ring.
struct Ring {
  i32 slots = 1;
  i32 slot_bytes = 0;

  static Ring of(i64 ring_bytes, i32 item_bytes) {
    const i32 slot_bytes = round_up(item_bytes, 128);
    return {static_cast<i32>(min<i64>(ring_bytes / slot_bytes, kMaxSlots)), slot_bytes};
  }

  [[nodiscard]] FERRY_HD i32 slot(i32 item) const {
    return static_cast<i32>(static_cast<u32>(item) % static_cast<u32>(slots));
  }
  [[nodiscard]] FERRY_HD bool first_lap(i32 item) const { return item < slots; }

  [[nodiscard]] FERRY_HD std::byte* memory(const Window& window, i32 item) const {
    return slot_memory(window, slot(item));
  }
  [[nodiscard]] FERRY_HD std::byte* slot_memory(const Window& window, i32 number) const {
    return window.ring() + i64{number} * slot_bytes;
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
