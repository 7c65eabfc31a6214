#include "ops/moe/outputs.h"

namespace ferry {
namespace {

Tensor first_rows(Tensor tensor, const Route& route) {
  tensor.shape.at(tensor.dims - 2) = route.layout == Layout::kPadded ? route.group_rows : route.rows;
  return tensor;
}

// Grouped GEMMs read column-major scales with TMA, which needs each column to start on 16 bytes.
void make_column_major(Tensor& scales) {
  const int rows = scales.dims - 2;
  const i64 column = round_up<i64>(scales.shape.at(rows), 4);
  scales.strides[0] = column * scales.shape.at(rows + 1);
  scales.strides.at(rows) = 1;
  scales.strides.at(rows + 1) = column;
}

}  // namespace

RouteWords words_of(const Route& route) {
  const RouteTables tables = RouteTables::of(route, route.ranks);
  return {tables.sent_words, tables.received_words};
}

Route Outputs::start_route(const Routing& routing, i32 group_rows) const {
  const bool placed = moe_.is_placed(routing);
  Route route{.layout = routing.layout,
              .num_experts = placed ? moe_.num_seats()
                                    : static_cast<i32>(routing.num_experts.value_or(moe_.comm().ranks)),
              .topk = static_cast<i32>(routing.topk_ids.shape[1]),
              .align = static_cast<i32>(routing.align),
              .tokens = static_cast<i32>(routing.topk_ids.shape[0]),
              .group_rows = group_rows,
              .exchange = moe_.identity(),
              .portable = routing.extras.portable,
              .by_ranks = routing.extras.ranks.has_value(),
              .in_blocks = !placed,
              .rank = moe_.comm().rank,
              .ranks = moe_.comm().ranks};
  route.local_experts = moe_.local_experts_of(route);
  route.sent = allocate(Output::kSent, DType::kInt32, {words_of(route).sent});
  return route;
}

void Outputs::add_results(const Payload& payload, const Routing& routing, const WireFormat& wire, i32 rows,
                          i32 arrivals, Dispatched& got) {
  Route& route = got.route;
  route.rows = rows;
  route.max_arrivals = arrivals;
  add_rows(payload, wire, got);
  add_tables(got);
  const Provenance& wanted = routing.extras.provenance;
  if (wanted.row_tokens) got.row_tokens = allocate(Output::kRowTokens, for_each_row(route, DType::kInt32, 0));
  if (wanted.source_stride) {
    const i64 most =
        routing.capacity && *wanted.source_stride > 0 ? *wanted.source_stride * route.ranks : arrivals;
    got.arrivals = allocate(Output::kArrivals, DType::kInt32,
                            {min<i64>(arrivals, most), ProvenanceTables::kFixedColumns + route.topk});
  }
  if (route.topk == 0) return;
  const bool by_rank = route.layout == Layout::kRank;
  if (by_rank)
    got.topk_ids = allocate(Output::kTopkIds, for_each_row(route, routing.topk_ids.dtype, route.topk));
  if (!routing.topk_weights) return;
  got.topk_weights =
      allocate(Output::kTopkWeights, for_each_row(route, DType::kFloat32, by_rank ? route.topk : 0));
}

void Outputs::add_tables(Dispatched& got) const {
  Route& route = got.route;
  route.received = allocate(Output::kReceived, DType::kInt32, {words_of(route).received});
  got.summary = allocate(Output::kSummary, DType::kInt32, {summary::kCounts + 2 * route.local_experts + 1});
}

Tensor Outputs::sums_for(const Tensor& rows, const Route& route, const CombineOptions& options) const {
  if (options.out) return *options.out;
  return allocate(Output::kRows, options.out_dtype.value_or(rows.dtype), {route.tokens, width_of(rows)});
}

void Outputs::add_rows(const Payload& payload, const WireFormat& wire, Dispatched& got) {
  const Route& route = got.route;
  got.rows = payload.out ? first_rows(*payload.out, route)
                         : allocate(Output::kRows, for_each_row(route, wire.dtype, wire.hidden));
  if (wire.scale_words == 0) return;
  Tensor scales = for_each_row(route, wire.scale_dtype, wire.scale_words);
  if (payload.column_major_scales) make_column_major(scales);
  got.scales =
      payload.out_scales ? first_rows(*payload.out_scales, route) : allocate(Output::kScales, scales);
  if (payload.column_major_scales && !payload.out_scales) by_columns_ = got.scales;
}

void Outputs::zero_padding() {
  if (!by_columns_) return;
  const Tensor scales = std::move(*by_columns_);
  by_columns_.reset();
  const i64 size = size_of(scales.dtype);
  const i64 used = scales.shape.at(scales.dims - 2) * size;
  const i64 pitch = scales.strides.at(scales.dims - 1) * size;
  if (used == pitch || scales.span_bytes() < pitch) return;
  moe_.communicator().backend().zero(scales.as<std::byte>() + used, pitch, pitch - used,
                                     scales.span_bytes() / pitch, launch_);
}

Tensor Outputs::allocate(Output output, DType dtype, std::initializer_list<i64> shape) const {
  return allocate(output, Tensor::view(nullptr, dtype, shape, moe_.communicator().device()));
}

Tensor Outputs::allocate(Output output, Tensor tensor) const {
  if (launch_.allocator) {
    launch_.allocator(output, tensor);
  } else {
    moe_.communicator().backend().allocate(tensor, launch_);
  }
  return tensor;
}

Tensor Outputs::for_each_row(const Route& route, DType dtype, i64 width) const {
  const bool padded = route.layout == Layout::kPadded;
  const std::array<i64, 3> sizes{route.local_experts, padded ? route.group_rows : route.rows, width};
  const auto shape = std::span(sizes).first(width == 0 ? 2 : 3).subspan(padded ? 0 : 1);
  return Tensor::view(nullptr, dtype, shape, moe_.communicator().device());
}

void for_each_output_by_rows(Dispatched& got, FunctionRef<void(Output, Tensor&)> visit) {
  visit(Output::kRows, got.rows);
  for (const auto& [output, tensor] : {std::pair{Output::kScales, &got.scales},
                                       {Output::kTopkIds, &got.topk_ids},
                                       {Output::kTopkWeights, &got.topk_weights},
                                       {Output::kRowTokens, &got.row_tokens}}) {
    if (*tensor) visit(output, **tensor);
  }
}

void cut_to_counts(const MoeResults& counted, Dispatched& got) {
  got.host_counts.emplace(&counted.counts[0], &counted.counts[got.route.local_experts]);
  got.route.rows = counted.rows;
  for_each_output_by_rows(got, [&](Output /*output*/, Tensor& tensor) { tensor.shape[0] = counted.rows; });
}

}  // namespace ferry
