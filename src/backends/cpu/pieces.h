#pragma once

#include <array>
#include <cstring>
#include <span>

#include "backends/cpu/row_math.h"

// Moves one panel of one row, for the rings and the slots alike.
namespace ferry::cpu {

// A panel in its travelling form.
struct Piece {
  const std::byte* values;
  const std::byte* scales;
};

// Brings a panel into its travelling form at `image`. If it has that form already and need not be `staged`,
// its values stay where they are.
inline Piece pack(const DispatchStep& step, const RowMath& math, i32 token, const Panel& panel,
                  std::byte* image, bool staged) {
  std::byte* scales = image + panel.scale_offset();
  if (step.cast.cast != Cast::kNone) {
    const InputPanel input = InputPanel::of(step, token, panel);
    std::memset(scales, 0, std::size_t{4} * panel.words);
    math.cast(step.in_dtype, input.row, input.columns, step.cast, image, scales);
    return {image, scales};
  }
  for (i64 word = 0; word < panel.words; ++word) {
    std::memcpy(scales + 4 * word, step.in_scales.at(token, panel.first_word + word), 4);
  }
  const Addend row = Addend::of(step.in, token, panel);
  if (!staged && row.stride == step.format.element_bytes) return {row.data, scales};
  gather_columns(image, row, panel.columns, step.format.element_bytes);
  return {image, scales};
}

inline void place(const Piece& piece, const Panel& panel, const RowFormat& format, const RowPlace& row) {
  std::memcpy(row.values + i64{panel.first_column} * format.element_bytes, piece.values, panel.value_bytes);
  for (i64 word = 0; word < panel.words; ++word) {
    std::memcpy(row.scales + (panel.first_word + word) * row.scale_stride, piece.scales + 4 * word, 4);
  }
}

inline void zero_gap(const DispatchStep& step, const Gap& gap) {
  for (i32 row = gap.begin; row < gap.end; ++row) {
    std::memset(step.out.row(row), 0, step.format.whole().value_bytes);
    for (i32 word = 0; word < step.format.scale_words; ++word) step.out_scales.get<u32>(row, word) = 0;
  }
}

// Writes this rank's term of an arrival. If terms are by slot, `index` is a row.
inline void write_term(const CombineStep& step, const RowMath& math, i32 index, const Panel& panel,
                       std::byte* out) {
  const RouteTables& route = step.route;
  if (!route.sums_on_each_rank()) {
    return gather_columns(out, Addend::of(step.in, index, panel), panel.columns, step.format.element_bytes);
  }
  std::array<Addend, kMaxTopk> addends{};
  std::size_t count = 0;
  for (const Slot& each : std::span(route.slots + route.slot_at(index, 0), route.topk)) {
    if (each.place >= 0)
      addends[count++] = Addend::of(step.in, each.place, panel, step.weighted ? each.weight : 1.0F);
  }
  math.sum(step.header.signature.dtype, std::span(addends.data(), count), panel.columns, out);
}

}  // namespace ferry::cpu
