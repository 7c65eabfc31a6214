#pragma once

#include <span>

#include "device/addend.h"
#include "device/casts.h"
#include "device/cpu/formats.h"
#include "device/cpu/lines.h"

// Sums of rows, for `row_math.cc` to compile under each instruction set.
namespace ferry::cpu {

// What is summed at a time. Its accumulators fit in the vector registers.
inline constexpr i32 kSumBytes = 2 * kLineBytes;

// Works on whole words, so that 16-bit values widen and narrow in their own lanes, with no shuffle.
template <class Format, class Store>
FERRY_HD void sum_lines(std::span<const Addend> addends, i64 offset, std::byte* out) {
  constexpr i32 kBits = 8 * sizeof(typename Format::Bits);
  constexpr i32 kParts = 32 / kBits;
  constexpr i32 kWords = kSumBytes / 4;
  float sums[kParts][kWords] = {};
  auto addend = addends.begin();
  do {  // a loop that might not run would keep the sums in memory
    const std::byte* data = addend->data + offset;
    const float weight = addend->weight;
    read_ahead(data);
    read_ahead(data + kLineBytes);
    for (i64 i = 0; i < kWords; ++i) {
      u32 word = 0;
      std::memcpy(&word, data + 4 * i, 4);
      for (i32 part = 0; part < kParts; ++part) {
        const u32 bits = (word >> (part * kBits)) & (~0U >> (32 - kBits));
        sums[part][i] = __builtin_fmaf(Format::widen(bits), weight, sums[part][i]);
      }
    }
  } while (++addend != addends.end());
  u32 words[kWords];
  for (i32 i = 0; i < kWords; ++i) {
    words[i] = 0;
    for (i32 part = 0; part < kParts; ++part) words[i] |= Format::narrow(sums[part][i]) << (part * kBits);
  }
  Store::line(out, &words[0]);
  Store::line(out + kLineBytes, &words[kWords / 2]);
}

template <class Format>
FERRY_HD void add_columns(const Addend& addend, i64 first, i64 width, i64 stride, float* sums) {
  for (i64 i = 0; i < width; ++i)
    sums[i] = __builtin_fmaf(value_at<Format>(addend.data, stride, first + i), addend.weight, sums[i]);
}

template <class Format>
FERRY_HD void store_columns(const float* sums, i64 first, i64 width, std::byte* out) {
  using Bits = typename Format::Bits;
  for (i64 i = 0; i < width; ++i)
    reinterpret_cast<Bits*>(out)[first + i] = static_cast<Bits>(Format::narrow(sums[i]));
}

template <class Format, class Result = Format>
FERRY_HD void sum_columns(std::span<const Addend> addends, i32 columns, std::byte* out) {
  constexpr i64 kSize = sizeof(typename Format::Bits);
  constexpr i32 kBlock = 64;
  for (i64 first = 0; first < columns; first += kBlock) {
    const i64 width = min<i64>(kBlock, columns - first);
    float sums[kBlock] = {};
    for (const Addend& addend : addends) {
      if (width == kBlock && addend.stride == kSize) {  // constants let the loop vectorise
        add_columns<Format>(addend, first, kBlock, kSize, &sums[0]);
      } else {
        add_columns<Format>(addend, first, width, addend.stride, &sums[0]);
      }
    }
    store_columns<Result>(&sums[0], first, width, out);
  }
}

template <class Format, class Store>
FERRY_HD void sum_row(std::span<const Addend> addends, i32 columns, std::byte* out) {
  constexpr i32 kSize = sizeof(typename Format::Bits);
  const i64 bytes = i64{columns} * kSize;
  i64 at = Store::head_bytes(out);
  bool by_lines = bytes >= kSumBytes && at % kSize == 0;
  for (const Addend& addend : addends) by_lines &= addend.stride == kSize;
  if (!by_lines) return sum_columns<Format>(addends, columns, out);

  // Each ragged end is cut from a whole block. `out` may be an addend, so no byte is written twice.
  if (at != 0) fetch_ends(out, bytes);
  std::byte end[kSumBytes];
  if (at != 0) {
    sum_lines<Format, CachedStore>(addends, 0, &end[0]);
    std::memcpy(out, &end[0], at);
  }
  for (; at + kSumBytes <= bytes; at += kSumBytes) sum_lines<Format, Store>(addends, at, out + at);
  if (at != bytes) {
    sum_lines<Format, CachedStore>(addends, bytes - kSumBytes, &end[0]);
    std::memcpy(out + at, &end[kSumBytes - (bytes - at)], bytes - at);
  }
}

template <class Store>
FERRY_HD void sum_any(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out) {
  if (addends.empty()) {
    std::memset(out, 0, i64{columns} * (dtype == DType::kFloat32 ? 4 : 2));
    return;
  }
  if (dtype == DType::kBFloat16) return sum_row<BFloat16, Store>(addends, columns, out);
  if (dtype == DType::kFloat16) return sum_row<Float16, Store>(addends, columns, out);
  sum_row<Float32, Store>(addends, columns, out);
}

// Of 16-bit rows, in FP32.
FERRY_HD void sum_widened(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out) {
  if (dtype == DType::kBFloat16) return sum_columns<BFloat16, Float32>(addends, columns, out);
  sum_columns<Float16, Float32>(addends, columns, out);
}

// See `RowMath::sum_fp8`.
FERRY_HD void sum_fp8_rows(std::span<const Addend> biases, std::span<const Addend> terms, const Panel& row,
                           bool widens, std::byte* out) {
  constexpr i32 kGroup = kLargestScaleGroup;
  for (i64 group = 0; group < row.words; ++group) {
    float sums[kGroup] = {};
    for (const Addend& bias : biases)
      add_columns<BFloat16>(bias, group * kGroup, kGroup, bias.stride, &sums[0]);
    for (Addend term : terms) {
      term.weight *= value_at<Float32>(term.data + row.scale_offset(), sizeof(float), group);
      add_columns<Float8>(term, group * kGroup, kGroup, 1, &sums[0]);
    }
    if (widens) {
      store_columns<Float32>(&sums[0], group * kGroup, kGroup, out);
    } else {
      store_columns<BFloat16>(&sums[0], group * kGroup, kGroup, out);
    }
  }
}

}  // namespace ferry::cpu
