#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/latency/fast/combine.cuh"
#include "ops/moe/latency/fast/dispatch.cuh"

// Short kernels for the usual decoding call: the padded layout on one node, with aligned rows. They write
// what the slot kernels would, so each rank chooses for itself.
//
// A kernel of microseconds spends most of them fetching instructions, so rare paths are out of line and loops
// stay rolled. Timestamps on an H100 show a 1-token call to be a chain of dependent stages of 1 to 3
// microseconds each, which shrink with the amount of code that they run. Warming caches with the parameters
// or the ids does not shorten it, and neither does rehearsing a sum while its rows are on their way.
namespace ferry::gpu {
namespace {

constexpr i32 kDispatchThreads = kFastDispatchWarps * kWarpLanes;
constexpr i32 kCombineThreads = kFastCombineWarps * kWarpLanes;
constexpr i32 kMostRanks = kWarpLanes;
constexpr i32 kMostHidden = 1 << 15;  // keeps each `Divisor` exact

bool is_usual(const DeviceComm& comm, const RouteTables& route, const Part& part) {
  return route.padded() && comm.ranks <= kMostRanks && (part.sends() || part.receives());
}

bool is_usual_cast(Cast cast) {
  return cast == Cast::kFp8 || cast == Cast::kFp8Pow2 || cast == Cast::kFp8Ue8m0;
}

template <bool kCasts>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    fast_dispatch_kernel(const __grid_constant__ FastDispatchShape shape,
                         const __grid_constant__ Tuning tuning,
                         const __grid_constant__ SlotDispatchStep step) {
  if constexpr (kHasBulkCopy) {
    extern __shared__ __align__(128) std::byte memory[];
    FastDispatch<kCasts> dispatch(step, shape, tuning, in_shared_memory<FastDispatchShared>(), memory);
    dispatch.run();
    dispatch.leave();
  }
}

__global__ void __launch_bounds__(kCombineThreads, 1)
    fast_combine_kernel(const __grid_constant__ FastCombineShape shape, const __grid_constant__ Tuning tuning,
                        const __grid_constant__ CombineStep step) {
  if constexpr (kHasBulkCopy) {
    extern __shared__ __align__(128) std::byte buffers[];
    auto& shared = in_shared_memory<FastCombineShared>();
    const StepContext context(step.comm, shared.context, static_cast<i32>(gridDim.x));
    FastCombine(step, shape, tuning, context, shared).run(buffers);
    if (!context.leave(Wrote::kOnlyRows)) return;
    if (!context.release_exposed(false)) [[unlikely]]
      cold_path([&step, outcome = context.outcome()] { poison(this_block(), step, outcome); });
    context.finish(0);
  }
}

bool has_vector_rows(const Matrix& matrix, i32 columns, i32 element_bytes) {
  return columns <= kMostHidden && matrix.has_vector_rows(columns, element_bytes);
}

i64 group_stride_of(const Matrix& matrix, const RouteTables& route) {
  return matrix.group_rows == 0 ? route.group_rows * matrix.row_stride : matrix.group_stride;
}

}  // namespace

bool suits_fast(const SlotDispatchStep& step, const TunedConfig& config) {
  const i32 room = dynamic_shared_bytes<FastDispatchShared>(config.shared_bytes);
  const DispatchStep& rows = step.rows;
  const RowFormat& format = rows.format;
  const ProvenanceTables& provenance = step.index.provenance;
  const bool casts = rows.cast.cast != Cast::kNone;
  return is_usual(rows.comm, rows.route, step.part) && step.plans && moe_signature(rows.header).align == 1 &&
         (casts ? is_usual_cast(rows.cast.cast) && rows.in_dtype == DType::kBFloat16
                : format.scale_words == 0) &&
         has_vector_rows(rows.in, format.hidden, casts ? 2 : format.element_bytes) &&
         has_vector_rows(rows.out, format.hidden, format.element_bytes) && provenance.arrivals == nullptr &&
         provenance.source_ends == nullptr && FastOffsets::shared_bytes(step) <= room / 4 &&
         FastPlanner::shared_bytes(step) <= room * 3 / 4;
}

bool suits_fast(const CombineStep& step, const TunedConfig& /*config*/) {
  return step.slot_use == SlotUse::kAlways && is_usual(step.comm, step.route, step.part) &&
         moe_signature(step.header).dtype == DType::kBFloat16 && !step.encodes_terms() &&
         step.num_biases == 0 && !step.widens && step.ready_flags.signals.data == nullptr &&
         step.in.group_rows == 0 && has_vector_rows(step.in, step.format.hidden, 2) &&
         has_vector_rows(step.out, step.format.hidden, 2);
}

void launch_fast(const SlotDispatchStep& step, const TunedConfig& config) {
  constexpr i32 kRowWarps = FastDispatchShape::kRowWarps;
  const DispatchStep& rows = step.rows;
  const i32 blocks = config.tuning.fast_blocks(rows.route.tokens, config.sms);
  const i32 offsets_bytes = FastOffsets::shared_bytes(step);
  const i32 room = dynamic_shared_bytes<FastDispatchShared>(config.shared_bytes);

  // As many pieces as leave each warp one. Block 0 is busy planning.
  const i32 grains = ceil_div(rows.format.hidden, kColumnStep);
  const i32 wanted = max(1, max(1, blocks - 1) * kRowWarps / max(1, rows.route.tokens));
  SlotDispatchStep sized = step;
  sized.header.piece_columns = ceil_div(grains, wanted) * kColumnStep;
  sized.header.exposure = config.tuning.exposure_for(step);

  const i32 row_bytes = rows.format.whole().value_bytes;
  const i32 buffer_bytes =
      round_up(ceil_div(row_bytes, ceil_div(row_bytes, (room - offsets_bytes) / kRowWarps & ~127)), 128);
  const FastDispatchShape shape{Divisor::of(ceil_div(rows.format.hidden, sized.header.piece_columns)),
                                Divisor::of(ceil_div(row_bytes, buffer_bytes)),
                                buffer_bytes,
                                offsets_bytes,
                                group_stride_of(rows.out, rows.route),
                                group_stride_of(rows.out_scales, rows.route)};
  launch_kernel(rows.cast.cast == Cast::kNone ? kKernel<fast_dispatch_kernel<false>>
                                              : kKernel<fast_dispatch_kernel<true>>,
                config, blocks, kDispatchThreads, room, shape, config.tuning, sized);
}

void launch_fast(const CombineStep& step, const TunedConfig& config) {
  const Tuning& tuning = config.tuning;
  const i32 blocks = tuning.fast_blocks(step.route.tokens, config.sms);
  const i32 room = dynamic_shared_bytes<FastCombineShared>(config.shared_bytes);
  CombineStep sized = step;
  sized.header.exposure = tuning.exposure_for(step);
  const bool pipelines = tuning.fast_pipelines(step, blocks);
  const i32 senders =
      !step.part.sends() || sized.header.exposure.exposed() ? 0 : tuning.senders_in_fast(pipelines, blocks);
  const i32 summers = kFastCombineWarps - senders;
  const i32 buffer_bytes = room / max(1, senders) & ~127;

  // A small sum takes one round. In a large one longer ranges cost less, while every warp still has many.
  const i32 steps = ceil_div(step.format.whole().value_bytes, FastCombineShape::kStepBytes);
  const i32 steps_each = ceil_div(step.route.tokens * steps, blocks * summers);
  const i32 range_steps =
      max(1, steps_each <= 2 ? steps_each : min(steps_each / (pipelines && senders > 0 ? 8 : 4), 4));
  const FastCombineShape shape{summers,
                               senders,
                               buffer_bytes,
                               ChunkShift::to_fit(step.format, buffer_bytes, false),
                               Divisor::of(ceil_div(steps, range_steps)),
                               range_steps * FastCombineShape::kStepBytes,
                               pipelines};
  launch_kernel(kKernel<fast_combine_kernel>, config, blocks, kCombineThreads, room, shape, tuning, sized);
}

}  // namespace ferry::gpu
