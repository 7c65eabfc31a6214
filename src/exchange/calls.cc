#include "exchange/calls.h"

#include "exchange/arguments.h"
#include "ferry/error.h"
#include "protocol/indexing.h"

namespace ferry {
namespace {

class Call {
 public:
  Call(Endpoint& endpoint, const Launch& launch)
      : endpoint_(endpoint), launch_(launch), self_(endpoint.self()) {}

  Dispatched plan_and_dispatch(const Payload& payload, const Routing& routing) {
    Dispatched got;
    Route& route = got.route;
    Cargo cargo;
    // If the room is known beforehand, every step is queued at once, and the device never waits for the host.
    const bool room_known = routing.capacity || (payload.out && (payload.out_scales || !has_scales(payload)));
    i32 room = 0;
    prepare([&] {
      cargo = check_payload(payload, endpoint_.device());
      check_routing(routing, payload, endpoint_.device());
      if (!routing.capacity && endpoint_.backend().capturing()) {
        throw InvalidValue(
            "without capacity the host waits for the counts, which it cannot do during CUDA graph "
            "capture; pass capacity, or an earlier route");
      }
      route = start_route(routing);
      room = static_cast<i32>(routing.capacity.value_or(room_in(payload)));
      if (room_known) allocate_results(payload, routing, cargo, room, room, got);
    });

    CountStep count = count_step(routing, route, cargo);
    count.header.capacity = room;
    count.serial = routing.capacity ? 0 : endpoint_.next_count_serial();
    run(count);
    if (routing.drop_overflow) {
      count.second_count = true;
      run(count);
    }
    if (!room_known) {
      const Board& board = endpoint_.await_count(count.serial, launch_);
      prepare([&] { allocate_results(payload, routing, cargo, board.rows, board.arrivals, got); });
    }
    run(index_step(routing, count, got));
    run(dispatch_step(payload, cargo, got));
    if (!routing.capacity) cut_to_counts(endpoint_.await_count(count.serial, launch_), got);
    return got;
  }

  Dispatched dispatch_along(const Payload& payload, const Route& route) {
    Dispatched got{.route = route};
    Cargo cargo;
    prepare([&] {
      check_own(route);
      cargo = check_payload(payload, endpoint_.device());
      check_reuse(payload, route);
      allocate_rows(payload, cargo, got);
    });
    run(dispatch_step(payload, cargo, got));
    return got;
  }

  Tensor combine_along(const Tensor& rows, const Route& route, const CombineOptions& options) {
    Tensor out;
    prepare([&] {
      check_own(route);
      check_combine(rows, route, options, endpoint_.device());
      out = options.out ? *options.out : allocate(Output::kRows, rows.dtype, {route.tokens, rows.shape[1]});
    });
    const Cargo cargo{rows.dtype, static_cast<i32>(rows.shape[1])};
    auto step = moving_step<CombineStep>(StepKind::kCombine, route, cargo);
    step.header.exposure = exposure_of(route, rows, std::nullopt);
    step.weighted = options.weighted;
    step.in = matrix_of(rows);
    for (const Tensor& bias : options.biases) step.biases[step.num_biases++] = matrix_of(bias);
    step.out = matrix_of(out);
    run(step);
    return out;
  }

 private:
  template <class Work>
  void prepare(const Work& work) {
    endpoint_.prepare(launch_, [&] {
      check_launch(launch_);
      work();
    });
    endpoint_.backend().follow_allocations(launch_);
  }

  template <class Step>
  void run(const Step& step) {
    endpoint_.backend().run(step, launch_);
  }

  void check_own(const Route& route) const {
    if (route.exchange == endpoint_.identity()) return;
    throw InvalidValue("route was made by another Exchange; use a route from a dispatch on this one");
  }

  [[nodiscard]] Tensor allocate(Output output, Tensor tensor) const {
    if (launch_.allocator) {
      launch_.allocator(output, tensor);
    } else {
      endpoint_.backend().allocate(tensor, launch_);
    }
    return tensor;
  }

  [[nodiscard]] Tensor allocate(Output output, DType dtype, std::initializer_list<i64> shape) const {
    return allocate(output, Tensor::view(nullptr, dtype, shape, endpoint_.device()));
  }

  // The table covers the exchange's own experts. A call with another number of them deals consecutive blocks.
  [[nodiscard]] Placement placement_of(i32 experts, const PlacementTable& table) const {
    return {experts == endpoint_.num_experts() ? &table : nullptr, experts, self_.ranks};
  }

  [[nodiscard]] Route start_route(const Routing& routing) const {
    const auto experts = static_cast<i32>(routing.num_experts.value_or(endpoint_.num_experts()));
    Route route{.layout = routing.layout,
                .num_experts = experts,
                .local_experts = placement_of(experts, endpoint_.placement()).experts_on(self_.rank),
                .topk = static_cast<i32>(routing.topk_ids.shape[1]),
                .align = static_cast<i32>(routing.align),
                .tokens = static_cast<i32>(routing.topk_ids.shape[0]),
                .exchange = endpoint_.identity()};
    route.sent = allocate(Output::kSent, DType::kInt32, {RouteTables::of(route, self_.ranks).sent_words});
    return route;
  }

  void allocate_rows(const Payload& payload, const Cargo& cargo, Dispatched& got) const {
    const i64 rows = got.route.rows;
    got.rows = payload.out ? *payload.out : allocate(Output::kRows, cargo.dtype, {rows, cargo.hidden});
    got.rows.shape[0] = rows;
    if (cargo.scale_words == 0) return;
    Tensor scales = Tensor::view(nullptr, cargo.scale_dtype, {rows, cargo.scale_words}, endpoint_.device());
    // Grouped GEMMs read column-major scales with TMA, which needs each column to start on 16 bytes.
    if (payload.column_major_scales) scales.strides = {1, round_up<i64>(rows, 4)};
    got.scales = payload.out_scales ? *payload.out_scales : allocate(Output::kScales, scales);
    got.scales->shape[0] = rows;
  }

  void allocate_results(const Payload& payload, const Routing& routing, const Cargo& cargo, i32 rows,
                        i32 arrivals, Dispatched& got) const {
    Route& route = got.route;
    route.rows = rows;
    route.max_arrivals = arrivals;
    allocate_rows(payload, cargo, got);
    route.received =
        allocate(Output::kReceived, DType::kInt32, {RouteTables::of(route, self_.ranks).received_words});
    got.summary = allocate(Output::kSummary, DType::kInt32, {summary::kCounts + 2 * route.local_experts + 1});
    const bool by_rank = route.layout == Layout::kRank;
    if (by_rank) got.topk_ids = allocate(Output::kTopkIds, routing.topk_ids.dtype, {rows, route.topk});
    if (!routing.topk_weights) return;
    got.topk_weights = by_rank ? allocate(Output::kTopkWeights, DType::kFloat32, {rows, route.topk})
                               : allocate(Output::kTopkWeights, DType::kFloat32, {rows});
  }

  static bool has_scales(const Payload& payload) { return payload.scales || payload.cast != Cast::kNone; }

  static void cut_to_counts(const Board& board, Dispatched& got) {
    got.host_counts.emplace(&board.counts[0], &board.counts[got.route.local_experts]);
    got.rows.shape[0] = got.route.rows = board.rows;
    for (std::optional<Tensor>* each : {&got.scales, &got.topk_ids, &got.topk_weights}) {
      if (*each) (*each)->shape[0] = board.rows;
    }
  }

  static Header header_of(StepKind kind, const Route& route, const Cargo& cargo) {
    return {.signature = {kind, route.layout, cargo.dtype, cargo.hidden, cargo.scale_dtype, cargo.scale_words,
                          route.topk, route.num_experts, route.align}};
  }

  [[nodiscard]] CountStep count_step(const Routing& routing, const Route& route, const Cargo& cargo) const {
    CountStep step{.self = self_,
                   .header = header_of(StepKind::kCount, route, cargo),
                   .route = RouteTables::of(route, self_.ranks),
                   .placement = placement_of(route.num_experts, self_.window().head().tables.placement),
                   .ids = matrix_of(routing.topk_ids),
                   .wide_ids = routing.topk_ids.dtype == DType::kInt64};
    step.header.signature.drops = routing.drop_overflow ? 1 : 0;
    return step;
  }

  [[nodiscard]] IndexStep index_step(const Routing& routing, const CountStep& count,
                                     const Dispatched& got) const {
    IndexStep step{.self = self_,
                   .header = count.header,
                   .route = RouteTables::of(got.route, self_.ranks),
                   .placement = count.placement,
                   .ring = Ring::of(self_.layout.ring_bytes, TileRecord::bytes(self_.ranks, got.route.topk)),
                   .weights = routing.topk_weights ? matrix_of(*routing.topk_weights) : Matrix{},
                   .out_ids = got.topk_ids ? got.topk_ids->as<std::byte>() : nullptr,
                   .wide_ids = count.wide_ids,
                   .out_weights = got.topk_weights ? got.topk_weights->as<float>() : nullptr,
                   .summary = got.summary ? got.summary->as<i32>() : nullptr};
    step.header.signature.kind = StepKind::kIndex;
    step.header.panel_items = step.route.tiles;
    return step;
  }

  template <class Step>
  [[nodiscard]] Step moving_step(StepKind kind, const Route& route, const Cargo& cargo) const {
    const RowFormat format = RowFormat::of(cargo.hidden, size_of(cargo.dtype), cargo.scale_words);
    return {.self = self_,
            .header = header_of(kind, route, cargo),
            .route = RouteTables::of(route, self_.ranks),
            .format = format,
            .ring = Ring::of(ring_bytes_for(kind, self_.layout.ring_bytes), format.panel(0).bytes())};
  }

  [[nodiscard]] DispatchStep dispatch_step(const Payload& payload, const Cargo& cargo,
                                           const Dispatched& got) const {
    auto step = moving_step<DispatchStep>(StepKind::kDispatch, got.route, cargo);
    step.header.exposure = exposure_of(got.route, got.rows, got.scales);
    step.in_dtype = payload.x.dtype;
    step.cast = payload.cast;
    step.in = matrix_of(payload.x);
    if (payload.scales) step.in_scales = matrix_of(*payload.scales);
    step.out = matrix_of(got.rows);
    if (got.scales) step.out_scales = matrix_of(*got.scales);
    if (got.summary) step.summary = got.summary->as<i32>();
    return step;
  }

  // Peers reach an expert-side tensor directly if it lies in the arena and has one row for each arrival.
  [[nodiscard]] Exposure exposure_of(const Route& route, const Tensor& rows,
                                     const std::optional<Tensor>& scales) const {
    const auto in_arena = [&](const Tensor& tensor) {
      const Extent extent = Extent::of(tensor);
      return endpoint_.arena().holds(extent.begin, extent.end);
    };
    const Matrix values = matrix_of(rows);
    if (route.layout != Layout::kRank || !in_arena(rows) || values.column_stride != size_of(rows.dtype))
      return {};
    if (!scales) return {values.data - self_.base, values.row_stride};
    if (!in_arena(*scales)) return {};
    const Matrix words = matrix_of(*scales);
    return {values.data - self_.base, values.row_stride, words.data - self_.base, words.row_stride,
            words.column_stride};
  }

  Endpoint& endpoint_;
  const Launch& launch_;
  const Self& self_;
};

}  // namespace

Dispatched plan_and_dispatch(Endpoint& endpoint, const Payload& payload, const Routing& routing,
                             const Launch& launch) {
  return Call(endpoint, launch).plan_and_dispatch(payload, routing);
}

Dispatched dispatch_along(Endpoint& endpoint, const Payload& payload, const Route& route,
                          const Launch& launch) {
  return Call(endpoint, launch).dispatch_along(payload, route);
}

Tensor combine_along(Endpoint& endpoint, const Tensor& rows, const Route& route,
                     const CombineOptions& options, const Launch& launch) {
  return Call(endpoint, launch).combine_along(rows, route, options);
}

}  // namespace ferry
