#pragma once

#include <nanobind/nanobind.h>

#include "ferry/tensor.h"

// The parts of `ferry._native`, each in the source of its name.
namespace ferry {

// A contiguous tensor of three dimensions in the window, of which Python makes an array.
struct WindowView {
  Tensor tensor;
};

void bind_constants(nanobind::module_& module);
void bind_tensor_adapter(nanobind::module_& module);
void bind_calls(nanobind::module_& module);
void bind_segments(nanobind::module_& module);
void bind_reports(nanobind::module_& module);
void bind_extras(nanobind::module_& module);
void bind_buffer_calls(nanobind::module_& module);

}  // namespace ferry
