// What ferry/extras.h declares, as far as Python asks for it.

#include <nanobind/stl/optional.h>

#include "ferry/exchange.h"
#include "module.h"
#include "tensor_caster.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferry {

using MaybeTensor = std::optional<Tensor>;

void bind_extras(nb::module_& module) {
  nb::class_<RoutingExtras>(module, "RoutingExtras")
      .def_ro("in_blocks", &RoutingExtras::in_blocks)
      .def_static("by_ranks",
                  [](const Tensor& chosen, const Tensor& counts) {
                    return RoutingExtras{.ranks = RankChoice{chosen, counts}, .portable = true};
                  })
      .def_static("to_ranks", [] { return RoutingExtras{.in_blocks = true}; })
      .def_static("with_arrivals", [] { return RoutingExtras{.provenance = {.source_stride = 0}}; })
      .def_static(
          "listed",
          [](bool by_last_slot, std::int64_t source_stride, const Tensor& source_ends,
             const Tensor& expert_ends, std::int64_t count_align, const MaybeTensor& load,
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
          "by_last_slot"_a, "source_stride"_a, "source_ends"_a, "expert_ends"_a, "count_align"_a,
          "load"_a.none(), "ids_copy"_a.none());

  nb::class_<CombineExtras>(module, "CombineExtras")
      .def(
          "__init__",
          [](CombineExtras* self, bool by_slot, const MaybeTensor& weights, const MaybeTensor& weights_out,
             bool leaves_room) {
            new (self) CombineExtras{.by_slot = by_slot, .room_for_side = leaves_room};
            if (weights && weights_out) self->side = {*weights, *weights_out, true};
          },
          "by_slot"_a, "weights"_a.none(), "weights_out"_a.none(), "leaves_room"_a);
}

}  // namespace ferry
