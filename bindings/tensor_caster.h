#pragma once

#include <nanobind/nanobind.h>

#include "ferry/tensor.h"

// In Python a view is the tuple (address, dtype code, CUDA index or -1, shape, strides in elements).
// DLPack would cost several microseconds a tensor, and NumPy cannot export bfloat16 or FP8 through it.
namespace nanobind::detail {

template <>
struct type_caster<ferry::Tensor> {
  NB_TYPE_CASTER(ferry::Tensor, const_name("tuple"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      const auto fields = cast<nanobind::tuple>(source);
      value.data = PyLong_AsVoidPtr(object(fields[0]).ptr());
      value.dtype = static_cast<ferry::DType>(cast<int>(fields[1]));
      value.device = {cast<int>(fields[2])};
      const auto shape = borrow<nanobind::tuple>(fields[3]);
      const auto strides = borrow<nanobind::tuple>(fields[4]);
      value.dims = static_cast<int>(shape.size());
      for (int dim = 0; dim < std::min(value.dims, ferry::Tensor::kMaxDims); ++dim) {
        value.shape[dim] = cast<std::int64_t>(shape[dim]);
        value.strides[dim] = cast<std::int64_t>(strides[dim]);
      }
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }
};

}  // namespace nanobind::detail
