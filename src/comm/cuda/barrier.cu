#include "comm/cuda/step_context.cuh"
#include "device/cuda/load_kernel.cuh"
#include "ops/moe/kernels.h"

namespace ferry::gpu {
namespace {

// A refusal does not wait for the peers' headers, so the rank need not stay until they make the call.
__global__ void empty_kernel(const __grid_constant__ EmptyStep step) {
  pdl_wait();
  const StepContext context(step.comm, in_shared_memory<StepShared>(), 1);
  const bool announced = context.begin([&] { return step.header; }) && context.announce();
  if (announced && !step.refuses() && this_warp() == 0) context.handshake();
  __syncthreads();
  pdl_launch_dependents();
  context.finish(0, true);
}

__global__ void shrink_kernel(const __grid_constant__ ShrinkStep step) {
  pdl_wait();
  StepContext(step.comm, in_shared_memory<StepShared>(), 1).take(step);
}

}  // namespace

template <>
cudaError_t Kernels<kAcrossNodes>::load_empty(i32 shared_bytes) {
  return load_kernels(shared_bytes, empty_kernel, shrink_kernel);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const EmptyStep& step, const LaunchConfig& config,
                                          cudaStream_t stream) {
  return launch_overlapped(empty_kernel, config, 1, StepContext::kLeastThreads, 0, stream, step);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const ShrinkStep& step, const LaunchConfig& config,
                                          cudaStream_t stream) {
  return launch_overlapped(shrink_kernel, config, 1, StepContext::kLeastThreads, 0, stream, step);
}

}  // namespace ferry::gpu
