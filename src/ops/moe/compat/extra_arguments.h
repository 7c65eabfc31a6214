#pragma once

#include "ops/moe/checks/arguments.h"
#include "ops/moe/compat/survey.h"

// Checks of what ferry/extras.h declares. They throw as those in arguments.h do.
namespace ferry {

void check_routing_extras(const Routing& routing, const Route& route, const Launch& launch, Device device);
void check_combine_extras(const Tensor& rows, const Route& route, const CombineOptions& options,
                          const Launch& launch, Device device);

// For a route that another exchange made, or that the caller put together from its tables.
void check_checksums(const Tensor& checksums, const Route& route, Device device);
void check_portable_route(const Route& route, const DeviceComm& comm, i32 local_experts, Device device);

SurveyJob checked_survey(const Tensor& topk_ids, const Survey& results, i32 ranks, Device device);
ListingJob checked_listing(const ExpertLists& lists, Device device);
ReduceJob checked_reduce(const Tensor& rows, const Route& route, const Tensor& arrivals, const Tensor& out,
                         Device device);

}  // namespace ferry
