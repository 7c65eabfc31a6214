#pragma once

#include "core/fp8_scale.h"
#include "protocol/window_layout.h"

namespace ferry {

inline constexpr i32 kMaxPanelBytes = 16384;

// A ring must hold one panel from every rank, or a token's sum could wait for its own credit.
inline i64 least_ring_bytes(int ranks) { return greater(ranks, 2) * i64{kMaxPanelBytes}; }

// A dispatch stages each token once and a combine each term, so a dispatch needs less, and stays in cache.
inline i64 ring_bytes_for(StepKind kind, i64 ring_bytes) {
  return kind == StepKind::kDispatch ? greater<i64>(ring_bytes / 3, 2 * kMaxPanelBytes) : ring_bytes;
}

// How one step cuts a ring into slots. Item i of a rank's step passes through slot i % slots of its ring.
struct Ring {
  i32 slots = 1;
  i32 slot_bytes = 0;

  static Ring of(i64 ring_bytes, i32 item_bytes) {
    const i32 slot_bytes = round_up(item_bytes, 128);
    return {static_cast<i32>(lesser<i64>(ring_bytes / slot_bytes, kMaxSlots)), slot_bytes};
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
FERRY_HD u64 stamp(u64 epoch, i32 item) { return epoch + static_cast<u64>(item) + 1; }

// A range of a row's columns with their scales. In a ring slot or a buffer the scales follow the values.
struct Panel {
  i32 first_column;
  i32 columns;
  i32 value_bytes;
  i32 first_word;
  i32 words;

  [[nodiscard]] FERRY_HD i32 scale_offset() const { return round_up(value_bytes, 16); }
  [[nodiscard]] FERRY_HD i32 bytes() const { return scale_offset() + round_up(4 * words, 16); }
};

// Rows of any width cross as panels of at most `kMaxPanelBytes`: first panel 0 of every row, then panel 1.
struct RowFormat {
  i32 hidden = 0;
  i32 element_bytes = 0;
  i32 scale_words = 0;
  i32 panels = 1;
  i32 panel_columns = 0;
  i32 panel_words = 0;

  static RowFormat of(i32 hidden, i32 element_bytes, i32 scale_words) {
    constexpr i32 kColumnStep = 4 * kScaleGroup;  // keeps a packed scale word with its values
    RowFormat format{hidden, element_bytes, scale_words};
    for (i32 parts = greater(1, hidden * element_bytes / kMaxPanelBytes);; ++parts) {
      format.panel_columns = round_up(ceil_div(hidden, parts), kColumnStep);
      format.panels = ceil_div(hidden, format.panel_columns);
      format.panel_words = ceil_div(scale_words, format.panels);
      for (const i32 group : {kScaleGroup, kColumnStep}) {
        if (scale_words == ceil_div(hidden, group)) format.panel_words = format.panel_columns / group;
      }
      if (format.panel(0).bytes() <= kMaxPanelBytes) return format;
    }
  }

  [[nodiscard]] FERRY_HD Panel panel(i32 index) const {
    const i32 first_column = index * panel_columns;
    const i32 columns = lesser(panel_columns, hidden - first_column);
    const i32 first_word = lesser(index * panel_words, scale_words);
    return {first_column, columns, columns * element_bytes, first_word,
            lesser(panel_words, scale_words - first_word)};
  }
};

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
