#pragma once

#include "protocol/bank_layout.h"

namespace ferry {

inline constexpr i32 kMaxPanelBytes = 16384;

// Rows are cut at multiples of this, which keeps a packed scale word with its values and a piece with its
// flag.
inline constexpr i32 kColumnStep = 512;
static_assert(kColumnStep % kFlagSpacing == 0);

// A range of a row's columns with their scales. In a ring slot or a buffer the scales follow the values.
struct Panel {
  i32 first_column;
  i32 columns;
  i32 value_bytes;
  i32 first_word;
  i32 words;

  [[nodiscard]] FERRY_HD i32 scale_offset() const { return (value_bytes + 15) & ~15; }
  [[nodiscard]] FERRY_HD i32 bytes() const { return scale_offset() + ((4 * words + 15) & ~15); }
};

// A row as it travels, cut into panels. The rings carry panel 0 of every row, then panel 1.
struct RowFormat {
  i32 hidden = 0;
  i32 element_bytes = 0;
  i32 scale_words = 0;
  i32 word_bits = 0;   // a scale word goes with this many bits' worth of columns
  i32 slot_bytes = 0;  // of the row in a bank
  i32 panels = 1;
  i32 panel_columns = 0;

  // With the fewest panels that fit a ring's slots.
  static RowFormat of(i32 hidden, i32 element_bytes, i32 scale_words) {
    RowFormat format{hidden, element_bytes, scale_words, bits_for(kColumnStep)};
    while (ceil_div(hidden, 1 << format.word_bits) < scale_words) --format.word_bits;
    format.slot_bytes = round_up(format.whole().bytes(), kFlagSpacing);
    for (i32 parts = max(1, hidden * element_bytes / kMaxPanelBytes);; ++parts) {
      format.panel_columns = round_up(ceil_div(hidden, parts), kColumnStep);
      format.panels = ceil_div(hidden, format.panel_columns);
      if (format.panel(0).bytes() <= kMaxPanelBytes) return format;
    }
  }

  // The same row cut in half `bits` times. The last panels may have no columns, or fewer than none.
  [[nodiscard]] FERRY_HD RowFormat halved(i32 bits) const {
    RowFormat format = *this;
    format.panels = 1 << bits;  // NOLINT(clang-analyzer-core.BitwiseShift): `bits` is never negative
    format.panel_columns = static_cast<i32>(round_up<u32>((hidden + format.panels - 1) >> bits, kColumnStep));
    return format;
  }

  [[nodiscard]] FERRY_HD Panel panel(i32 index) const {
    const i32 first_column = index * panel_columns;
    const i32 columns = min(panel_columns, hidden - first_column);
    const i32 first_word = min(first_column >> word_bits, scale_words);
    return {first_column, columns, columns * element_bytes, first_word,
            min(panel_columns >> word_bits, scale_words - first_word)};
  }

  // Of an item in a ring that has `panel_items` for each panel. A peer may have named any item.
  [[nodiscard]] FERRY_HD Panel panel_of_item(i32 item, i32 panel_items) const {
    return panel(min(item / max(1, panel_items), panels - 1));
  }

  // A bank's slot holds a row this way, however its sender cut it.
  [[nodiscard]] FERRY_HD Panel whole() const { return {0, hidden, hidden * element_bytes, 0, scale_words}; }
};

// Of a panel of the whole row that starts at `row`.
FERRY_HD RowPlace place_of(std::byte* row, const RowFormat& format, const Panel& panel) {
  return {row + i64{panel.first_column} * format.element_bytes,
          row + format.whole().scale_offset() + panel.first_word * sizeof(u32), sizeof(u32)};
}

FERRY_HD RowPlace place_of(const RowSlot& slot, const RowFormat& format) {
  return {slot.data, slot.data + format.whole().scale_offset(), sizeof(u32)};
}

}  // namespace ferry
