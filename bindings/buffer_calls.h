#pragma once

#include <nanobind/nanobind.h>

namespace ferry {

void bind_buffer_calls(nanobind::module_& module);

}  // namespace ferry
