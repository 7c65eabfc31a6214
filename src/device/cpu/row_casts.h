#pragma once

#include "device/addend.h"
#include "device/casts.h"
#include "device/cpu/formats.h"

// Casts of a row, for `row_math.cc` to compile under each instruction set.
namespace ferry::cpu {

// A group's values, and the bits of its largest magnitude, which order as the magnitudes do.
template <class Format, i32 kGroup, bool kDense>
FERRY_HD u32 load_group(const Addend& row, i64 first, i32 width, bool skips_nan, float* values) {
  const i32 columns = kDense ? kGroup : width;
  const i64 stride = kDense ? i64{sizeof(typename Format::Bits)} : row.stride;
  const std::byte* data = row.data + first * stride;
  u32 largest = 0;
  for (i32 i = 0; i < columns; ++i) {
    values[i] = value_at<Format>(data, stride, i);
    const auto bits = ferry::bit_cast<u32>(values[i]);
    largest = max(largest, select(skips_nan && is_nan(bits), 0, bits & kMagnitudeBits));
  }
  for (i32 i = columns; i < kGroup; ++i) values[i] = 0.0F;
  return largest;
}

// Returns the group's stored scale.
template <class Format, i32 kGroup, bool kDense>
FERRY_HD u32 cast_group(const Addend& row, i64 first, i32 width, Cast cast, float global, std::byte* out) {
  constexpr bool kToFp4 = kGroup == CastShape::of(Cast::kNvFp4).group;
  const i32 columns = kDense ? kGroup : width;
  float values[kGroup];
  const auto largest =
      ferry::bit_cast<float>(load_group<Format, kGroup, kDense>(row, first, width, !kToFp4, values));
  if constexpr (kToFp4) {
    const GroupScale scale =
        GroupScale::for_fp4(to_e4m3(GroupScale::wanted_for_fp4(largest, global)), global);
    for (i32 i = 0; i < columns; i += 2) {
      const u32 pair =
          to_e2m1(values[i] * scale.multiplier) | (to_e2m1(values[i + 1] * scale.multiplier) << 4);
      out[(first + i) / 2] = static_cast<std::byte>(pair);
    }
    return scale.stored;
  } else {
    const GroupScale scale = GroupScale::for_fp8(largest, cast);
    for (i32 i = 0; i < columns; ++i)
      out[first + i] = static_cast<std::byte>(to_e4m3(values[i] * scale.multiplier));
    return scale.stored;
  }
}

template <class Format, i32 kGroup>
FERRY_HD void cast_groups(const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                          std::byte* scales) {
  const Cast cast = spec.cast;
  const float global = spec.global();
  const i64 scale_bytes = 4 / CastShape::of(cast).groups_per_word;
  for (i32 first = 0; first < columns; first += kGroup) {
    const i32 width = min(kGroup, columns - first);
    const bool dense = width == kGroup && row.stride == sizeof(typename Format::Bits);
    const u32 scale = dense ? cast_group<Format, kGroup, true>(row, first, width, cast, global, values)
                            : cast_group<Format, kGroup, false>(row, first, width, cast, global, values);
    std::memcpy(scales + first / kGroup * scale_bytes, &scale, scale_bytes);
  }
}

template <class Format>
FERRY_HD void cast_row(const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                       std::byte* scales) {
  if (spec.cast == Cast::kNvFp4)
    return cast_groups<Format, CastShape::of(Cast::kNvFp4).group>(row, columns, spec, values, scales);
  if (spec.cast == Cast::kMxFp8)
    return cast_groups<Format, CastShape::of(Cast::kMxFp8).group>(row, columns, spec, values, scales);
  cast_groups<Format, kLargestScaleGroup>(row, columns, spec, values, scales);
}

FERRY_HD void cast_any(DType dtype, const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                       std::byte* scales) {
  if (dtype == DType::kBFloat16) return cast_row<BFloat16>(row, columns, spec, values, scales);
  if (dtype == DType::kFloat16) return cast_row<Float16>(row, columns, spec, values, scales);
  cast_row<Float32>(row, columns, spec, values, scales);
}

}  // namespace ferry::cpu
