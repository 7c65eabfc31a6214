#pragma once

#include "exchange/endpoint.h"

// Each collective call as a composition of steps. All run inside `Endpoint::call`.
namespace ferry {

Dispatched plan_and_dispatch(Endpoint& endpoint, const Payload& payload, const Routing& routing,
                             const Launch& launch);
Dispatched dispatch_along(Endpoint& endpoint, const Payload& payload, const Route& route,
                          const Launch& launch);
Tensor combine_along(Endpoint& endpoint, const Tensor& rows, const Route& route,
                     const CombineOptions& options, const Launch& launch);

}  // namespace ferry
