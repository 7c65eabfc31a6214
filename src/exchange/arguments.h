#pragma once

#include "core/base.h"
#include "ferry/exchange.h"

// Checks of a rank's own arguments. Each throws `InvalidValue` or `InvalidType`, naming the argument and the
// cure.
namespace ferry {

// The rows of a payload as they travel and arrive.
struct Cargo {
  DType dtype = DType::kFloat32;
  i32 hidden = 0;
  DType scale_dtype = DType::kFloat32;
  i32 scale_words = 0;
};

// The bytes that a tensor's elements lie in.
struct Extent {
  const std::byte* begin;
  const std::byte* end;

  static Extent of(const Tensor& tensor);
};

void check_options(const ExchangeOptions& options, int ranks);
void check_launch(const Launch& launch);
Cargo check_payload(const Payload& payload, Device device);
void check_routing(const Routing& routing, const Payload& payload, Device device);
void check_reuse(const Payload& payload, const Route& route);
void check_combine(const Tensor& rows, const Route& route, const CombineOptions& options, Device device);

// The most rows that `out` and `out_scales` hold.
i32 room_in(const Payload& payload);

Matrix matrix_of(const Tensor& tensor);

}  // namespace ferry
