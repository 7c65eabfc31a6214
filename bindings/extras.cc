// Routes, and what the package `deep_ep` needs beyond the plain calls.

#include "extras.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <bit>

#include "tensor_caster.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferry {

using MaybeTensor = std::optional<Tensor>;

void bind_route(nb::module_& module) {
  nb::class_<Route>(module, "Route")
      .def(nb::init<const Route&>())
      .def_static("by_ranks",
                  [](int rank, int ranks, int experts, int local_experts, int topk, int tokens, int rows,
                     const Tensor& sent, const Tensor& received) {
                    return Route{.layout = Layout::kRank,
                                 .num_experts = experts,
                                 .local_experts = local_experts,
                                 .topk = topk,
                                 .tokens = tokens,
                                 .rows = rows,
                                 .max_arrivals = rows,
                                 .sent = sent,
                                 .received = received,
                                 .portable = true,
                                 .by_ranks = true,
                                 .rank = rank,
                                 .ranks = ranks};
                  })
      .def_prop_rw(
          "layout", [](const Route& self) { return static_cast<int>(self.layout); },
          [](Route& self, int layout) { self.layout = static_cast<Layout>(layout); })
      .def_ro("num_experts", &Route::num_experts)
      .def_ro("local_experts", &Route::local_experts)
      .def_ro("topk", &Route::topk)
      .def_rw("align", &Route::align)
      .def_ro("tokens", &Route::tokens)
      .def_rw("rows", &Route::rows)
      .def_ro("group_rows", &Route::group_rows)
      .def_ro("max_arrivals", &Route::max_arrivals);

  module.def("padded_words", [](int ranks, int experts, int local_experts, int topk, int tokens, int capacity,
                                int max_arrivals) {
    const RouteWords words = words_of({.layout = Layout::kPadded,
                                       .num_experts = experts,
                                       .local_experts = local_experts,
                                       .topk = topk,
                                       .tokens = tokens,
                                       .rows = local_experts * capacity,
                                       .max_arrivals = max_arrivals,
                                       .ranks = ranks});
    return std::pair(words.sent, words.received);
  });
}

void bind_extras(nb::module_& module) {
  nb::class_<Placed>(module, "Placed")
      .def("__init__", [](Placed* self, std::uintptr_t block, const nb::tuple& parts) {
        new (self) Placed();
        for (std::size_t at = 0; at + 2 < parts.size(); at += 3) {
          self->put(static_cast<Output>(nb::cast<int>(parts[at])),
                    std::bit_cast<void*>(block + nb::cast<std::uintptr_t>(parts[at + 1])),
                    nb::cast<std::int64_t>(parts[at + 2]));
        }
      });

  nb::class_<RoutingExtras>(module, "RoutingExtras")
      .def_static(
          "by_ranks",
          [](const Tensor& chosen, const Tensor& counts, const MaybeTensor& source_ends,
             const MaybeTensor& token_rows, bool row_tokens) {
            return RoutingExtras{
                .ranks = RankChoice{chosen, counts},
                .portable = true,
                .provenance = {
                    .row_tokens = row_tokens, .source_ends = source_ends, .token_rows = token_rows}};
          },
          "chosen"_a, "counts"_a, "source_ends"_a.none(), "token_rows"_a.none(), "row_tokens"_a)
      .def_static(
          "padded",
          [](const Tensor& source_runs, const MaybeTensor& load) {
            return RoutingExtras{
                .any_negative_id = true,
                .portable = true,
                .provenance = {.row_tokens = true, .source_runs = source_runs, .load = load}};
          },
          "source_runs"_a, "load"_a.none())
      .def_static(
          "listed",
          [](bool by_last_slot, std::int64_t source_stride, const Tensor& source_ends,
             const MaybeTensor& expert_ends, std::int64_t count_align, const MaybeTensor& load,
             const MaybeTensor& ids_copy) {
            return RoutingExtras{.by_last_slot = by_last_slot,
                                 .all_weights = true,
                                 .portable = true,
                                 .provenance = {.source_stride = source_stride,
                                                .source_ends = source_ends,
                                                .load = load,
                                                .ids_copy = ids_copy,
                                                .expert_ends = expert_ends,
                                                .count_align = count_align}};
          },
          "by_last_slot"_a, "source_stride"_a, "source_ends"_a, "expert_ends"_a.none(), "count_align"_a,
          "load"_a.none(), "ids_copy"_a.none());

  nb::class_<CombineExtras>(module, "CombineExtras")
      .def_static("padded",
                  [](const Tensor& ids, const Tensor& weights, bool log_format) {
                    return CombineExtras{.topk_ids = ids, .topk_weights = weights, .log_format = log_format};
                  })
      .def_static(
          "unweighted",
          [](bool by_slot, std::int64_t node_ranks, const MaybeTensor& side, const MaybeTensor& side_out,
             bool from_owners) {
            CombineExtras extras{.by_slot = by_slot, .node_ranks = node_ranks};
            if (side && side_out) extras.side = {*side, *side_out, from_owners};
            return extras;
          },
          "by_slot"_a, "node_ranks"_a, "side"_a.none(), "side_out"_a.none(), "from_owners"_a);
}

}  // namespace ferry
