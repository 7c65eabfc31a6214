#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"

namespace ferry::gpu {
namespace {

// A refusal does not wait for the peers' headers, so the rank need not stay until they make the call.
__global__ void empty_kernel(const __grid_constant__ EmptyStep step) {
  await_previous_kernel();
  const Meeting meeting(step.self, in_shared_memory<MeetingState>(), 1);
  const bool announced = meeting.begin([&] { return step.header; }) && meeting.announce();
  if (announced && !step.refuses() && this_warp() == 0) meeting.meet_peers();
  __syncthreads();
  let_next_kernel_launch();
  meeting.finish(0, true);
}

__global__ void shrink_kernel(const __grid_constant__ ShrinkStep step) {
  await_previous_kernel();
  Meeting(step.self, in_shared_memory<MeetingState>(), 1).take(step);
}

}  // namespace

template <>
cudaError_t Kernels<kAcrossNodes>::load_empty(i32 shared_bytes) {
  return load_kernels(shared_bytes, empty_kernel, shrink_kernel);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const EmptyStep& step, const Budget& budget, cudaStream_t stream) {
  return launch_overlapped(empty_kernel, budget, 1, Meeting::kLeastThreads, 0, stream, step);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const ShrinkStep& step, const Budget& budget, cudaStream_t stream) {
  return launch_overlapped(shrink_kernel, budget, 1, Meeting::kLeastThreads, 0, stream, step);
}

}  // namespace ferry::gpu
