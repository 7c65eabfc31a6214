#include "comm/cuda/backend.h"
#include "comm/cuda/step_context.cuh"
#include "device/cuda/load_kernel.cuh"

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
cudaError_t BarrierKernel<kAcrossNodes>::load(i32 shared_bytes) {
  return load_kernels(shared_bytes, barrier_kernel);
}

template <>
cudaError_t BarrierKernel<kAcrossNodes>::launch(const BarrierStep& step, const LaunchConfig& config,
                                                cudaStream_t stream) {
  return launch_overlapped(barrier_kernel, config, 1, BasicStepContext<PlainOp>::kLeastThreads, 0, stream,
                           step);
}

template <>
bool BarrierKernel<kAcrossNodes>::is_for_sm90() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, barrier_kernel) == cudaSuccess && attributes.ptxVersion >= 90;
}

}  // namespace ferry::gpu
