#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/device/formats.cuh"
#include "backends/cuda/device/memory.cuh"
#include "protocol/peer_view.h"

namespace ferry::gpu {
namespace detail {

__device__ __forceinline__ u32 to_e4m3x4(const float* values, float multiplier) {
  const auto pair = [&](i32 at) -> u32 {
    return __nv_cvt_float2_to_fp8x2(
        {__fmul_rn(values[at], multiplier), __fmul_rn(values[at + 1], multiplier)}, __NV_SATFINITE,
        __NV_E4M3);
  };
  return pair(0) | (pair(2) << 16);
}

// The lanes that share a group of 128 cast it. `column` is this lane's first; past `columns` nothing is kept.
template <class Format>
__device__ __forceinline__ void cast_values(const Values<Format>& values, i32 column, i32 columns, Cast cast,
                                            std::byte* out, std::byte* scales) {
  constexpr i32 kCount = Values<Format>::kCount;
  float largest = 0.0F;
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));  // skips NaN
#pragma unroll
  for (i32 distance = kScaleGroup / kCount / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (column >= columns) return;
  const Fp8Scale scale = Fp8Scale::of(largest, cast);
  if (column % kScaleGroup == 0) scale.store(scales, column / kScaleGroup, cast);
  // The last word may pass `columns`, but not the 16-byte boundary at which the scales start.
#pragma unroll
  for (i32 i = 0; i < kCount; i += 4)
    *reinterpret_cast<u32*>(out + column + i) = to_e4m3x4(values.at + i, scale.multiplier);
}

}  // namespace detail

// A warp casts one panel of a row to FP8, and writes its travelling form to `image`.
template <class Format>
__device__ __forceinline__ void cast_panel(const Addend& row, const Panel& panel, Cast cast, std::byte* image,
                                           CachePolicy policy) {
  constexpr i32 kCount = Values<Format>::kCount;
  constexpr i32 kElementBytes = 16 / kCount;
  constexpr i32 kWarpColumns = kCount * kWarpLanes;
  constexpr i32 kBatch = 4;
  std::byte* scales = image + panel.scale_offset();
  if (this_lane() == 0)
    reinterpret_cast<u32*>(scales)[panel.words - 1] = 0;  // a packed word may be part full
  __syncwarp();

  if (low_bits(row.data) % 16 == 0 && row.stride == kElementBytes && panel.columns % kCount == 0) {
#pragma unroll 1
    for (i32 first = 0; first < panel.columns; first += kBatch * kWarpColumns) {
      uint4 batch[kBatch] = {};
#pragma unroll
      for (i32 i = 0; i < kBatch; ++i) {
        const i32 column = first + i * kWarpColumns + this_lane() * kCount;
        if (column < panel.columns) batch[i] = load_vector(row.data + column * kElementBytes, policy);
      }
#pragma unroll
      for (i32 i = 0; i < kBatch; ++i) {
        const i32 column = first + i * kWarpColumns + this_lane() * kCount;
        detail::cast_values(Values<Format>::of(batch[i]), column, panel.columns, cast, image, scales);
      }
    }
    return;
  }
#pragma unroll 1
  for (i32 first = 0; first < panel.columns; first += kWarpColumns) {
    const i32 column = first + this_lane() * kCount;
    Values<Format> values;
#pragma unroll
    for (i32 i = 0; i < kCount; ++i) {
      if (column + i < panel.columns)
        values.at[i] = load_element<Format>(row.data + i64{column + i} * row.stride);
    }
    detail::cast_values(values, column, panel.columns, cast, image, scales);
  }
}

}  // namespace ferry::gpu
