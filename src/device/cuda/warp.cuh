#pragma once

#include "core/thread_group.h"
#include "device/cuda/launch_config.h"
#include "protocol/device_comm.h"

namespace ferry::gpu {

#ifdef FERRY_ACROSS_NODES
constexpr bool kAcrossNodes = true;
#else
constexpr bool kAcrossNodes = false;
#endif

// The most ranks that these kernels serve, which sizes their shared memory.
constexpr i32 kKernelRanks = kAcrossNodes ? kMaxRanks : kMaxNodeRanks;

inline constexpr u32 kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ i32 this_thread() { return static_cast<i32>(threadIdx.x); }
__device__ __forceinline__ i32 this_lane() { return static_cast<i32>(threadIdx.x % kWarpLanes); }

// The shuffle tells the compiler that the value is the same in every lane.
__device__ __forceinline__ i32 this_warp() {
  return __shfl_sync(kAllLanes, static_cast<i32>(threadIdx.x / kWarpLanes), 0);
}

__device__ __forceinline__ ThreadGroup this_block() { return {this_thread(), static_cast<i32>(blockDim.x)}; }

// Numbers the first `warps` warps of every block. A few items then keep few SMs busy, which is quicker than
// spreading them, because every SM fetches the instructions anew.
__device__ __forceinline__ i32 grid_warp(i32 warps) {
  return static_cast<i32>(blockIdx.x) * warps + this_warp();
}

// The blocks that take a step together.
struct BlockGroup {
  i32 block;
  i32 blocks;

  __device__ static BlockGroup whole_grid() {
    return {static_cast<i32>(blockIdx.x), static_cast<i32>(gridDim.x)};
  }
  __device__ static BlockGroup alone() { return {0, 1}; }

  [[nodiscard]] __device__ ThreadGroup threads() const {
    return {block * static_cast<i32>(blockDim.x) + this_thread(), blocks * static_cast<i32>(blockDim.x)};
  }
};

// With these two, a kernel is set up while the one before it ends. On an H100 that saves 2 to 7 microseconds
// of a decoding round trip, and starting the next kernel earlier gains nothing. The first comes before any
// access to memory.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only once the block will wait for no peer again, or the next kernel's blocks could take the SMs that a peer
// needs. Across nodes, a step waits until its very end.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  if (!kAcrossNodes) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier for some of a block's warps. Number 0 is that of the whole block.
__device__ __forceinline__ void sync_warps(i32 barrier, i32 warps) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * kWarpLanes) : "memory");
}

// The block's one `T`, with no constructor run.
template <class T>
__device__ __forceinline__ T& in_shared_memory() {
  __shared__ __align__(16) std::byte storage[sizeof(T)];
  return *reinterpret_cast<T*>(storage);
}

// Keeps code that seldom runs out of line. Kernels that take microseconds spend most of them fetching
// instructions, so what does run should lie together. Capture by value whatever lives in registers.
template <class Work>
__device__ __noinline__ auto cold_path(Work work) {
  return work();
}

template <class T>
__device__ __forceinline__ T* pointer_in_lane(T* pointer, i32 lane) {
  return ferry::bit_cast<T*>(__shfl_sync(kAllLanes, ferry::bit_cast<u64>(pointer), lane));
}

// Also orders the lanes' memory accesses, so that what one lane has acquired all may read.
__device__ __forceinline__ bool in_all_lanes(bool condition) {
  __syncwarp();
  return __all_sync(kAllLanes, condition);
}

// Calls `visit(lane)`, in every lane, for each lane in which `condition` holds.
template <class Visit>
__device__ __forceinline__ void for_each_lane(bool condition, Visit visit) {
#pragma unroll 1
  for (u32 lanes = __ballot_sync(kAllLanes, condition); lanes != 0; lanes &= lanes - 1) {
    visit(__ffs(static_cast<i32>(lanes)) - 1);
  }
}

// Hands a step's items, in order, to whichever warps are running. The earliest unfinished item is therefore
// always in a running warp, and a kernel advances however few of its blocks are resident. Which warp gets an
// item changes no result.
class WorkCounter {
 public:
  __device__ WorkCounter(u32& counter, i32 items, bool takes_part = true) : counter_(counter), items_(items) {
    if (takes_part) draw_next();
  }

  // Call once for each item taken, early enough to hide the counter's latency.
  __device__ void draw_next() {
    if (this_lane() == 0) next_ = atomicInc(&counter_, 0x7FFFFFFFU);
  }

  // False when none is left.
  __device__ bool take(i32& item) const {
    item = static_cast<i32>(__shfl_sync(kAllLanes, next_, 0));
    return item < items_;
  }

 private:
  u32& counter_;
  i32 items_;
  u32 next_ = 0;
};

// The same for items that wait for nothing from one another. Only warps of one number share a counter, so
// that a whole grid's first draws do not queue.
class WarpWorkCounter {
 public:
  // This is number `warp` of the `warps` in each block that have items; any number if it takes no part.
  __device__ WarpWorkCounter(Progress& progress, i32 warp, i32 warps, bool takes_part)
      : work_(progress.work_counters[static_cast<u32>(warp) % kWorkCounters].next, INT32_MAX, takes_part),
        warp_(warp),
        warps_(warps) {}

  __device__ void draw_next() { work_.draw_next(); }

  __device__ bool take(i32 items, i32& item) const {
    work_.take(item);
    item = item * warps_ + warp_;
    return item < items;
  }

 private:
  static_assert(kWorkCounters >= 1024 / kWarpLanes, "one for each warp that a block can have");

  WorkCounter work_;
  i32 warp_;
  i32 warps_;
};

}  // namespace ferry::gpu
