#pragma once

#include "ops/moe/checks/arguments.h"
#include "ops/moe/moe.h"

namespace ferry {

// Gets a call's outputs from the caller's allocator, or takes the tensors that the caller passed for them.
class Outputs {
 public:
  Outputs(const Moe& moe, const Launch& launch) : moe_(moe), launch_(launch) {}

  // The part of a route that does not depend on what arrives.
  [[nodiscard]] Route start_route(const Routing& routing, i32 group_rows) const;

  // Everything else that a dispatch with planning returns.
  void add_results(const Payload& payload, const Routing& routing, const WireFormat& wire, i32 rows,
                   i32 arrivals, Dispatched& got);

  // The route's other table, and the summary.
  void add_tables(Dispatched& got) const;

  // The result of a combine.
  [[nodiscard]] Tensor sums_for(const Tensor& rows, const Route& route, const CombineOptions& options) const;

  // The rows and scales for `got.route`.
  void add_rows(const Payload& payload, const WireFormat& wire, Dispatched& got);

  // Once the stream follows the allocations: zeroes what lies between the columns of new scales.
  void zero_padding();

  [[nodiscard]] Tensor allocate(Output output, DType dtype, std::initializer_list<i64> shape) const;

 private:
  [[nodiscard]] Tensor allocate(Output output, Tensor tensor) const;

  // A tensor with `width` elements for each of the route's rows, or one if `width` is 0.
  [[nodiscard]] Tensor for_each_row(const Route& route, DType dtype, i64 width) const;

  const Moe& moe_;
  const Launch& launch_;
  std::optional<Tensor> by_columns_;
};

// Those that have an entry for each row.
void for_each_output_by_rows(Dispatched& got, FunctionRef<void(Output, Tensor&)> visit);

// Shortens the outputs of a dispatch that had more room than the count says it needed.
void cut_to_counts(const MoeResults& counted, Dispatched& got);

}  // namespace ferry
