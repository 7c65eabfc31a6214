#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/count.cuh"
#include "backends/cuda/steps/index.cuh"
#include "backends/cuda/steps/ring_dispatch.cuh"
#include "backends/cuda/steps/slot_dispatch.cuh"

namespace ferry::gpu {
namespace {

constexpr i32 kScratchBytes = greater(sizeof(SlotScratch), sizeof(CountScratch));

union Shared {
  SlotDispatch::Shared slots;
  IndexShared index;
  RingDispatchShared rings;
};

// A peer's batch was too large for the slots. This rank's capacity is small, so one block is enough to go
// along with it, and nothing needs queueing for a case that is rare.
__device__ __noinline__ void dispatch_again(const SlotDispatchStep& step, const Tuning& tuning,
                                            i32 counting_warps, DispatchRoles roles, Shared& shared,
                                            std::byte* scratch) {
  __syncthreads();
  take_count_step(step.count, counting_warps, Crew::alone(), shared.index.meeting, scratch);
  __syncthreads();
  take_index_step(step.index, Crew::alone(), shared.index);
  __syncthreads();
  dispatch_through_rings(step.rows, tuning, roles, Crew::alone(), shared.rings, scratch);
}

__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    slot_dispatch_kernel(const __grid_constant__ RowFormat pieces, const __grid_constant__ Tuning tuning,
                         const __grid_constant__ SlotDispatchStep step, const i32 counting_warps,
                         const DispatchRoles roles) {
  auto& shared = in_shared_memory<Shared>();
  extern __shared__ __align__(128) std::byte scratch[];
  if (SlotDispatch(step, pieces, tuning, shared.slots, *reinterpret_cast<SlotScratch*>(scratch)).run()) {
    dispatch_again(step, tuning, counting_warps, roles, shared, scratch);
  }
}

}  // namespace

cudaError_t load_slot_dispatch_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, slot_dispatch_kernel);
}

cudaError_t launch(const SlotDispatchStep& step, const Budget& budget, cudaStream_t stream) {
  const i32 sending_warps = greater(1, budget.sms - 1) * kMoverWarps;
  const RowFormat pieces =
      step.rows.format.cut(greater(1, sending_warps / greater(1, step.rows.route.tokens)));
  SlotDispatchStep sized = step;
  sized.header.piece_columns = pieces.panel_columns;
  slot_dispatch_kernel<<<blocks_for(step.part, budget), kMoverWarps * kWarpLanes, kScratchBytes, stream>>>(
      pieces, budget.tuning, sized, counting_warps(step.count, kScratchBytes),
      DispatchRoles::deal(step.rows, budget.tuning, kScratchBytes));
  return cudaGetLastError();
}

}  // namespace ferry::gpu
