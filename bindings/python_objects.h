#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "ferry/error.h"
#include "ferry/tensor.h"

namespace ferry {

// The instance of `ferry.errors` that stands for `error`.
inline nanobind::object python_error_of(const Error& error) {
  const nanobind::object kind = nanobind::module_::import_("ferry.errors").attr(kind_of(error));
  // A peer's reason may have been cut in the middle of a character.
  return kind(nanobind::bytes(error.what()).attr("decode")("utf-8", "replace"), error.ranks());
}

inline void set_python_error(const nanobind::object& error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

// Looking an attribute up by a C string would first make a Python string of it. Never freed.
inline nanobind::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

inline void* as_stream(std::uintptr_t stream) { return std::bit_cast<void*>(stream); }

// The first `dims` of a shape, or of strides.
inline nanobind::object tuple_of(const Tensor::Extents& extents, int dims) {
  if (dims == 3) return nanobind::make_tuple(extents[0], extents[1], extents[2]);
  return dims == 1 ? nanobind::make_tuple(extents[0]) : nanobind::make_tuple(extents[0], extents[1]);
}

}  // namespace ferry
