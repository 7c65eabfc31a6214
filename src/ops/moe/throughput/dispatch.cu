#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/plan/count.cuh"
#include "ops/moe/plan/index.cuh"
#include "ops/moe/throughput/dispatch.cuh"

// The three steps of a dispatch through the rings.
//
// A large dispatch is planned in steps of its own. Through the slots, which plan as they move, 4096 tokens
// take 2.2 times as long on an H100, and a quarter longer with the arena. A bare push into the arena, with no
// plan and no signals, would save 12%, and 22% for FP8.
//
// Each step is a launch. On an H200, one launch for both index and move gains about 2 microseconds at 1 token
// on two ranks and loses 6 at 500 tokens. On eight ranks any gain is within the scatter.
namespace ferry::gpu {
namespace {

__global__ void __launch_bounds__(kPlannerWarps* kWarpLanes)
    count_kernel(const __grid_constant__ CountStep step, const i32 warps) {
  extern __shared__ __align__(128) std::byte scratch[];
  pdl_wait();
  take_count_step(step, warps, BlockGroup::whole_grid(), in_shared_memory<StepShared>(), scratch);
}

__global__ void __launch_bounds__(kIndexWarps* kWarpLanes, 1)
    index_kernel(const __grid_constant__ IndexStep step) {
  pdl_wait();
  if (was_guessed_short(step)) return;
  take_index_step(step, BlockGroup::whole_grid(), in_shared_memory<IndexShared>());
}

__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    dispatch_kernel(const __grid_constant__ DispatchStep step, const __grid_constant__ Tuning tuning,
                    const DispatchRoles roles) {
  extern __shared__ __align__(128) std::byte scratch[];
  pdl_wait();
  if (was_guessed_short(step)) return;
  dispatch_through_rings(step, tuning, roles, BlockGroup::whole_grid(),
                         in_shared_memory<RingDispatchShared>(), scratch);
}

}  // namespace

template <>
void Kernels<kAcrossNodes>::launch(const CountStep& step, const TunedConfig& config) {
  const i32 warps = counting_warps(step, dynamic_shared_bytes<StepShared>(config.shared_bytes));
  const i32 blocks = min(config.sms, max(1, ceil_div(step.route.segments, 4)));
  const i32 shared_bytes =
      max<i32>(4 * warps * SegmentCounter::words(step.placement), CountScratch::bytes(step));
  launch_kernel(kKernel<count_kernel>, config, blocks, kPlannerWarps * kWarpLanes, shared_bytes, step, warps);
}

template <>
void Kernels<kAcrossNodes>::launch(const IndexStep& step, const TunedConfig& config) {
  launch_kernel(kKernel<index_kernel>, config, config.sms, kIndexWarps * kWarpLanes, 0, step);
}

template <>
void Kernels<kAcrossNodes>::launch(const DispatchStep& step, const TunedConfig& config) {
  const auto roles = DispatchRoles::deal(step, config.tuning, kMoverWarps,
                                         dynamic_shared_bytes<RingDispatchShared>(config.shared_bytes));
  const i32 threads = max(roles.warps * kWarpLanes, StepContext::kLeastThreads);
  launch_kernel(kKernel<dispatch_kernel>, config, config.sms, threads, roles.warps * step.ring.slot_bytes,
                step, config.tuning, roles);
}

}  // namespace ferry::gpu
