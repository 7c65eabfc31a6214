#include "backends/cuda/device/retry_crew.cuh"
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

// A peer's batch was too large for the slots, so this rank goes along with it through the rings. Doing that
// here spares every other call three launches that would do nothing.
__device__ __noinline__ void dispatch_again(const SlotDispatchStep& step, const Tuning& tuning,
                                            i32 counting_warps, DispatchRoles roles, bool last_out,
                                            Shared& shared, std::byte* scratch) {
  Crew& crew = in_shared_memory<Crew>();
  const RetryCrew retry(step.rows.self.progress(), crew);
  const u64 number = shared.slots.meeting.standing.number;
  const bool retries = shared.slots.meeting.outcome == Outcome::kRetry;
  __syncthreads();
  if (last_out && retries) {
    take_count_step(step.count, counting_warps, Crew::alone(), shared.index.meeting, scratch);
    __syncthreads();
    take_index_step(step.index, Crew::alone(), shared.index);
  }
  if (last_out) retry.call(number, retries);
  if (retries && (last_out || retry.await_call(number)))
    dispatch_through_rings(step.rows, tuning, roles, crew, shared.rings, scratch);
}

__global__ void __launch_bounds__(kSlotWarps* kWarpLanes, 1)
    slot_dispatch_kernel(const __grid_constant__ RowFormat pieces, const __grid_constant__ Tuning tuning,
                         const __grid_constant__ SlotDispatchStep step, const i32 counting_warps,
                         const DispatchRoles roles) {
  auto& shared = in_shared_memory<Shared>();
  extern __shared__ __align__(128) std::byte scratch[];
  const SlotDispatch dispatch(step, pieces, tuning, shared.slots, *reinterpret_cast<SlotScratch*>(scratch));
  dispatch.run();
  if (dispatch.meeting().outcome() == Outcome::kRetry)
    RetryCrew(step.rows.self.progress(), in_shared_memory<Crew>()).volunteer();
  const bool last_out = dispatch.leave();
  // Blocks may have volunteered before the last was aborted.
  if (const Outcome outcome = dispatch.meeting().outcome();
      outcome == Outcome::kRetry || (last_out && outcome == Outcome::kAborted)) {
    dispatch_again(step, tuning, counting_warps, roles, last_out, shared, scratch);
  }
}

}  // namespace

cudaError_t load_slot_dispatch_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, slot_dispatch_kernel);
}

cudaError_t launch(const SlotDispatchStep& step, const Budget& budget, cudaStream_t stream) {
  const i32 sending_warps = greater(1, budget.sms - 1) * kSlotWarps;
  const RowFormat pieces =
      step.rows.format.cut(greater(1, sending_warps / greater(1, step.rows.route.tokens)));
  SlotDispatchStep sized = step;
  sized.header.piece_columns = pieces.panel_columns;
  slot_dispatch_kernel<<<blocks_for(step.part, budget), kSlotWarps * kWarpLanes, kScratchBytes, stream>>>(
      pieces, budget.tuning, sized, counting_warps(step.count, kScratchBytes),
      DispatchRoles::deal(step.rows, budget.tuning, kSlotWarps, kScratchBytes));
  return cudaGetLastError();
}

}  // namespace ferry::gpu
