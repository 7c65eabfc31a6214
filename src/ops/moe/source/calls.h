#pragma once

#include "ops/moe/moe.h"

// The calls of the source layout. The first two run inside `Communicator::call`.
namespace ferry {

Dispatched dispatch_by_source(Moe& moe, const Payload& payload, const Routing& routing, const Launch& launch);
Tensor combine_by_source(Moe& moe, const Tensor& rows, const Route& route, const CombineOptions& options,
                         const Launch& launch);
Tensor combine_buffer_of(Moe& moe, const Route& route, DType dtype, i64 hidden);

}  // namespace ferry
