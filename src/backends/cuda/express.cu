#include "backends/cuda/express/combine.cuh"
#include "backends/cuda/express/dispatch.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"

// Short kernels for the usual decoding call: the padded layout on one node, with aligned rows. They write
// what the slot kernels would, so each rank chooses for itself.
namespace ferry::gpu {
namespace {

constexpr i32 kDispatchThreads = kExpressDispatchWarps * kWarpLanes;
constexpr i32 kCombineThreads = kExpressCombineWarps * kWarpLanes;
constexpr i32 kMostRanks = kWarpLanes;
constexpr i32 kMostHidden = 1 << 15;  // keeps each `Divisor` exact

bool is_usual(const Self& self, const RouteTables& route, const Part& part) {
  return route.padded() && self.ranks <= kMostRanks && (part.sends() || part.receives());
}

bool is_usual_cast(Cast cast) {
  return cast == Cast::kFp8 || cast == Cast::kFp8Pow2 || cast == Cast::kFp8Ue8m0;
}

template <bool kCasts>
__global__ void __launch_bounds__(kDispatchThreads, 1)
    express_dispatch_kernel(const __grid_constant__ ExpressDispatchShape shape,
                            const __grid_constant__ Tuning tuning,
                            const __grid_constant__ SlotDispatchStep step) {
  if constexpr (FERRY_HAS_BULK_COPY) {
    extern __shared__ __align__(128) std::byte memory[];
    ExpressDispatch<kCasts> dispatch(step, shape, tuning, in_shared_memory<ExpressDispatchShared>(), memory);
    dispatch.run();
    dispatch.leave();
  }
}

__global__ void __launch_bounds__(kCombineThreads, 1)
    express_combine_kernel(const __grid_constant__ ExpressCombineShape shape,
                           const __grid_constant__ Tuning tuning, const __grid_constant__ CombineStep step) {
  if constexpr (FERRY_HAS_BULK_COPY) {
    extern __shared__ __align__(128) std::byte buffers[];
    auto& shared = in_shared_memory<ExpressCombineShared>();
    const Meeting meeting(step.self, shared.meeting, static_cast<i32>(gridDim.x));
    ExpressCombine(step, shape, tuning, meeting, shared).run(buffers);
    if (!meeting.leave(Wrote::kOnlyRows)) return;
    if (!meeting.release_exposed(false)) [[unlikely]]
      rarely([&step, outcome = meeting.outcome()] { spoil(this_block(), step, outcome); });
    meeting.finish(0);
  }
}

bool has_vector_rows(const Matrix& matrix, i32 columns, i32 element_bytes) {
  return matrix.column_stride == element_bytes && columns <= kMostHidden &&
         (bits_as<i64>(matrix.data) | matrix.row_stride | matrix.group_stride |
          i64{columns} * element_bytes) %
                 16 ==
             0;
}

i64 group_stride_of(const Matrix& matrix, const RouteTables& route) {
  return matrix.group_rows == 0 ? route.group_rows * matrix.row_stride : matrix.group_stride;
}

}  // namespace

cudaError_t load_express_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, express_dispatch_kernel<false>, express_dispatch_kernel<true>,
                      express_combine_kernel);
}

bool kernels_are_for_sm90() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, express_combine_kernel) == cudaSuccess &&
         attributes.ptxVersion >= 90;
}

bool suits_express(const SlotDispatchStep& step, const Budget& budget) {
  const i32 room = dynamic_shared_bytes<ExpressDispatchShared>(budget.shared_bytes);
  const DispatchStep& rows = step.rows;
  const RowFormat& format = rows.format;
  const ProvenanceTables& provenance = step.index.provenance;
  const bool casts = rows.cast.cast != Cast::kNone;
  return is_usual(rows.self, rows.route, step.part) && step.plans && rows.header.signature.align == 1 &&
         (casts ? is_usual_cast(rows.cast.cast) && rows.in_dtype == DType::kBFloat16
                : format.scale_words == 0) &&
         has_vector_rows(rows.in, format.hidden, casts ? 2 : format.element_bytes) &&
         has_vector_rows(rows.out, format.hidden, format.element_bytes) && provenance.arrivals == nullptr &&
         provenance.source_ends == nullptr && ExpressBooks::shared_bytes(step) <= room / 4 &&
         ExpressPlanner::shared_bytes(step) <= room * 3 / 4;
}

bool suits_express(const CombineStep& step, const Budget& /*budget*/) {
  return step.slot_use == SlotUse::kAlways && is_usual(step.self, step.route, step.part) &&
         step.header.signature.dtype == DType::kBFloat16 && !step.log_format && step.num_biases == 0 &&
         step.gate.signals.data == nullptr && step.in.group_rows == 0 &&
         has_vector_rows(step.in, step.format.hidden, 2) && has_vector_rows(step.out, step.format.hidden, 2);
}

cudaError_t launch_express(const SlotDispatchStep& step, const Budget& budget, cudaStream_t stream) {
  constexpr i32 kRowWarps = ExpressDispatchShape::kRowWarps;
  const DispatchStep& rows = step.rows;
  const i32 blocks = budget.tuning.express_blocks(rows.route.tokens, budget.sms);
  const i32 book_bytes = ExpressBooks::shared_bytes(step);
  const i32 room = dynamic_shared_bytes<ExpressDispatchShared>(budget.shared_bytes);

  // As many pieces as leave each warp one. Block 0 is busy planning.
  const i32 grains = ceil_div(rows.format.hidden, kColumnStep);
  const i32 wanted = greater(1, greater(1, blocks - 1) * kRowWarps / greater(1, rows.route.tokens));
  SlotDispatchStep sized = step;
  sized.header.piece_columns = ceil_div(grains, wanted) * kColumnStep;
  sized.header.exposure = budget.tuning.exposure_for(step);

  const i32 row_bytes = rows.format.whole().value_bytes;
  const i32 buffer_bytes =
      round_up(ceil_div(row_bytes, ceil_div(row_bytes, (room - book_bytes) / kRowWarps & ~127)), 128);
  const ExpressDispatchShape shape{Divisor::of(ceil_div(rows.format.hidden, sized.header.piece_columns)),
                                   Divisor::of(ceil_div(row_bytes, buffer_bytes)),
                                   buffer_bytes,
                                   book_bytes,
                                   group_stride_of(rows.out, rows.route),
                                   group_stride_of(rows.out_scales, rows.route)};
  return launch_overlapped(
      rows.cast.cast == Cast::kNone ? express_dispatch_kernel<false> : express_dispatch_kernel<true>, budget,
      blocks, kDispatchThreads, room, stream, shape, budget.tuning, sized);
}

cudaError_t launch_express(const CombineStep& step, const Budget& budget, cudaStream_t stream) {
  const Tuning& tuning = budget.tuning;
  const i32 blocks = tuning.express_blocks(step.route.tokens, budget.sms);
  const i32 room = dynamic_shared_bytes<ExpressCombineShared>(budget.shared_bytes);
  CombineStep sized = step;
  sized.header.exposure = tuning.exposure_for(step);
  const bool streams = tuning.express_streams(step, blocks);
  const i32 senders =
      !step.part.sends() || sized.header.exposure.exposed() ? 0 : tuning.senders_in_express(streams, blocks);
  const i32 summers = kExpressCombineWarps - senders;
  const i32 buffer_bytes = room / greater(1, senders) & ~127;

  // A small sum takes one round. In a large one longer ranges cost less, while every warp still has many.
  const i32 steps = ceil_div(step.format.whole().value_bytes, ExpressCombineShape::kStepBytes);
  const i32 steps_each = ceil_div(step.route.tokens * steps, blocks * summers);
  const i32 range_steps =
      greater(1, steps_each <= 2 ? steps_each : lesser(steps_each / (streams && senders > 0 ? 8 : 4), 4));
  const ExpressCombineShape shape{summers,
                                  senders,
                                  buffer_bytes,
                                  Halvings::to_fit(step.format, buffer_bytes, false),
                                  Divisor::of(ceil_div(steps, range_steps)),
                                  range_steps * ExpressCombineShape::kStepBytes,
                                  streams};
  return launch_overlapped(express_combine_kernel, budget, blocks, kCombineThreads, room, stream, shape,
                           tuning, sized);
}

}  // namespace ferry::gpu
