#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ferry/limits.h"

// Marks code that both backends compile.
#ifdef __CUDACC__
#define FERRY_HD __host__ __device__ __forceinline__
#else
#define FERRY_HD inline __attribute__((always_inline))
#endif

namespace ferry {

using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <class T>
FERRY_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FERRY_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// By value, because device code cannot bind a reference to a host constant.
template <class T>
FERRY_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FERRY_HD constexpr T max(T a, T b) {
  return b > a ? b : a;
}

FERRY_HD int count_bits(u32 bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

FERRY_HD int count_bits_below(u32 bits, int position) { return count_bits(bits & ((1U << position) - 1)); }

// The position of the highest bit that is set, or 0.
FERRY_HD i32 last_bit(u32 bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<i32>(bits | 1U));
#else
  return 31 - __builtin_clz(bits | 1U);
#endif
}

// The fewest bits that can number `count` things.
FERRY_HD i32 bits_for(i32 count) { return count <= 1 ? 0 : last_bit(count - 1) + 1; }

FERRY_HD bool has_bit(u32 bits, int position) { return ((bits >> position) & 1U) != 0; }

// `std::bit_cast` for device code too.
template <class To, class From>
FERRY_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// A two-dimensional view with strides in bytes.
struct Matrix {
  std::byte* data = nullptr;
  i64 row_stride = 0;
  i64 column_stride = 0;

  // In the padded layout the rows may lie in groups that are apart, and then only `row` finds them.
  i64 group_stride = 0;
  i32 group_rows = 0;

  [[nodiscard]] FERRY_HD std::byte* row(i32 number) const {
    if (group_rows == 0) return data + number * row_stride;
    const u32 group = static_cast<u32>(number) / static_cast<u32>(group_rows);
    return data + group * group_stride + (number - group * group_rows) * row_stride;
  }

  bool operator==(const Matrix&) const = default;

  // True if every row is a whole number of aligned 16-byte vectors.
  [[nodiscard]] bool has_vector_rows(i32 columns, i32 element_bytes) const {
    const i64 bits = ferry::bit_cast<i64>(data) | row_stride | group_stride | i64{columns} * element_bytes;
    return column_stride == element_bytes && bits % 16 == 0;
  }

  // For a matrix that is known to have no groups, so that a kernel holds no code for them.
  [[nodiscard]] FERRY_HD Matrix ungrouped() const { return {data, row_stride, column_stride}; }

  [[nodiscard]] FERRY_HD std::byte* at(i64 row, i64 column) const {
    return data + row * row_stride + column * column_stride;
  }

  template <class T>
  [[nodiscard]] FERRY_HD T& get(i64 row, i64 column) const {
    return *reinterpret_cast<T*>(at(row, column));
  }
};

FERRY_HD i64 id_at(const Matrix& ids, bool wide, i32 token, i32 slot) {
  return wide ? ids.get<i64>(token, slot) : ids.get<i32>(token, slot);
}

// Where one row and its scales start.
struct RowPlace {
  std::byte* values = nullptr;
  std::byte* scales = nullptr;
  i32 scale_stride = 0;

  FERRY_HD static RowPlace of(const Matrix& rows, const Matrix& scales, i32 row) {
    return {rows.row(row), scales.row(row), static_cast<i32>(scales.column_stride)};
  }
};

}  // namespace ferry
