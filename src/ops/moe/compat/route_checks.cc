#include "ops/moe/compat/route_checks.h"

#include "core/tensor_checks.h"
#include "ops/moe/checks/arguments.h"
#include "ops/moe/compat/extra_arguments.h"

namespace ferry {
namespace {

ChecksumJob::Input input_of(const std::optional<Tensor>& tensor, DType dtype, int dims, Device device) {
  if (!tensor) return {};
  check_tensor("a tensor of the route", *tensor, dims == 1 ? "[rows]" : "[tokens, ranks]", device, {dtype});
  const i64 size = size_of(dtype);
  const i64 columns = dims == 1 ? 1 : tensor->shape[1];
  check_range("the width of a tensor of the route", columns, 1, kMaxRanks);
  check_range("the length of a tensor of the route", tensor->shape[0], 0, i64{sizeof(Arrival)} * kMaxRows);
  return {{tensor->as<std::byte>(), tensor->strides[0] * size, tensor->strides[1] * size},
          tensor->shape[0] * columns,
          static_cast<u32>(columns),
          size == 1};
}

}  // namespace

ChecksumJob checksum_job(const Route& route, const RouteChecks& checks, Fault* fault, Device device) {
  const Tensor& checksums = checks.checksums.value();
  check_checksums(checksums, route, device);
  const auto words = [&](const Tensor& table, i64 count) {
    return input_of(Tensor::view(table.data, DType::kInt32, {count}, device), DType::kInt32, 1, device);
  };
  ChecksumJob job{{words(route.sent, words_of(route).sent),
                   words(route.received, route.rows * i64{sizeof(Arrival) / sizeof(i32)}),
                   input_of(checks.chosen, DType::kUInt8, 2, device),
                   input_of(checks.row_tokens, DType::kInt32, 1, device),
                   input_of(checks.source_ends, DType::kInt32, 1, device),
                   input_of(checks.token_rows, DType::kInt32, 2, device)},
                  0,
                  checksums.as<u32>(),
                  fault};
  for (const i32 size : {route.rank, route.num_experts, route.topk, route.tokens, route.rows})
    job.seed = scrambled(job.seed + size + 1);
  return job;
}

ArrivalsJob arrivals_job(const RouteTables& tables, const RouteChecks& checks, Fault* fault, Device device) {
  const Tensor& table = checks.arrivals.value();
  constexpr const char* kName = "the route's table of rows";
  check_tensor(kName, table, "[tokens received, 2 + topk]", device, {DType::kInt32});
  check_shape(kName, table, table.shape[0], ProvenanceTables::kFixedColumns + tables.topk,
              "as dispatch returned it");
  return {tables,
          matrix_of(table),
          static_cast<i32>(min<i64>(table.shape[0], kMaxRows)),
          static_cast<i32>(checks.source_stride),
          nullptr,
          fault};
}

}  // namespace ferry
