#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

void bind_segments(nanobind::module_& module);

}  // namespace ferry
