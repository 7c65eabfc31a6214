#pragma once

#include "device/cuda/cast.cuh"

// bfloat16 rows that cross to a sum as FP8, with an FP32 scale for each 128 values.
namespace ferry::gpu {

struct Fp8Terms {
  using Element = __nv_fp8_e4m3;
};

// By a warp. `row` and `to` are at the first of `columns`.
__device__ __forceinline__ void cast_term(const Addend& row, i32 columns, const RowPlace& to) {
  const InputPanel input{row, columns, sizeof(BFloat16::Element)};
  prefetch(input);
  cast_panel({Cast::kFp8}, DType::kBFloat16, input, to.values, to.scales);
}

// As `add_lane_rows`, for the eight values from `column` on. A row's scales lie `to_scales` bytes after it.
__device__ __forceinline__ void add_lane_fp8_rows(Values<BFloat16>& total, const std::byte* row,
                                                  i32 to_scales, float weight, i32 count, i32 column) {
  constexpr i32 kBatch = 8;  // rows whose loads are in flight
  const i32 scale_at = to_scales + column / kLargestScaleGroup * i32{sizeof(float)};
  if (row == nullptr) weight = -0.0F;  // on a row of +0, that leaves any sum as it is
  for_range(0, count, kBatch, [&](i32 first) {
    uint2 batch[kBatch] = {};
    float scales[kBatch] = {};
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      const std::byte* from = pointer_in_lane(row, first + i);
      if (from == nullptr) continue;
      batch[i] = __ldcg(reinterpret_cast<const uint2*>(from + column));
      scales[i] = __ldcg(reinterpret_cast<const float*>(from + scale_at));
    }
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      const float factor = __fmul_rn(scales[i], __shfl_sync(kAllLanes, weight, first + i));
#pragma unroll
      for (i32 pair = 0; pair < 4; ++pair) {
        const auto bits = static_cast<u16>((pair < 2 ? batch[i].x : batch[i].y) >> (pair % 2 * 16));
        const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3));
        total.at[2 * pair] = __fmaf_rn(values.x, factor, total.at[2 * pair]);
        total.at[2 * pair + 1] = __fmaf_rn(values.y, factor, total.at[2 * pair + 1]);
      }
    }
  });
}

}  // namespace ferry::gpu
