#include "ops/moe/step_maker.h"

#include "device/log_format.h"
#include "ops/moe/plan/indexing.h"

namespace ferry {
namespace {

ReadyFlags ready_flags_of(const ReadySignals& ready, const Route& route) {
  const Tensor& signals = ready.signals;
  const i64 size = size_of(signals.dtype);
  return {{signals.as<std::byte>(), signals.strides[0] * size, signals.strides[1] * size},
          static_cast<i32>(ready.block_rows.value_or(max(1, route.group_rows))),
          static_cast<i32>(ready.threshold)};
}

template <class T>
T* data_of(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

ProvenanceTables tables_of(const Provenance& wanted, const Dispatched& got) {
  return {.row_tokens = data_of<i32>(got.row_tokens),
          .arrivals = data_of<i32>(got.arrivals),
          .source_ends = data_of<i32>(wanted.source_ends),
          .source_runs = data_of<i64>(wanted.source_runs),
          .token_rows = data_of<i32>(wanted.token_rows),
          .load = data_of<i32>(wanted.load),
          .expert_ends = data_of<i32>(wanted.expert_ends),
          .ids_copy = data_of<std::byte>(wanted.ids_copy),
          .arrival_rows = got.arrivals ? static_cast<i32>(got.arrivals->shape[0]) : 0,
          .source_ends_stride = wanted.source_ends ? static_cast<i32>(wanted.source_ends->strides[0]) : 1,
          .source_stride = static_cast<i32>(wanted.source_stride.value_or(0))};
}

// The log format's ranges travel as scales.
WireFormat wire_format_of(const Tensor& rows, const CombineOptions& options) {
  const auto hidden = static_cast<i32>(rows.shape.at(rows.dims - 1));
  if (options.cast != Cast::kNone)
    return {DType::kFloat8E4M3, hidden, DType::kFloat32, hidden / kLargestScaleGroup};
  return options.extras.log_format ? WireFormat{rows.dtype, hidden, DType::kInt32, hidden / kLogGroup}
                                   : WireFormat{rows.dtype, hidden};
}

void add_side(const SideValues& side, CombineStep& step) {
  const Tensor& values = side.values;
  const i64 size = size_of(values.dtype);
  step.side = {.width = static_cast<i32>(side.out.shape[1]),
               .offset = step.format.panel(0).bytes(),
               .from_owners = side.from_owners,
               .in = values.dims == 2 ? matrix_of(values)
                                      : Matrix{values.as<std::byte>(), values.strides[0] * size, size},
               .out = side.out.as<float>()};
  step.header.sends_side = 1;
}

void leave_room_for_side(i32 width, CombineStep& step) {
  step.ring =
      Ring::of(step.comm.layout.ring_bytes, step.format.panel(0).bytes() + width * i32{sizeof(float)});
  moe_signature(step.header).scale_words = width;
  step.header.exposure = {};
}

void add_extras(const CombineExtras& extras, CombineStep& step) {
  if (extras.topk_weights) step.weights = matrix_of(*extras.topk_weights);
  if (extras.topk_ids) {
    step.ids = matrix_of(*extras.topk_ids);
    step.wide_ids = extras.topk_ids->dtype == DType::kInt64;
  }
  if (extras.by_slot) {
    step.route.by_slot = true;
    moe_signature(step.header).leaves_out = kLeavesOutRankSums;
  }
  step.sums_by_node = extras.node_sums;
  step.node_ranks = static_cast<i32>(extras.node_ranks);
  if (extras.side) add_side(*extras.side, step);
  if (extras.side || extras.room_for_side)
    leave_room_for_side(extras.side ? step.side.width : step.route.topk, step);
}

}  // namespace

Header StepMaker::header(Opcode kind, const Route& route, const WireFormat& wire) const {
  const MoeSignature signature{
      .opcode = kind,
      .layout = route.layout,
      .dtype = wire.dtype,
      .hidden = wire.hidden,
      .scale_dtype = wire.scale_dtype,
      .scale_words = wire.scale_words,
      .experts = route.num_experts,
      .align = route.align,
      .group_rows = route.group_rows,
      .topk = static_cast<u8>(route.topk),
      .flags = static_cast<u8>((hooked_ ? kHooked : 0) | (moe_.is_placed(route) ? kPlaced : 0) |
                               static_cast<i32>(gradients_) << kGradientsShift),
      .scale_group = wire.scale_group,
      .global_scale = wire.global_scale};
  return {.signature = signature.opaque()};
}

CountStep StepMaker::count_without_ids(const Route& route, const WireFormat& wire, i32 room) const {
  CountStep step{.comm = comm_,
                 .header = header(Opcode::kCount, route, wire),
                 .route = RouteTables::of(route, comm_.ranks),
                 .placement = moe_.placement_of(route)};
  step.header.capacity = room;
  return step;
}

CountStep StepMaker::count(const Payload& payload, const Routing& routing, const Route& route,
                           const WireFormat& wire, i32 room) const {
  CountStep step = count_without_ids(route, wire, room);
  step.global_scale = data_of<float>(payload.global_scale_tensor);
  moe_signature(step.header).leaves_out = routing.drop_overflow ? 1 : 0;
  step.ids = matrix_of(routing.topk_ids);
  step.wide_ids = routing.topk_ids.dtype == DType::kInt64;
  const RoutingExtras& extras = routing.extras;
  step.any_negative_id = extras.any_negative_id || extras.ranks;
  if (route.layout == Layout::kRank)
    moe_signature(step.header).align = static_cast<i32>(extras.provenance.count_align);
  if (extras.ranks) {
    step.chosen_ranks = matrix_of(extras.ranks->chosen);
    step.given_counts = extras.ranks->counts.as<i32>();
  }
  return step;
}

IndexStep StepMaker::index(const Routing& routing, const CountStep& count, const Dispatched& got) const {
  IndexStep step{.comm = comm_,
                 .header = count.header,
                 .route = RouteTables::of(got.route, comm_.ranks),
                 .placement = count.placement,
                 .ring = Ring::of(comm_.layout.ring_bytes, TileRecord::bytes(comm_.ranks, got.route.topk)),
                 .weights = routing.topk_weights ? matrix_of(*routing.topk_weights) : Matrix{},
                 .out_ids = data_of<std::byte>(got.topk_ids),
                 .wide_ids = count.wide_ids,
                 .out_weights = data_of<float>(got.topk_weights),
                 .summary = data_of<i32>(got.summary),
                 .expert_load = moe_.expert_load_for(got.route),
                 .by_last_slot = routing.extras.by_last_slot,
                 .all_weights = routing.extras.all_weights && got.route.layout == Layout::kRank,
                 .provenance = tables_of(routing.extras.provenance, got)};
  const ProvenanceTables& told = step.provenance;
  step.tells_provenance = told.row_tokens != nullptr || told.arrivals != nullptr ||
                          told.source_ends != nullptr || told.source_runs != nullptr;
  step.header.signature.opcode = Opcode::kIndex;
  moe_signature(step.header).global_scale = 1.0F;  // the count has compared it
  step.header.panel_items = step.route.tiles;
  return step;
}

template <class Step>
Step StepMaker::moving(Opcode kind, const Route& route, const WireFormat& wire) const {
  const RowFormat format = wire.format();
  RouteTables tables = RouteTables::of(route, comm_.ranks);
  tables.checked = route.checks != nullptr;
  return {.comm = comm_,
          .header = header(kind, route, wire),
          .route = tables,
          .format = format,
          .ring = Ring::of(ring_bytes_for(kind, comm_.layout.ring_bytes), format.panel(0).bytes())};
}

DispatchStep StepMaker::dispatch(const Payload& payload, const WireFormat& wire,
                                 const Dispatched& got) const {
  auto step = moving<DispatchStep>(Opcode::kDispatch, got.route, wire);
  step.header.exposure = exposure_of(got.route, got.rows, got.scales);
  step.in_dtype = payload.x.dtype;
  step.cast = {payload.cast, static_cast<i32>(payload.x.shape[1]), payload.global_scale.value_or(1.0F),
               data_of<float>(payload.global_scale_tensor)};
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
SlotDispatchStep StepMaker::reused_in_slots(const Route& route, const WireFormat& wire,
                                            const DispatchStep& rows) const {
  SlotDispatchStep step{
      .plans = false, .header = rows.header, .rows = rows, .count = count_without_ids(route, wire, kMaxRows)};
  step.header.panel_items = route.tokens;
  return step;
}

CombineStep StepMaker::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                               const Tensor& out) const {
  const CombineExtras& extras = options.extras;
  auto step = moving<CombineStep>(Opcode::kCombine, route, wire_format_of(rows, options));
  moe_signature(step.header).dtype = rows.dtype;
  step.casts = options.cast != Cast::kNone;
  step.log_format = extras.log_format;
  step.weighted = options.weighted;
  if (route.layout == Layout::kPadded && options.weighted) {
    constexpr i64 kSize = sizeof(float);
    step.weights = {reinterpret_cast<std::byte*>(step.route.weights), route.topk * kSize, kSize};
  }
  // Only in this layout does a rank weight its peers' tokens.
  if (route.layout == Layout::kExpert && !options.weighted)
    moe_signature(step.header).leaves_out = kLeavesOutWeights;
  step.sums_own_in_place =
      route.layout != Layout::kExpert && !hooked_ && !options.ready && !step.encodes_terms();
  step.in = matrix_of(rows);
  if (options.ready) {
    step.ready_flags = ready_flags_of(*options.ready, route);
  } else if (!step.encodes_terms()) {
    step.header.exposure = exposure_of(route, rows, std::nullopt);
  }
  add_extras(extras, step);
  for (const Tensor& bias : options.biases) {
    step.biases[step.num_biases++] = matrix_of(bias);
    step.adds_to_out |= bias.data == out.data;
  }
  step.out = matrix_of(out);
  step.widens = out.dtype != rows.dtype;
  return step;
}

// Peers reach an expert-side tensor directly if it lies in the arena, unless that would send more rows over a
// link (the expert layout) or hold up the send step of a hooked call, or some peers are on another node. The
// source layout has fixed places.
Exposure StepMaker::exposure_of(const Route& route, const Tensor& rows,
                                const std::optional<Tensor>& scales) const {
  const Matrix values = matrix_of(rows);
  if (route.layout == Layout::kExpert || route.layout == Layout::kSource || hooked_ ||
      moe_.communicator().runs_across_nodes() || !moe_.communicator().in_arena(rows) ||
      values.column_stride != size_of(rows.dtype))
    return {};
  if (scales && !moe_.communicator().in_arena(*scales)) return {};
  const Matrix words = scales ? matrix_of(*scales) : Matrix{comm_.base};
  return {values.data - comm_.base,
          values.row_stride,
          values.group_stride,
          words.data - comm_.base,
          words.row_stride,
          words.group_stride,
          static_cast<i32>(words.column_stride),
          values.group_rows,
          words.group_rows};
}

}  // namespace ferry
