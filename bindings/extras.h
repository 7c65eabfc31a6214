#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

void bind_route(nanobind::module_& module);
void bind_extras(nanobind::module_& module);

}  // namespace ferry
