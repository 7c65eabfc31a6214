#pragma once

#include "core/base.h"

namespace ferry {

// A loop that stays a loop. A GPU compiler would unroll it many times over, and in a kernel that runs for
// microseconds, fetching those instructions takes longer than running them.
template <class Index, class Visit>
FERRY_HD void for_range(Index first, Index end, i32 step, Visit visit) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (Index at = first; at < end; at += step) visit(at);
}

// The threads that run in step: a warp on the GPU, one thread on the CPU. Each method is called by all of
// them.
struct Lanes {
#ifdef __CUDA_ARCH__
  static constexpr i32 kCount = 32;

  __device__ static i32 largest(i32 value) { return __reduce_max_sync(~0U, value); }
  __device__ static u32 sum(u32 value) { return __reduce_add_sync(~0U, value); }

  // Returns `total` plus the values of the lower lanes, and adds all of them to `total`. Stops at `limit`.
  __device__ static u32 scan(u32 value, u32& total, u32 limit) {
    const u32 lane = threadIdx.x % kCount;
    u32 sum = min(value + (lane == 0 ? total : 0), limit);
#pragma unroll
    for (u32 distance = 1; distance < kCount; distance *= 2) {
      const u32 lower = __shfl_up_sync(~0U, sum, distance);
      if (lane >= distance) sum = min(sum + lower, limit);
    }
    const u32 lower = __shfl_up_sync(~0U, sum, 1);
    const u32 before = lane == 0 ? total : lower;
    total = __shfl_sync(~0U, sum, kCount - 1);
    return before;
  }
#else
  static constexpr i32 kCount = 1;

  static i32 largest(i32 value) { return value; }
  static u32 sum(u32 value) { return value; }

  static u32 scan(u32 value, u32& total, u32 limit) {
    const u32 before = total;
    total = min(total + value, limit);
    return before;
  }
#endif
};

// The threads that run a piece of shared code together: whole warps on the GPU, one thread on the CPU.
struct ThreadGroup {
  i32 index = 0;
  i32 size = 1;

  template <class Visit>
  FERRY_HD void for_each(i32 count, Visit visit) const {
    for_range(index, count, size, visit);
  }

  // Gives each item to all the lanes of one warp.
  template <class Visit>
  FERRY_HD void for_each_by_lanes(i32 count, Visit visit) const {
    for_range(index / Lanes::kCount, count, size / Lanes::kCount, visit);
  }

  [[nodiscard]] FERRY_HD i32 lane() const {
    return static_cast<i32>(static_cast<u32>(index) % Lanes::kCount);
  }

#ifdef __CUDA_ARCH__
  // For a block only.
  __device__ static void sync() { __syncthreads(); }

  // For a word that several threads may add to at once.
  __device__ static void add(i64& word, i64 value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&word), value);
  }
  __device__ static void add(i32& word, i32 value) { atomicAdd(&word, value); }
#else
  static void sync() {}
  static void add(i32& word, i32 value) { word += value; }
  static void add(i64& word, i64 value) { word += value; }
#endif
};

}  // namespace ferry
