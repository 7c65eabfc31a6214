#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

// Limits and enums, so that Python repeats none.
void bind_constants(nanobind::module_& module);

}  // namespace ferry
