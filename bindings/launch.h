#pragma once

#include <nanobind/nanobind.h>

#include "ferry/exchange.h"

namespace ferry {

// `place` is a `ferry._launch.Launch`, or has its attributes, and outlives the call.
Launch launch_of(nanobind::handle place);

}  // namespace ferry
