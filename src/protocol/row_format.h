#pragma once

#include "core/casts.h"
#include "protocol/slot_layout.h"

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

  [[nodiscard]] FERRY_HD i32 scale_offset() const { return round_up(value_bytes, 16); }
  [[nodiscard]] FERRY_HD i32 bytes() const { return scale_offset() + round_up(4 * words, 16); }
};

// A row as it travels, cut into panels. The rings carry panel 0 of every row, then panel 1.
struct RowFormat {
  i32 hidden = 0;
  i32 element_bytes = 0;
  i32 scale_words = 0;
  i32 word_columns = 0;  // columns that each scale word goes with; 0 if the words follow no known cast
  i32 panels = 1;
  i32 panel_columns = 0;
  i32 panel_words = 0;

  // With the fewest panels that fit a ring's slots.
  static RowFormat of(i32 hidden, i32 element_bytes, i32 scale_words) {
    RowFormat whole{hidden, element_bytes, scale_words};
    for (const i32 columns : {32, kLargestScaleGroup, kColumnStep}) {
      if (scale_words == ceil_div(hidden, columns)) whole.word_columns = columns;
    }
    for (i32 parts = greater(1, hidden * element_bytes / kMaxPanelBytes);; ++parts) {
      const RowFormat format = whole.cut(parts);
      if (format.panel(0).bytes() <= kMaxPanelBytes) return format;
    }
  }

  // The same row in at most `parts` panels.
  [[nodiscard]] FERRY_HD RowFormat cut(i32 parts) const {
    RowFormat format = *this;
    format.panel_columns = round_up(ceil_div(hidden, parts), kColumnStep);
    format.panels = ceil_div(hidden, format.panel_columns);
    if (scale_words == 0) return format;
    format.panel_words =
        word_columns != 0 ? format.panel_columns / word_columns : ceil_div(scale_words, format.panels);
    return format;
  }

  [[nodiscard]] FERRY_HD Panel panel(i32 index) const {
    const i32 first_column = index * panel_columns;
    const i32 columns = lesser(panel_columns, hidden - first_column);
    const i32 first_word = lesser(index * panel_words, scale_words);
    return {first_column, columns, columns * element_bytes, first_word,
            lesser(panel_words, scale_words - first_word)};
  }

  // A bank's slot holds a row this way, however its sender cut it.
  [[nodiscard]] FERRY_HD Panel whole() const { return {0, hidden, hidden * element_bytes, 0, scale_words}; }
  [[nodiscard]] FERRY_HD i32 slot_bytes() const { return round_up(whole().bytes(), kFlagSpacing); }
};

}  // namespace ferry
