#include "ops/moe/compat/extra_arguments.h"

#include "core/tensor_checks.h"
#include "core/text.h"
#include "device/log_format.h"
#include "ferry/error.h"

namespace ferry {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw InvalidValue(otherwise);
}

void check_vector(const char* name, const Tensor& tensor, DType dtype, i64 length, Device device) {
  check_tensor(name, tensor, "[values]", device, {dtype});
  if (tensor.shape[0] != length)
    throw InvalidValue(str_cat(name, " has shape ", tensor.shape_text(), "; it must be [", length, "]"));
}

void check_dense(const char* name, const Tensor& tensor) {
  if (is_empty(tensor)) return;
  i64 stride = 1;
  for (int dim = tensor.dims - 1; dim >= 0; stride *= tensor.shape.at(dim--)) {
    if (tensor.shape.at(dim) > 1 && tensor.strides.at(dim) != stride)
      throw InvalidValue(str_cat(name, " is strided; pass a contiguous tensor"));
  }
}

void check_counts(const char* name, const Tensor& tensor, i64 length, Device device) {
  check_vector(name, tensor, DType::kInt32, length, device);
  check_dense(name, tensor);
}

void check_table(const char* name, const Tensor& tensor, DType dtype, i64 rows, i64 columns, Device device) {
  check_tensor(name, tensor, "[rows, columns]", device, {dtype});
  check_shape(name, tensor, rows, columns, "to go with the other arguments");
}

void check_dense_table(const char* name, const Tensor& tensor, DType dtype, i64 rows, i64 columns,
                       Device device) {
  check_table(name, tensor, dtype, rows, columns, device);
  check_dense(name, tensor);
}

void check_provenance(const RoutingExtras& extras, const Route& route, Device device) {
  const Provenance& wanted = extras.provenance;
  const i32 experts = route.local_experts;
  if (wanted.source_stride)
    check_range("the most tokens a rank", *wanted.source_stride, 0, INT32_MAX / route.ranks);
  if (wanted.source_ends)
    check_vector("source_ends", *wanted.source_ends, DType::kInt32, route.ranks, device);
  if (wanted.load) check_counts("provenance.load", *wanted.load, experts, device);
  if (wanted.source_runs) {
    require(route.layout == Layout::kPadded, "source_runs goes with the padded layout; drop it");
    check_dense_table("source_runs", *wanted.source_runs, DType::kInt64, experts, route.ranks, device);
  }
  if (wanted.token_rows) {
    require(extras.ranks.has_value(), "token_rows goes with a choice of ranks; drop it");
    check_dense_table("token_rows", *wanted.token_rows, DType::kInt32, route.tokens, route.ranks, device);
  }
  if (wanted.expert_ends) {
    require(route.layout != Layout::kPadded, "expert_ends does not go with the padded layout; drop it");
    check_counts("expert_ends", *wanted.expert_ends, experts, device);
  }
  check_range("the alignment", wanted.count_align, 1, kMostAlign);
}

void check_side(const SideValues& side, const Route& route, Device device) {
  if (route.layout == Layout::kExpert) {
    check_vector("topk_weights", side.values, DType::kFloat32, route.rows, device);
  } else {
    check_tensor("topk_weights", side.values, "[rows, topk]", device, {DType::kFloat32});
    check_shape("topk_weights", side.values, route.rows, side.from_owners ? route.topk : side.values.shape[1],
                "with a row for each row of x");
    require(is_empty(side.values) || matrix_of(side.values).column_stride == sizeof(float),
            "topk_weights has strided columns; pass a contiguous tensor");
  }
  const i64 width = route.layout == Layout::kExpert ? route.topk : side.values.shape[1];
  check_range("the width of topk_weights (topk)", width, 1, kMaxTopk);
  check_dense_table("the combined topk_weights", side.out, DType::kFloat32, route.tokens, width, device);
}

void check_log_rows(const char* name, const Tensor& tensor) {
  const Matrix rows = matrix_of(tensor);
  if (is_empty(tensor) || (rows.column_stride == size_of(tensor.dtype) &&
                           (std::bit_cast<i64>(rows.data) | rows.row_stride | rows.group_stride) % 16 == 0))
    return;
  throw InvalidValue(str_cat(name,
                             " has rows that are strided or do not start on 16 bytes, which the log format "
                             "needs; pass a copy"));
}

void check_log_format(const Tensor& rows, const CombineOptions& options) {
  require(rows.dtype == DType::kBFloat16 && rows.shape[2] % kLeastLogBlock == 0 && options.biases.empty(),
          "the log format takes bfloat16 rows whose width is a multiple of 512, and no bias; do without it");
  require(!options.out_dtype, "the log format takes no out_dtype; drop one of them");
  check_log_rows("rows", rows);
  if (options.out) check_log_rows("out", *options.out);
}

}  // namespace

void check_routing_extras(const Routing& routing, const Route& route, const Launch& launch, Device device) {
  const RoutingExtras& extras = routing.extras;
  check_provenance(extras, route, device);
  if (const auto& copy = extras.provenance.ids_copy)
    check_dense_table("ids_copy", *copy, routing.topk_ids.dtype, route.tokens, route.topk, device);
  if (extras.checksums) check_checksums(*extras.checksums, route, device);
  if (!extras.ranks) return;
  require(routing.layout == Layout::kRank && !routing.drop_overflow && !extras.by_last_slot &&
              launch.hook == nullptr,
          "a choice of ranks goes with the rank layout, and no hook, dropping or order by slots; drop those");
  check_table("is_token_in_rank", extras.ranks->chosen, DType::kUInt8, route.tokens, route.ranks, device);
  check_counts("num_tokens_per_expert", extras.ranks->counts, route.num_experts, device);
}

void check_combine_extras(const Tensor& rows, const Route& route, const CombineOptions& options,
                          const Launch& launch, Device device) {
  const CombineExtras& extras = options.extras;
  const bool padded = route.layout == Layout::kPadded;
  require(padded || !(extras.topk_ids || extras.topk_weights || extras.log_format),
          "ids, weights and the log format go with a combine in the padded layout; drop them");
  require(!extras.by_slot || (route.layout == Layout::kExpert && !options.weighted),
          "by_slot goes with an unweighted combine in the expert layout; drop it");
  require(
      !(extras.side || extras.room_for_side || extras.node_ranks != 0) || (!padded && launch.hook == nullptr),
      "side values and sums by node do not go with a padded or hooked combine; drop them");
  check_range("node_ranks", extras.node_ranks, 0, extras.by_slot ? 0 : kMaxRanks);
  if (extras.topk_ids) {
    check_tensor("topk_ids", *extras.topk_ids, "[tokens, topk]", device, {DType::kInt32, DType::kInt64});
    check_shape("topk_ids", *extras.topk_ids, route.tokens, route.topk, "as in the dispatch");
  }
  if (extras.topk_weights)
    check_table("topk_weights", *extras.topk_weights, DType::kFloat32, route.tokens, route.topk, device);
  if (extras.side) check_side(*extras.side, route, device);
  if (extras.log_format) check_log_format(rows, options);
}

void check_checksums(const Tensor& checksums, const Route& route, Device device) {
  require(route.by_ranks, "checksums go with a route by ranks; drop them");
  check_vector("checksums", checksums, DType::kInt32, kChecksums, device);
  check_dense("checksums", checksums);
}

void check_portable_route(const Route& route, const DeviceComm& comm, i32 local_experts, Device device) {
  require(route.rank == comm.rank && route.ranks == comm.ranks && route.local_experts == local_experts,
          "the handle was made on another rank, or in a group of another size; use one from this rank's "
          "dispatch");
  const RouteTables tables = RouteTables::of(route, comm.ranks);
  for (const auto& [table, words] :
       {std::pair{&route.sent, tables.sent_words}, std::pair{&route.received, tables.received_words}}) {
    require(table->device == device && table->data != nullptr && std::bit_cast<u64>(table->data) % 16 == 0 &&
                table->dtype == DType::kInt32 && table->span_bytes() >= 4 * words,
            "the handle's tensors have been cut, freed or moved to another device; pass it as dispatch "
            "returned it");
  }
}

SurveyJob checked_survey(const Tensor& topk_ids, const Survey& results, i32 ranks, Device device) {
  check_tensor("topk_ids", topk_ids, "[tokens, topk]", device, {DType::kInt32, DType::kInt64});
  check_range("the number of top-k slots", topk_ids.shape[0] * max<i64>(topk_ids.shape[1], 1), 0, kMaxRows);
  const i64 experts = results.slots_per_expert.shape[0];
  check_range("num_experts", experts, 1, kMaxExperts);
  check_counts("slots_per_expert", results.slots_per_expert, experts, device);
  check_counts("tokens_per_rank", results.tokens_per_rank, ranks, device);
  check_dense_table("chosen", results.chosen, DType::kUInt8, topk_ids.shape[0], ranks, device);
  SurveyJob job{.ids = matrix_of(topk_ids),
                .wide_ids = topk_ids.dtype == DType::kInt64,
                .tokens = static_cast<i32>(topk_ids.shape[0]),
                .topk = static_cast<i32>(topk_ids.shape[1]),
                .placement = {.experts = static_cast<i32>(experts), .ranks = ranks},
                .chosen = results.chosen.as<u8>(),
                .tokens_per_rank = results.tokens_per_rank.as<i32>(),
                .slots_per_expert = results.slots_per_expert.as<i32>()};
  if (!results.tokens_per_node) return job;
  const i64 nodes = results.tokens_per_node->shape[0];
  check_counts("tokens_per_node", *results.tokens_per_node, nodes, device);
  require(nodes > 0 && ranks % nodes == 0, "the length of tokens_per_node must divide the number of ranks");
  job.node_ranks = static_cast<i32>(ranks / nodes);
  job.tokens_per_node = results.tokens_per_node->as<i32>();
  return job;
}

ListingJob checked_listing(const ExpertLists& lists, Device device) {
  check_tensor("routing_map", lists.map, "[tokens, experts]", device, {DType::kUInt8});
  const i64 tokens = lists.map.shape[0];
  const i64 experts = lists.map.shape[1];
  const i64 topk = lists.ids.shape[1];
  check_range("the width of routing_map (num_experts)", experts, 1, kMaxExperts);
  check_range("the width of ids (topk)", topk, 1, kMaxTopk);
  check_range("the number of tokens", tokens, 0, kMaxRows / topk);
  check_dense_table("ids", lists.ids, DType::kInt32, tokens, topk, device);
  require(lists.probs.has_value() == lists.weights.has_value(),
          "probs and weights go together; pass both or neither");
  ListingJob job{.map = matrix_of(lists.map),
                 .tokens = static_cast<i32>(tokens),
                 .experts = static_cast<i32>(experts),
                 .topk = static_cast<i32>(topk),
                 .ids = lists.ids.as<i32>()};
  if (!lists.probs || !lists.weights) return job;
  check_table("probs", *lists.probs, DType::kFloat32, tokens, experts, device);
  check_dense_table("weights", *lists.weights, DType::kFloat32, tokens, topk, device);
  job.probs = matrix_of(*lists.probs);
  job.weights = lists.weights->as<float>();
  return job;
}

ReduceJob checked_reduce(const Tensor& rows, const Route& route, const Tensor& arrivals, const Tensor& out,
                         Device device) {
  constexpr i64 kFirstSlot = 2;  // see `Dispatched::arrivals`
  require(route.layout == Layout::kExpert, "route is not in the expert layout; its rows need no reduce");
  check_combine(rows, route, {}, device);
  const i64 tokens = arrivals.shape[0];
  check_dense_table("arrivals", arrivals, DType::kInt32, tokens, kFirstSlot + route.topk, device);
  check_dense_table("out", out, rows.dtype, tokens, rows.shape[1], device);
  if (tokens == 0) return {};
  Tensor slots = arrivals;
  slots.data = arrivals.as<i32>() + kFirstSlot;
  return {matrix_of(rows), matrix_of(slots),         matrix_of(out), rows.dtype,
          route.rows,      static_cast<i32>(tokens), route.topk,     static_cast<i32>(rows.shape[1])};
}

}  // namespace ferry
