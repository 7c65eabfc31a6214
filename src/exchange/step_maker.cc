#include "exchange/step_maker.h"

#include "protocol/indexing.h"

namespace ferry {
namespace {

Gate gate_of(const ReadySignals& ready, const Route& route) {
  const Tensor& signals = ready.signals;
  const i64 size = size_of(signals.dtype);
  return {{signals.as<std::byte>(), signals.strides[0] * size, signals.strides[1] * size},
          static_cast<i32>(ready.block_rows.value_or(greater(1, route.group_rows))),
          static_cast<i32>(ready.threshold)};
}

}  // namespace

Header StepMaker::header(StepKind kind, const Route& route, const Cargo& cargo) const {
  return {.signature = {.kind = kind,
                        .layout = route.layout,
                        .dtype = cargo.dtype,
                        .hidden = cargo.hidden,
                        .scale_dtype = cargo.scale_dtype,
                        .scale_words = cargo.scale_words,
                        .topk = route.topk,
                        .experts = route.num_experts,
                        .align = route.align,
                        .group_rows = route.group_rows,
                        .hooked = hooked_ ? 1 : 0}};
}

CountStep StepMaker::count_without_ids(const Route& route, const Cargo& cargo, i32 room) const {
  CountStep step{
      .self = self_,
      .header = header(StepKind::kCount, route, cargo),
      .route = RouteTables::of(route, self_.ranks),
      .placement = endpoint_.placement_of(route.num_experts, self_.window().head().tables.placement)};
  step.header.capacity = room;
  return step;
}

CountStep StepMaker::count(const Routing& routing, const Route& route, const Cargo& cargo, i32 room) const {
  CountStep step = count_without_ids(route, cargo, room);
  step.header.signature.leaves_out = routing.drop_overflow ? 1 : 0;
  step.ids = matrix_of(routing.topk_ids);
  step.wide_ids = routing.topk_ids.dtype == DType::kInt64;
  return step;
}

IndexStep StepMaker::index(const Routing& routing, const CountStep& count, const Dispatched& got) const {
  const bool own_experts = got.route.num_experts == endpoint_.num_experts();
  IndexStep step{.self = self_,
                 .header = count.header,
                 .route = RouteTables::of(got.route, self_.ranks),
                 .placement = count.placement,
                 .ring = Ring::of(self_.layout.ring_bytes, TileRecord::bytes(self_.ranks, got.route.topk)),
                 .weights = routing.topk_weights ? matrix_of(*routing.topk_weights) : Matrix{},
                 .out_ids = got.topk_ids ? got.topk_ids->as<std::byte>() : nullptr,
                 .wide_ids = count.wide_ids,
                 .out_weights = got.topk_weights ? got.topk_weights->as<float>() : nullptr,
                 .summary = got.summary ? got.summary->as<i32>() : nullptr,
                 .expert_load = own_experts ? &self_.window().head().statistics.expert_load[0] : nullptr};
  step.header.signature.kind = StepKind::kIndex;
  step.header.panel_items = step.route.tiles;
  return step;
}

template <class Step>
Step StepMaker::moving(StepKind kind, const Route& route, const Cargo& cargo) const {
  const RowFormat format = cargo.format();
  return {.self = self_,
          .header = header(kind, route, cargo),
          .route = RouteTables::of(route, self_.ranks),
          .format = format,
          .ring = Ring::of(ring_bytes_for(kind, self_.layout.ring_bytes), format.panel(0).bytes())};
}

DispatchStep StepMaker::dispatch(const Payload& payload, const Cargo& cargo, const Dispatched& got) const {
  auto step = moving<DispatchStep>(StepKind::kDispatch, got.route, cargo);
  step.header.exposure = exposure_of(got.route, got.rows, got.scales);
  step.in_dtype = payload.x.dtype;
  step.cast = {payload.cast, static_cast<i32>(payload.x.shape[1]), payload.global_scale.value_or(1.0F),
               payload.global_scale_tensor ? payload.global_scale_tensor->as<float>() : nullptr};
  step.in = matrix_of(payload.x);
  if (payload.scales) step.in_scales = matrix_of(*payload.scales);
  step.out = matrix_of(got.rows);
  if (got.scales) step.out_scales = matrix_of(*got.scales);
  if (got.summary) step.summary = got.summary->as<i32>();
  return step;
}

// It has a count's signature, so that it can meet the count of a rank whose batch is too large for the slots.
SlotDispatchStep StepMaker::planned_in_slots(const CountStep& count, const IndexStep& index,
                                             const DispatchStep& rows) {
  SlotDispatchStep step{.header = count.header, .rows = rows, .count = count, .index = index};
  step.header.exposure = rows.header.exposure;
  step.header.panel_items = rows.route.tokens;
  return step;
}

// The route's seats are planned again, which gives the same rows and needs nothing from a peer beforehand.
SlotDispatchStep StepMaker::reused_in_slots(const Route& route, const Cargo& cargo,
                                            const DispatchStep& rows) const {
  SlotDispatchStep step{.plans = false,
                        .header = rows.header,
                        .rows = rows,
                        .count = count_without_ids(route, cargo, kMaxRows)};
  step.header.panel_items = route.tokens;
  return step;
}

CombineStep StepMaker::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                               const Tensor& out, SlotUse slot_use) const {
  auto step = moving<CombineStep>(StepKind::kCombine, route, cargo_of_rows(rows));
  step.slot_use = slot_use;
  step.weighted = options.weighted;
  // Only in this layout does a rank weight its peers' tokens.
  step.header.signature.leaves_out = route.layout == Layout::kExpert && !options.weighted ? 1 : 0;
  step.sums_own_in_place = route.layout != Layout::kExpert && !hooked_ && !options.ready;
  step.in = matrix_of(rows);
  if (options.ready) {
    step.gate = gate_of(*options.ready, route);
  } else {
    step.header.exposure = exposure_of(route, rows, std::nullopt);
  }
  for (const Tensor& bias : options.biases) step.biases[step.num_biases++] = matrix_of(bias);
  step.out = matrix_of(out);
  return step;
}

// Peers reach an expert-side tensor directly if it lies in the arena, unless that would send more rows over a
// link (the expert layout) or hold up the send step of a hooked call.
Exposure StepMaker::exposure_of(const Route& route, const Tensor& rows,
                                const std::optional<Tensor>& scales) const {
  const auto in_arena = [&](const Tensor& tensor) {
    const Extent extent = Extent::of(tensor);
    return endpoint_.arena().holds(extent.begin, extent.end);
  };
  const Matrix values = matrix_of(rows);
  if (route.layout == Layout::kExpert || hooked_ || !in_arena(rows) ||
      values.column_stride != size_of(rows.dtype))
    return {};
  if (scales && !in_arena(*scales)) return {};
  const Matrix words = scales ? matrix_of(*scales) : Matrix{self_.base};
  return {values.data - self_.base,
          values.row_stride,
          values.group_stride,
          words.data - self_.base,
          words.row_stride,
          words.group_stride,
          static_cast<i32>(words.column_stride),
          values.group_rows,
          words.group_rows};
}

}  // namespace ferry
