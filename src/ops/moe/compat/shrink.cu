#include "device/cuda/load_kernel.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {
namespace {

__global__ void shrink_kernel(const __grid_constant__ ShrinkStep step) {
  pdl_wait();
  StepContext(step.comm, in_shared_memory<StepShared>(), 1).take(step, [&](i32 peer) {
    forget_experts_of(step.comm, peer);
  });
}

}  // namespace

template <>
cudaError_t Kernels<kAcrossNodes>::load_shrink(i32 shared_bytes) {
  return load_kernels(shared_bytes, shrink_kernel);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const ShrinkStep& step, const TunedConfig& config,
                                          cudaStream_t stream) {
  return launch_overlapped(shrink_kernel, config, 1, StepContext::kLeastThreads, 0, stream, step);
}

}  // namespace ferry::gpu
