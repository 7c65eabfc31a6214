#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

void bind_plain_calls(nanobind::module_& module);

}  // namespace ferry
