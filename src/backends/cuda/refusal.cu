#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"

namespace ferry::gpu {
namespace {

// Publishes the header and does not wait for the peers', so the rank need not stay until they make the call.
__global__ void refusal_kernel(const __grid_constant__ RefusalStep step) {
  auto& state = in_shared_memory<MeetingState>();
  const Meeting meeting(step.self, state);
  if (meeting.begin([&] { return step.header; }) && meeting.await_turn()) meeting.publish();
  meeting.finish(0);
}

}  // namespace

cudaError_t load_refusal_kernels(i32 shared_bytes) { return load_kernels(shared_bytes, refusal_kernel); }

cudaError_t launch(const RefusalStep& step, const Budget& /*budget*/, cudaStream_t stream) {
  refusal_kernel<<<1, Meeting::kLeastThreads, 0, stream>>>(step);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
