#pragma once

#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// The blocks of a slot dispatch that stay to move its rows through the rings, after the last has planned
// again. A block stays only if all have started, so that it cannot keep one from being scheduled. All methods
// are called by every thread of a block.
class FallbackBlocks {
 public:
  __device__ FallbackBlocks(Progress& progress, BlockGroup& shared)
      : progress_(progress), block_group_(shared) {}

  // Before the block leaves its step.
  __device__ void opt_in() const {
    if (this_thread() != 0) return;
    const bool all_started = system_word(progress_.blocks_in).load(cuda::memory_order_relaxed) == gridDim.x;
    block_group_.block = all_started ? static_cast<i32>(atomicAdd(&progress_.fallback_blocks, 1)) : -1;
  }

  // By the last block out of step `number`, which joins too if the rows are still to be moved.
  __device__ void call(u64 number, bool needed) const {
    __syncthreads();
    if (this_thread() == 0) {
      block_group_.blocks = static_cast<i32>(atomicExch(&progress_.fallback_blocks, 0));
      if (needed && block_group_.block < 0) block_group_.block = block_group_.blocks++;
      system_word(progress_.fallback_call)
          .store(number << kSizeBits | (needed ? block_group_.blocks : 0), cuda::memory_order_release);
    }
    __syncthreads();
  }

  // By the others. True if this block is in the block group.
  __device__ bool await_call(u64 number) const {
    if (this_thread() == 0 && block_group_.block >= 0) {
      u64 call = 0;
      while ((call = system_word(progress_.fallback_call).load(cuda::memory_order_acquire)) >> kSizeBits <
             number)
        __nanosleep(250);
      block_group_.blocks = static_cast<i32>(call & ((1U << kSizeBits) - 1));
    }
    __syncthreads();
    return block_group_.block >= 0 && block_group_.blocks > 0;
  }

 private:
  static constexpr int kSizeBits = 12;

  Progress& progress_;
  BlockGroup& block_group_;
};

}  // namespace ferry::gpu
