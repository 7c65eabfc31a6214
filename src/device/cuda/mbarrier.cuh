#pragma once

#include "device/cuda/memory.cuh"

namespace ferry::gpu {

// A barrier in shared memory, whose waiters need not be among those that arrive. An arrival releases and a
// wait acquires, within the block, with no fence. A waiter names the parity of the phase that it waits for,
// so it must be less than two phases from it.
class Mbarrier {
 public:
  __device__ void init(i32 arrivals) { cuda::ptx::mbarrier_init(&word_, arrivals); }
  __device__ void arrive() { (void)cuda::ptx::mbarrier_arrive(&word_); }

  [[nodiscard]] __device__ bool test(u32 parity) {
    return cuda::ptx::mbarrier_test_wait_parity(&word_, parity);
  }

  __device__ void wait(u32 parity) {
    if constexpr (kHasBulkCopy) {
      while (!cuda::ptx::mbarrier_try_wait_parity(&word_, parity)) {
      }
    } else {
      while (!test(parity)) pause_polling();
    }
  }

  // The phase also waits for this lane's copies from `stage_vectors`.
  __device__ void expect_staged() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&word_)) : "memory");
  }

  [[nodiscard]] __device__ u64* word() { return &word_; }

 private:
  u64 word_;
};

}  // namespace ferry::gpu
