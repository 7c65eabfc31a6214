#include "comm/cuda/backend.h"
#include "comm/cuda/step_context.cuh"
#include "device/cuda/launch.cuh"

namespace ferry::gpu {
namespace {

// A refusal does not wait for the peers' headers, so the rank need not stay until they make the call.
__global__ void barrier_kernel(const __grid_constant__ BarrierStep step) {
  pdl_wait();
  const BasicStepContext<PlainOp> context(step.comm, in_shared_memory<StepShared>(), 1);
  const bool announced = context.begin([&] { return step.header; }) && context.announce();
  if (announced && !step.refuses() && this_warp() == 0) context.handshake();
  __syncthreads();
  pdl_launch_dependents();
  context.finish(0, true);
}

}  // namespace

template <>
void launch_barrier<kAcrossNodes>(const BarrierStep& step, const LaunchConfig& config) {
  launch_kernel(kKernel<barrier_kernel>, config, 1, BasicStepContext<PlainOp>::kLeastThreads, 0, step);
}

}  // namespace ferry::gpu
