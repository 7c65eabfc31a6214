#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/slot_combine.cuh"

namespace ferry::gpu {
namespace {

// For a route whose dispatch had to go through the rings after all, which only the device knows.
template <class Format>
__device__ __noinline__ void combine_after_retry(const CombineStep& step, const Tuning& tuning,
                                                 CombineRoles roles, CombineShared& shared,
                                                 std::byte* buffers) {
  const Meeting meeting(step.self, shared.meeting, static_cast<i32>(gridDim.x));
  combine_through_rings<Format>(step, tuning, roles, meeting, shared, buffers);
}

template <class Format>
__global__ void __launch_bounds__(kSlotWarps* kWarpLanes, 1)
    slot_combine_kernel(const __grid_constant__ CombineStep step, const __grid_constant__ Tuning tuning,
                        const CombineRoles roles) {
  auto& shared = in_shared_memory<CombineShared>();
  auto& plan = in_shared_memory<SlotCombinePlan>();
  extern __shared__ __align__(128) std::byte buffers[];
  const Meeting meeting(step.self, shared.meeting, static_cast<i32>(gridDim.x));
  const auto make_header = [&] {
    const RouteHead head = *step.route.head;
    plan = SlotCombinePlan::of(step, head, tuning);
    return header_of(step, head, plan.pieces.panel_columns);
  };
  if (this_thread() == 0 && !step.part.sends()) plan = {};
  if (meeting.begin(make_header, step.part)) {
    if (meeting.own_header().in_slots()) {
      SlotCombine<Format>(step, tuning, meeting, plan, shared).run();
    } else {
      combine_after_retry<Format>(step, tuning, roles, shared, buffers);
    }
  }
  end_combine(step, meeting, shared);
}

}  // namespace

cudaError_t load_slot_combine_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, slot_combine_kernel<BFloat16>, slot_combine_kernel<Float16>,
                      slot_combine_kernel<Float32>);
}

cudaError_t launch_in_slots(const CombineStep& step, const Budget& budget, cudaStream_t stream) {
  // Few buffers, because shared memory comes out of L1, which the slots' loads in flight need.
  constexpr i32 kRetryBufferBytes = 4 * kMaxPanelBytes;
  const auto roles = CombineRoles::deal(step, budget.tuning, kSlotWarps,
                                        step.slot_use == SlotUse::kAlways ? 0 : kRetryBufferBytes);
  auto* kernel = for_dtype(step.header.signature.dtype, slot_combine_kernel<BFloat16>,
                           slot_combine_kernel<Float16>, slot_combine_kernel<Float32>);
  kernel<<<blocks_for(step.part, budget), kSlotWarps * kWarpLanes, roles.senders * step.ring.slot_bytes,
           stream>>>(step, budget.tuning, roles);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
