#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/source/combine.cuh"
#include "ops/moe/source/dispatch.cuh"

namespace ferry::gpu {
namespace {

constexpr i32 kSourceThreads = kSourceWarps * kWarpLanes;

template <bool kCasts>
__global__ void __launch_bounds__(kSourceThreads, 1)
    source_dispatch_kernel(const __grid_constant__ SourceDispatchShape shape,
                           const __grid_constant__ SourceDispatchStep step) {
  SourceDispatch<kCasts>(step, shape, in_shared_memory<SourceDispatchShared>()).run();
}

template <bool kCasts>
__global__ void __launch_bounds__(kSourceThreads, 1)
    staging_kernel(const __grid_constant__ RowRanges ranges, const __grid_constant__ SourceCombineStep step) {
  const auto blocks = static_cast<i32>(gridDim.x);
  pdl_wait();
  stage_results<kCasts>(step, ranges, this_warp() * blocks + static_cast<i32>(blockIdx.x),
                        kSourceWarps * blocks);
  pdl_launch_dependents();
}

template <class Format>
__global__ void __launch_bounds__(kSourceThreads, 1)
    source_combine_kernel(const __grid_constant__ RowRanges ranges,
                          const __grid_constant__ SourceCombineStep step) {
  const StepContext context(step.sums.comm, in_shared_memory<StepShared>(), static_cast<i32>(gridDim.x));
  SourceCombine<Format>(step, ranges, context).run();
  if (!context.leave(Wrote::kOnlyRows)) return;
  if (context.outcome() != Outcome::kFine) [[unlikely]]
    cold_path([&sums = step.sums, outcome = context.outcome()] { poison(this_block(), sums, outcome); });
  context.finish(0);
}

i32 blocks_for_items(i64 items, i32 sms, const Tuning& tuning) {
  return static_cast<i32>(max<i64>(1, min<i64>(sms, ceil_div<i64>(items, tuning.source_items_a_block))));
}

}  // namespace

void launch(const SourceDispatchStep& step, const TunedConfig& config) {
  const RouteTables& route = step.rows.route;
  const i32 sms = min(config.sms, step.flags());
  const i32 grains = ceil_div(step.rows.format.hidden, kColumnStep);
  const i32 piece_grains = ceil_div(grains, max(1, sms * kSourceWarps / max(1, route.tokens)));
  const SourceDispatchShape shape{Divisor::of(max(1, ceil_div(grains, piece_grains))),
                                  piece_grains * kColumnStep, Divisor::of(step.flags())};
  // Sending a warp's worth of slots to every rank counts as an item too.
  const i64 items =
      max<i64>(route.tokens * shape.pieces.value, i64{route.rows} * route.topk / (4 * kWarpLanes));
  launch_kernel(step.rows.cast.cast == Cast::kNone ? kKernel<source_dispatch_kernel<false>>
                                                   : kKernel<source_dispatch_kernel<true>>,
                config, blocks_for_items(items, sms, config.tuning), kSourceThreads, 0, shape, step);
}

void launch(const StagingJob& job, const TunedConfig& config) {
  const CombineStep& sums = job.step.sums;
  constexpr i32 kMostSteps = 4;  // rows that are not in use leave some warps less to do
  const auto ranges =
      RowRanges::of(sums.route.rows, sums.format.hidden, kColumnStep, config.sms * kSourceWarps, kMostSteps);
  launch_kernel(sums.casts ? kKernel<staging_kernel<true>> : kKernel<staging_kernel<false>>, config,
                blocks_for_items(i64{sums.route.rows} * ranges.count.value, config.sms, config.tuning),
                kSourceThreads, 0, ranges, job.step);
}

void launch(const SourceCombineStep& step, const TunedConfig& config) {
  const CombineStep& sums = step.sums;
  const DType dtype = moe_signature(sums.header).dtype;
  const auto ranges = RowRanges::of(sums.route.tokens, sums.format.hidden, 16 * kWarpLanes / size_of(dtype),
                                    config.sms * kSourceWarps, INT32_MAX);
  auto* kernel = for_dtype(dtype, kKernel<source_combine_kernel<BFloat16>>,
                           kKernel<source_combine_kernel<Float16>>, kKernel<source_combine_kernel<Float32>>);
  launch_kernel(sums.casts ? kKernel<source_combine_kernel<Fp8Terms>> : kernel, config,
                blocks_for_items(sums.route.tokens * ranges.count.value, config.sms, config.tuning),
                kSourceThreads, 0, ranges, step);
}

}  // namespace ferry::gpu
