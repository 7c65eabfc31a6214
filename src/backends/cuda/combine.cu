#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/slot_combine.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {
namespace {

struct Shared {
  CombineShared combine;
  SlotCombinePlan plan;
};

// Whether the rows go through the slots or the rings may depend on the route, which only the device can read.
template <class Format>
__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    combine_kernel(const __grid_constant__ CombineStep step, const __grid_constant__ Tuning tuning,
                   const CombineRoles roles) {
  auto& shared = in_shared_memory<Shared>();
  extern __shared__ __align__(128) std::byte buffers[];
  const Meeting meeting(step.self, shared.combine.meeting, static_cast<i32>(gridDim.x));
  const auto make_header = [&] {
    const RouteHead head = *step.route.head;
    shared.plan = SlotCombinePlan::of(step, head, tuning);
    return header_of(step, head, shared.plan.pieces.panel_columns);
  };
  if (this_thread() == 0 && !step.part.sends()) shared.plan = {};
  if (meeting.begin(make_header, step.part)) {
    if (meeting.own_header().in_slots()) {
      SlotCombine<Format>(step, tuning, meeting, shared.plan, shared.combine).run();
    } else {
      combine_through_rings<Format>(step, tuning, roles, meeting, shared.combine, buffers);
    }
  }
  if (!meeting.leave()) return;
  if (!meeting.release_exposed(shared.combine.peers)) spoil(this_block(), step);
  meeting.finish(meeting.own_header().in_slots() ? 0 : step.format.panels);
}

}  // namespace

cudaError_t load_combine_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, combine_kernel<BFloat16>, combine_kernel<Float16>,
                      combine_kernel<Float32>);
}

cudaError_t launch(const CombineStep& step, const Budget& budget, cudaStream_t stream) {
  // Shared memory comes out of L1, which the slots' loads in flight need.
  constexpr i32 kBuffersBesideSlots = 64 << 10;
  const i32 most = dynamic_shared_bytes<Shared>(budget.shared_bytes);
  const i32 room = step.slot_use == SlotUse::kNever    ? most
                   : step.slot_use == SlotUse::kAlways ? 0
                                                       : lesser(most, kBuffersBesideSlots);
  const CombineRoles roles = CombineRoles::deal(step, budget.tuning, room);
  const DType dtype = step.header.signature.dtype;
  auto* kernel = dtype == DType::kBFloat16  ? combine_kernel<BFloat16>
                 : dtype == DType::kFloat16 ? combine_kernel<Float16>
                                            : combine_kernel<Float32>;
  kernel<<<blocks_for(step.part, budget), kMoverWarps * kWarpLanes, roles.senders * step.ring.slot_bytes,
           stream>>>(step, budget.tuning, roles);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
