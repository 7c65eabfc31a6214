#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

// What describes the build, the machine and the running exchanges.
void bind_reports(nanobind::module_& module);

}  // namespace ferry
