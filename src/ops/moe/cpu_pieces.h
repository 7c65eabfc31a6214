#pragma once

#include <array>
#include <cstring>
#include <span>

#include "device/cpu/row_math.h"
#include "ops/moe/peer_view.h"

// Moves one panel of one row, for the rings and the slots alike.
namespace ferry::cpu {

// A panel in its travelling form.
struct Piece {
  const std::byte* values;
  const std::byte* scales;
};

inline void gather_columns(std::byte* out, const Addend& row, i32 columns, i32 element_bytes) {
  for (i64 column = 0; column < columns; ++column)
    std::memcpy(out + column * element_bytes, row.data + column * row.stride, element_bytes);
}

// Brings a panel into its travelling form at `image`. Values that have that form already stay where they are.
inline Piece pack(const DispatchStep& step, const RowMath& math, i32 token, const Panel& panel,
                  std::byte* image) {
  std::byte* scales = image + panel.scale_offset();
  if (step.cast.cast != Cast::kNone) {
    const InputPanel input = input_panel(step, token, panel);
    std::memset(scales, 0, std::size_t{4} * panel.words);
    math.cast(step.in_dtype, input.row, input.columns, step.cast, image, scales);
    return {image, scales};
  }
  for (i64 word = 0; word < panel.words; ++word) {
    std::memcpy(scales + 4 * word, step.in_scales.at(token, panel.first_word + word), 4);
  }
  const Addend row = Addend::of(step.in, token, panel);
  if (row.stride == step.format.element_bytes) return {row.data, scales};
  gather_columns(image, row, panel.columns, step.format.element_bytes);
  return {image, scales};
}

// The places that one piece goes to.
class Places {
 public:
  Places(const RowFormat& format, const Panel& panel) : panel_(panel), element_bytes_(format.element_bytes) {}

  void add_row(const RowPlace& row) {
    values_[value_count_++] = row.values + i64{panel_.first_column} * element_bytes_;
    scales_[count_++] = {row.scales + i64{panel_.first_word} * row.scale_stride, row.scale_stride};
  }

  // In the travelling form.
  void add_image(std::byte* image, bool may_stream) {
    if (may_stream) {
      values_[value_count_++] = image;
    } else {
      cached_values_ = image;
    }
    scales_[count_++] = {image + panel_.scale_offset(), sizeof(u32)};
  }

  void fill(const RowWriter& writer, const Piece& piece) const {
    writer.copy({values_.data(), value_count_}, cached_values_, piece.values, panel_.value_bytes);
    for (const auto& [first, stride] : std::span(scales_.data(), count_)) {
      for (i64 word = 0; word < panel_.words; ++word)
        std::memcpy(first + word * stride, piece.scales + 4 * word, 4);
    }
  }

 private:
  struct Scales {
    std::byte* first;
    i64 stride;
  };

  Panel panel_;
  i32 element_bytes_;
  std::size_t count_ = 0;
  std::size_t value_count_ = 0;
  std::byte* cached_values_ = nullptr;
  std::array<std::byte*, kMaxTopk + 1> values_;  // a row for each top-k slot, and an image
  std::array<Scales, kMaxTopk + 1> scales_;
};

inline void zero_gap(const DispatchStep& step, const Gap& gap) {
  for (i32 row = gap.begin; row < gap.end; ++row) {
    std::memset(step.out.row(row), 0, step.format.whole().value_bytes);
    for (i32 word = 0; word < step.format.scale_words; ++word) step.out_scales.get<u32>(row, word) = 0;
  }
}

// Writes this rank's term of an arrival. If terms are by slot, `index` is a row.
inline void write_term(const CombineStep& step, const RowWriter& writer, i32 index, const Panel& panel,
                       std::byte* out) {
  const RouteTables& route = step.route;
  if (!route.sums_on_each_rank()) {
    const Addend row = Addend::of(step.in, index, panel);
    if (row.stride == step.format.element_bytes)
      return writer.copy({&out, 1}, nullptr, row.data, panel.value_bytes);
    return gather_columns(out, row, panel.columns, step.format.element_bytes);
  }
  std::array<Addend, kMaxTopk> addends{};
  std::size_t count = 0;
  for (const Slot& each : std::span(route.slots + route.slot_at(index, 0), route.topk)) {
    if (each.place >= 0)
      addends[count++] = Addend::of(step.in, each.place, panel, step.weighted ? each.weight : 1.0F);
  }
  writer.sum(moe_signature(step.header).dtype, std::span(addends.data(), count), panel.columns, out);
}

// The same for all of it, as it travels through the slots.
inline void write_whole_term(const CombineStep& step, const RowMath& math, i32 row, std::byte* out) {
  const Panel whole = step.format.whole();
  if (step.log_format) return math.encode_log(step.in.row(row), step.format, out);
  if (!step.casts) return write_term(step, math.cached, row, whole, out);
  math.cast(DType::kBFloat16, Addend::of(step.in, row, whole), whole.columns, {Cast::kFp8}, out,
            out + whole.scale_offset());
}

// Writes a panel of a token's result.
inline void write_sum(const CombineStep& step, const RowWriter& writer, std::span<const Addend> addends,
                      i32 token, const Panel& panel) {
  (step.widens ? writer.sum_wide : writer.sum)(moe_signature(step.header).dtype, addends, panel.columns,
                                               step.out.at(token, panel.first_column));
}

// The same for all of it, from whole terms as they travel.
inline void write_whole_sum(const CombineStep& step, const RowMath& math, std::span<const Addend> addends,
                            i32 token) {
  const Panel whole = step.format.whole();
  if (step.log_format) return math.sum_log(addends, step.format, step.out.row(token));
  if (!step.casts) return write_sum(step, math.cached, addends, token, whole);
  math.sum_fp8(addends.first(step.num_biases), addends.subspan(step.num_biases), whole, step.widens,
               step.out.row(token));
}

}  // namespace ferry::cpu
