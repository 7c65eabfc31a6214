#pragma once

#include <cuda/ptx>

#include "device/cuda/warp.cuh"

// For benchmarks on one GPU, whose ranks have no link between them: the delays that one would add. They show
// whether a kernel keeps enough in flight. In the default build all of this is empty.
namespace ferry::gpu::link_model {

inline constexpr u32 kRoundTripNanoseconds = FERRY_LINK_MODEL_NS;
inline constexpr bool kIsOn = kRoundTripNanoseconds != 0;

__device__ __forceinline__ u32 now() { return cuda::ptx::get_sreg_globaltimer_lo(); }

__device__ __forceinline__ void sleep_until(u32 time) {
  while (static_cast<i32>(now() - time) < 0) __nanosleep(20);
}

// Before writes to a peer count as complete, or reads from one as arrived.
__device__ __forceinline__ void round_trip(bool is_over_link = true) {
  if (kIsOn && is_over_link) sleep_until(now() + kRoundTripNanoseconds);
}

// Before a signal is seen. Its sender waits this out, which a real one need not.
__device__ __forceinline__ void one_way() {
  if (kIsOn) sleep_until(now() + kRoundTripNanoseconds / 2);
}

// The round trip of a read that one warp starts and another awaits.
class Read {
 public:
  __device__ void start(bool is_over_link) {
    constexpr u32 kMemoryNanoseconds = 1000;  // the peer's own, on top of the link's
    if (kIsOn) due_ = now() + (is_over_link ? kRoundTripNanoseconds + kMemoryNanoseconds : 0);
  }

  __device__ void await() const {
    if (kIsOn) sleep_until(due_);
  }

 private:
  u32 due_;
};

}  // namespace ferry::gpu::link_model
