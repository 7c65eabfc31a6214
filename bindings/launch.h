#pragma once

#include <nanobind/nanobind.h>

#include "ferry/exchange.h"

namespace ferry {

// From the attributes that `ferry._launch.Launch` and `deep_ep._flight.Flight` share.
void read_streams(nanobind::handle place, Launch& launch);

// `place` is a `ferry._launch.Launch`, or has its attributes, and outlives the call.
Launch launch_of(nanobind::handle place);

}  // namespace ferry
