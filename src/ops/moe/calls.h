#pragma once

#include "comm/communicator.h"

// Each collective call as a composition of steps. All run inside `Communicator::call`.
namespace ferry {

Dispatched plan_and_dispatch(Communicator& communicator, const Payload& payload, const Routing& routing,
                             const Launch& launch);
Dispatched dispatch_along(Communicator& communicator, const Payload& payload, const Route& route,
                          const Launch& launch);
Tensor combine_along(Communicator& communicator, const Tensor& rows, const Route& route,
                     const CombineOptions& options, const Launch& launch);

}  // namespace ferry
