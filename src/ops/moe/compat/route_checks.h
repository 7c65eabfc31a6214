// Turns `RouteChecks` into jobs for a backend. These throw `InvalidValue` or `InvalidType`.
#pragma once

#include "ops/moe/compat/route_check_jobs.h"

namespace ferry {

// For a route with `checksums`. `fault` is null to write them.
[[nodiscard]] ChecksumJob checksum_job(const Route& route, const RouteChecks& checks, Fault* fault,
                                       Device device);

// For a route with `arrivals`.
[[nodiscard]] ArrivalsJob arrivals_job(const RouteTables& tables, const RouteChecks& checks, Fault* fault,
                                       Device device);

}  // namespace ferry
