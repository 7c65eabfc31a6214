#pragma once

#include "protocol/row_format.h"

// What the copies, sums and casts of both backends read.
namespace ferry {

// One row of a sum, at the first column to be summed.
struct alignas(16) Addend {
  const std::byte* data;
  i32 stride;  // bytes from one column to the next
  float weight;

  FERRY_HD static Addend of(const Matrix& matrix, i32 row, const Panel& panel, float weight = 1.0F) {
    return {matrix.row(row) + panel.first_column * matrix.column_stride,
            static_cast<i32>(matrix.column_stride), weight};
  }
};

inline constexpr int kMaxAddends = kMaxBiases + kMaxTopk;

// The values of a row that go into one panel of its travelling form.
struct InputPanel {
  Addend row;
  i32 columns;
  i32 element_bytes;
};

}  // namespace ferry
