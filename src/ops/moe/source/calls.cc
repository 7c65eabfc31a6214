#include "ops/moe/source/calls.h"

#include "ops/moe/compat/extra_arguments.h"
#include "ops/moe/outputs.h"
#include "ops/moe/step_maker.h"

namespace ferry {
namespace {

constexpr i64 kVectorBytes = 16;
constexpr i32 kLineSpacing = 128;  // so that no two rows share a cache line

void refuse_if_given(bool is_given, const char* name) {
  if (is_given)
    throw InvalidValue(str_cat(name, R"( does not go with layout="source"; drop it, or use another layout)"));
}

void check_exchange(const Moe& moe, const Launch& launch) {
  check_launch(launch);
  check_layout(Layout::kSource, moe.comm());
  refuse_if_given(launch.hook != nullptr, "a hook");
  if (moe.communicator().runs_across_nodes() || moe.comm().ranks > kMaxNodeRanks)
    throw InvalidValue(R"(layout="source" needs all ranks on one node; use layout="rank" with capacity)");
}

void check_source_route(const Moe& moe, const Route& route) {
  if (route.layout != Layout::kSource || route.exchange != moe.identity())
    throw InvalidValue(
        R"(route is not from a dispatch with layout="source" on this Exchange; pass one that is)");
}

// `bytes` is with the scales.
void check_source_rows(const DeviceComm& comm, const Route& route, const RowFormat& format, i64 bytes) {
  if (const i32 row_bytes = format.whole().value_bytes; row_bytes % kVectorBytes != 0) {
    throw InvalidValue(str_cat("a row has ", row_bytes, R"( bytes, and layout="source" needs a multiple of )",
                               kVectorBytes, "; pad the rows, or use another layout"));
  }
  if (bytes > comm.layout.slots.row_bytes) refuse_wide_rows(route.rows, format, comm.layout.slots.row_bytes);
}

Tensor source_view(Moe& moe, std::byte* data, DType dtype, const Route& route, i64 width) {
  return moe.communicator().view_of_window(data, dtype, {route.ranks, route.group_rows, width});
}

// Bank 0 has the rows and then their scales. Behind its picks each bank has one of the two tables.
void add_views(Moe& moe, const WireFormat& wire, Dispatched& got) {
  const DeviceComm& comm = moe.comm();
  const Route& route = got.route;
  const RowFormat format = wire.format();
  const i64 scales_at = round_up<i64>(i64{route.rows} * format.whole().value_bytes, kFlagSpacing);
  check_source_rows(comm, route, format, scales_at + i64{route.rows} * wire.scale_words * i64{sizeof(u32)});
  std::byte* first = comm.window().bank(0).row(0, 0).data;
  const auto table = [&](i32 bank, DType dtype) {
    std::byte* data = comm.window().bank(bank).scratch() + picks_bytes(comm.layout.slots.max_rows);
    return source_view(moe, data, dtype, route, route.topk);
  };
  got.rows = source_view(moe, first, wire.dtype, route, wire.hidden);
  got.scales = source_view(moe, first + scales_at, wire.scale_dtype, route, wire.scale_words);
  got.topk_ids = table(0, DType::kInt32);
  got.topk_weights = table(1, DType::kFloat32);
}

// At the end of the bank, so that the rows can be cast from `combine_buffer`.
Tensor buffer_for_cast(Moe& moe, const Route& route, i64 hidden) {
  const auto format =
      RowFormat::of(static_cast<i32>(hidden), 1, static_cast<i32>(hidden / kLargestScaleGroup));
  const i64 row_bytes = round_up(format.whole().bytes(), kLineSpacing);
  const DeviceComm& comm = moe.comm();
  check_source_rows(comm, route, format, route.rows * row_bytes);
  std::byte* end = comm.window().bank(1).scratch();
  return source_view(moe, end - route.rows * row_bytes, DType::kUInt8, route, row_bytes);
}

i32 capacity_of(const Routing& routing, const DeviceComm& comm) {
  const i64 tokens = routing.topk_ids.shape[0];
  const i32 most = comm.layout.slots.max_rows;
  const i64 capacity = routing.capacity.value_or(most);
  if (capacity < max<i64>(tokens, 1) || capacity > most) {
    throw InvalidValue(
        str_cat("there are ", tokens, " tokens, capacity is ", capacity, " and max_tokens is ", most,
                R"(; in layout="source" capacity must be at least 1, and lie between the other )",
                "two on every rank"));
  }
  return static_cast<i32>(capacity);
}

// The steps need both banks, so open hooks are received first.
template <class... Step>
void run_in_both_banks(Moe& moe, const Launch& launch, const Step*... steps) {
  moe.queue(launch, [&] {
    moe.communicator().hooks().empty_banks(launch);
    ((steps == nullptr ? void() : moe.runner().run(steps, launch)), ...);
  });
}

}  // namespace

Dispatched dispatch_by_source(Moe& moe, const Payload& payload, const Routing& routing,
                              const Launch& launch) {
  Communicator& communicator = moe.communicator();
  const Outputs outputs(moe, launch);
  Dispatched got;
  Route& route = got.route;
  WireFormat wire;
  communicator.prepare(launch, [&] {
    check_exchange(moe, launch);
    refuse_if_given(payload.out || payload.out_scales, payload.out ? "out" : "out_scales");
    refuse_if_given(payload.column_major_scales, R"(scale_order="column")");
    refuse_if_given(routing.drop_overflow, R"(overflow="drop")");
    refuse_if_given(routing.extras.ranks || routing.extras.portable, "an extra of the routing");
    refuse_if_given(routing.extras.provenance.asks_for_any(), "provenance");
    wire = check_payload(payload, routing.layout, communicator.device());
    check_routing(routing, payload, communicator.device());
    check_no_views(moe.comm(), payload, &routing);
    route = outputs.start_route(routing, capacity_of(routing, moe.comm()));
    route.rows = route.max_arrivals = route.ranks * route.group_rows;
    add_views(moe, wire, got);
    outputs.add_tables(got);
  });
  communicator.backend().follow_allocations(launch);

  const StepMaker steps(moe, launch);
  SourceDispatchStep step{.count = steps.count(payload, routing, route, wire, route.rows),
                          .rows = steps.dispatch(payload, wire, got),
                          .out_ids = got.topk_ids.value().as<i32>(),
                          .out_weights = got.topk_weights.value().as<float>(),
                          .weights = routing.topk_weights ? matrix_of(*routing.topk_weights) : Matrix{},
                          .expert_load = moe.expert_load_for(route)};
  step.count.header.piece_columns = wire.hidden;
  if (wire.scale_words == 0) got.scales.reset();
  if (!routing.topk_weights) got.topk_weights.reset();
  run_in_both_banks(moe, launch, &step);
  return got;
}

Tensor combine_buffer_of(Moe& moe, const Route& route, DType dtype, i64 hidden) {
  check_source_route(moe, route);
  if (dtype != DType::kBFloat16 && dtype != DType::kFloat16 && dtype != DType::kFloat32)
    throw InvalidType(str_cat("dtype is ", name_of(dtype), "; a combine takes bfloat16, float16 or float32"));
  check_range("hidden", hidden, 1, kMaxHidden);
  const auto format = RowFormat::of(static_cast<i32>(hidden), size_of(dtype), 0);
  check_source_rows(moe.comm(), route, format, i64{route.rows} * format.whole().value_bytes);
  return source_view(moe, moe.comm().window().bank(1).row(0, 0).data, dtype, route, hidden);
}

Tensor combine_by_source(Moe& moe, const Tensor& rows, const Route& route, const CombineOptions& options,
                         const Launch& launch) {
  Communicator& communicator = moe.communicator();
  Tensor out;
  Tensor buffer;
  bool is_in_buffer = false;
  communicator.prepare(launch, [&] {
    check_exchange(moe, launch);
    check_source_route(moe, route);
    check_combine(rows, route, options, communicator.device());
    check_combine_extras(rows, route, options, launch, communicator.device());
    refuse_if_given(options.extras.side || options.extras.node_ranks != 0, "an extra of the combine");
    check_no_views(moe.comm(), nullptr, options);
    buffer = options.cast == Cast::kNone ? combine_buffer_of(moe, route, rows.dtype, width_of(rows))
                                         : buffer_for_cast(moe, route, width_of(rows));
    is_in_buffer = options.cast == Cast::kNone && matrix_of(rows) == matrix_of(buffer);
    if (!is_in_buffer) check_apart("rows", rows, "the place that this combine copies them to", buffer);
    out = Outputs(moe, launch).sums_for(rows, route, options);
  });
  communicator.backend().follow_allocations(launch);

  StagingJob staging{{StepMaker(moe, launch).combine(rows, route, options, out), matrix_of(buffer)}};
  staging.step.sums.header.piece_columns = staging.step.sums.format.hidden;
  run_in_both_banks(moe, launch, is_in_buffer ? nullptr : &staging, &staging.step);
  return out;
}

}  // namespace ferry
