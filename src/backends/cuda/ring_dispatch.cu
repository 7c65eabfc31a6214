#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/count.cuh"
#include "backends/cuda/steps/index.cuh"
#include "backends/cuda/steps/ring_dispatch.cuh"

// The three steps of a dispatch through the rings.
namespace ferry::gpu {
namespace {

__global__ void __launch_bounds__(kPlannerWarps* kWarpLanes)
    count_kernel(const __grid_constant__ CountStep step, const i32 warps) {
  extern __shared__ __align__(128) std::byte scratch[];
  await_previous_kernel();
  take_count_step(step, warps, Crew::whole_grid(), in_shared_memory<MeetingState>(), scratch);
}

__global__ void __launch_bounds__(kIndexWarps* kWarpLanes, 1)
    index_kernel(const __grid_constant__ IndexStep step) {
  await_previous_kernel();
  if (was_guessed_short(step)) return;
  take_index_step(step, Crew::whole_grid(), in_shared_memory<IndexShared>());
}

__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    dispatch_kernel(const __grid_constant__ DispatchStep step, const __grid_constant__ Tuning tuning,
                    const DispatchRoles roles) {
  extern __shared__ __align__(128) std::byte scratch[];
  await_previous_kernel();
  if (was_guessed_short(step)) return;
  dispatch_through_rings(step, tuning, roles, Crew::whole_grid(), in_shared_memory<RingDispatchShared>(),
                         scratch);
}

}  // namespace

template <>
cudaError_t Kernels<kAcrossNodes>::load_ring_dispatch(i32 shared_bytes) {
  return load_kernels(shared_bytes, count_kernel, index_kernel, dispatch_kernel);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const CountStep& step, const Budget& budget, cudaStream_t stream) {
  const i32 warps = counting_warps(step, dynamic_shared_bytes<MeetingState>(budget.shared_bytes));
  const i32 blocks = lesser(budget.sms, greater(1, ceil_div(step.route.segments, 4)));
  const i32 shared_bytes =
      greater<i32>(4 * warps * SegmentCounter::words(step.placement), CountScratch::bytes(step));
  return launch_overlapped(count_kernel, budget, blocks, kPlannerWarps * kWarpLanes, shared_bytes, stream,
                           step, warps);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const IndexStep& step, const Budget& budget, cudaStream_t stream) {
  return launch_overlapped(index_kernel, budget, budget.sms, kIndexWarps * kWarpLanes, 0, stream, step);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch(const DispatchStep& step, const Budget& budget,
                                          cudaStream_t stream) {
  const auto roles = DispatchRoles::deal(step, budget.tuning, kMoverWarps,
                                         dynamic_shared_bytes<RingDispatchShared>(budget.shared_bytes));
  const i32 threads = greater(roles.warps * kWarpLanes, Meeting::kLeastThreads);
  return launch_overlapped(dispatch_kernel, budget, budget.sms, threads, roles.warps * step.ring.slot_bytes,
                           stream, step, budget.tuning, roles);
}

}  // namespace ferry::gpu
