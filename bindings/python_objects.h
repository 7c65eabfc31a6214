#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "ferry/error.h"
#include "ferry/exchange.h"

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

// The first `dims` of a shape, or of strides.
inline nanobind::object tuple_of(const Tensor::Extents& extents, int dims) {
  if (dims == 3) return nanobind::make_tuple(extents[0], extents[1], extents[2]);
  return dims == 1 ? nanobind::make_tuple(extents[0]) : nanobind::make_tuple(extents[0], extents[1]);
}

// Cuts a PyTorch tensor short in its memory. To autograd the result is neither a view nor changed in place.
inline nanobind::object first_rows(nanobind::handle tensor, const Tensor& like) {
  static const nanobind::handle kResize = interned("resize_");
  static const nanobind::handle kData = interned("data");
  const auto resize = tensor.attr(kResize);
  return (like.dims == 1 ? resize(like.shape[0]) : resize(like.shape[0], like.shape[1])).attr(kData);
}

// From the attributes that `ferry._launch.Launch` and `deep_ep._flight.Flight` share.
inline void read_streams(nanobind::handle place, Launch& launch) {
  static const nanobind::handle kStream = interned("stream");
  static const nanobind::handle kAllocationStream = interned("allocation_stream");
  launch.stream = std::bit_cast<void*>(nanobind::cast<std::uintptr_t>(place.attr(kStream)));
  if (const auto other = nanobind::cast<std::optional<std::uintptr_t>>(place.attr(kAllocationStream)))
    launch.allocation_stream = std::bit_cast<void*>(*other);
}

}  // namespace ferry
