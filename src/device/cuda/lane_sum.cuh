#pragma once

#include "device/cuda/formats.cuh"
#include "device/cuda/memory.cuh"

namespace ferry::gpu {

// By a warp. Each of the first `count` lanes has a `row`, or null, and its `weight`. Every lane adds the
// vector at its own `at` of all those rows, in the order of the lanes.
template <class Format>
__device__ __forceinline__ void add_lane_rows(Values<Format>& total, const std::byte* row, float weight,
                                              i32 count, i32 at, CachePolicy policy) {
  constexpr i32 kBatch = 8;            // loads in flight
  if (row == nullptr) weight = -0.0F;  // on a row of +0, that leaves any sum as it is
#pragma unroll 1
  for (i32 left = count;; left -= kBatch) {
    uint4 batch[kBatch] = {};
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      const std::byte* from = pointer_in_lane(row, i);
      // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): that address is not used
      load_vector_if(from != nullptr, batch[i], from + at, policy);
    }
    const float late = after_loads(weight, batch, at);
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) total.add_scaled(batch[i], __shfl_sync(kAllLanes, late, i));
    if (left <= kBatch) break;
    // Lane numbers that are not constants would take eight registers, and a spill here slows a call by a
    // third.
    row = pointer_in_lane(row, this_lane() + kBatch);
    weight = __shfl_sync(kAllLanes, weight, this_lane() + kBatch);
  }
}

}  // namespace ferry::gpu
