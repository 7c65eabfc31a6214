#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/ring_combine.cuh"

namespace ferry::gpu {
namespace {

struct Shared {
  MeetingState meeting;
  RingCombineShared rings;
};

template <class Format, bool kExtras>
__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    ring_combine_kernel(const __grid_constant__ CombineStep step, const __grid_constant__ Tuning tuning,
                        const CombineRoles roles) {
  auto& shared = in_shared_memory<Shared>();
  extern __shared__ __align__(128) std::byte buffers[];
  const Meeting meeting(step.self, shared.meeting, static_cast<i32>(gridDim.x));
  if (meeting.begin([&] { return header_of(step, *step.route.head, 0); })) {
    combine_through_rings<Format, kExtras>(step, tuning, roles, meeting, shared.rings, buffers);
  }
  if (meeting.leave(Wrote::kOnlyRows)) finish_combine(step, meeting);
}

template <bool kExtras>
auto* kernel_for(DType dtype) {
  return for_dtype(dtype, ring_combine_kernel<BFloat16, kExtras>, ring_combine_kernel<Float16, kExtras>,
                   ring_combine_kernel<Float32, kExtras>);
}

}  // namespace

cudaError_t load_ring_combine_kernels(i32 shared_bytes) {
  cudaError_t result = cudaSuccess;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    if (result == cudaSuccess)
      result = load_kernels(shared_bytes, kernel_for<false>(dtype), kernel_for<true>(dtype));
  }
  return result;
}

cudaError_t launch_in_rings(const CombineStep& step, const Budget& budget, cudaStream_t stream) {
  const auto roles =
      CombineRoles::deal(step, budget.tuning, kMoverWarps, dynamic_shared_bytes<Shared>(budget.shared_bytes));
  auto* kernel = (has_extras(step) ? kernel_for<true> : kernel_for<false>)(step.header.signature.dtype);
  kernel<<<budget.sms, kMoverWarps * kWarpLanes, roles.senders * step.ring.slot_bytes, stream>>>(
      step, budget.tuning, roles);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
