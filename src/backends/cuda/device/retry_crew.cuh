#pragma once

#include "backends/cuda/device/meeting.cuh"

namespace ferry::gpu {

// The blocks of a slot dispatch that stay to move its rows through the rings, after the last has planned
// again. A block stays only if all have started, so that it cannot keep one from being scheduled. All methods
// are called by every thread of a block.
class RetryCrew {
 public:
  __device__ RetryCrew(Progress& progress, Crew& shared) : progress_(progress), crew_(shared) {}

  // Before the block leaves its step.
  __device__ void volunteer() const {
    if (this_thread() != 0) return;
    const bool all_started = system_word(progress_.blocks_in).load(cuda::memory_order_relaxed) == gridDim.x;
    crew_.block = all_started ? static_cast<i32>(atomicAdd(&progress_.volunteers, 1)) : -1;
  }

  // By the last block out of step `number`, which joins too if the rows are still to be moved.
  __device__ void call(u64 number, bool needed) const {
    __syncthreads();
    if (this_thread() == 0) {
      crew_.blocks = static_cast<i32>(atomicExch(&progress_.volunteers, 0));
      if (needed && crew_.block < 0) crew_.block = crew_.blocks++;
      system_word(progress_.crew_call)
          .store(number << kSizeBits | (needed ? crew_.blocks : 0), cuda::memory_order_release);
    }
    __syncthreads();
  }

  // By the others. True if this block is in the crew.
  __device__ bool await_call(u64 number) const {
    if (this_thread() == 0 && crew_.block >= 0) {
      u64 call = 0;
      while ((call = system_word(progress_.crew_call).load(cuda::memory_order_acquire)) >> kSizeBits < number)
        __nanosleep(250);
      crew_.blocks = static_cast<i32>(call & ((1U << kSizeBits) - 1));
    }
    __syncthreads();
    return crew_.block >= 0 && crew_.blocks > 0;
  }

 private:
  static constexpr int kSizeBits = 12;

  Progress& progress_;
  Crew& crew_;
};

}  // namespace ferry::gpu
