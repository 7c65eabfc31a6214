#pragma once

#include "ops/moe/moe.h"

// Each collective call as a composition of steps. All run inside `Communicator::call`.
namespace ferry {

Dispatched plan_and_dispatch(Moe& moe, const Payload& payload, const Routing& routing, const Launch& launch);
Dispatched dispatch_along(Moe& moe, const Payload& payload, const Route& route, const Launch& launch);
Tensor combine_along(Moe& moe, const Tensor& rows, const Route& route, const CombineOptions& options,
                     const Launch& launch);

}  // namespace ferry
