#pragma once

#include "device/cuda/formats.cuh"
#include "device/cuda/memory.cuh"

namespace ferry::gpu {

// Writes a lane's sums to a row, at any address. If `widens`, the row is FP32 and they are not rounded. `at`
// and `bytes_left` count the addends' bytes.
template <class Format>
__device__ __forceinline__ void store_sums(const Values<Format>& sums, std::byte* row, i32 at, i32 bytes_left,
                                           bool widens, CachePolicy policy) {
  if constexpr (Format::kPerWord == 2) {
    if (widens) [[unlikely]] {
      store_vector_part(row + 2 * at, sums.unrounded(0), 2 * bytes_left, policy);
      store_vector_part(row + 2 * at + 16, sums.unrounded(4), 2 * bytes_left - 16, policy);
      return;
    }
  }
  store_vector_part(row + at, sums.packed(), bytes_left, policy);
}

}  // namespace ferry::gpu
