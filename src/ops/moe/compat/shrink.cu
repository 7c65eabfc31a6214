#include "device/cuda/launch.cuh"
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
void Kernels<kAcrossNodes>::launch(const ShrinkStep& step, const TunedConfig& config) {
  launch_kernel(kKernel<shrink_kernel>, config, 1, StepContext::kLeastThreads, 0, step);
}

}  // namespace ferry::gpu
