#include "tensor_reader.h"

#include <algorithm>

#include "python_objects.h"

namespace nb = nanobind;

namespace ferry {
namespace {

std::optional<DType> dtype_of(DLDataType dtype, bool takes_bool) {
  const auto is = [&](DLDataTypeCode code, unsigned bits) {
    return dtype.code == code && dtype.bits == bits;
  };
  if (dtype.lanes != 1) return std::nullopt;
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLUInt, 8) || (takes_bool && is(kDLBool, 8))) return DType::kUInt8;
  return std::nullopt;
}

}  // namespace

TensorReader::TensorReader(nb::handle torch, bool uses_c_functions)
    : c_api_(uses_c_functions ? TorchCApi::find() : std::nullopt),
      tensor_type_(torch.attr("Tensor")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      autograd_(torch.attr("autograd")),
      forward_ad_(autograd_.attr("forward_ad").attr("__dict__")) {
  const nb::object capsule = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
  if (!c_api_ || PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
  const auto* api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync != nullptr &&
      c_api_->knows_objects())
    dlpack_ = api;
}

bool TensorReader::is_quick(nb::handle tensor) const {
  return dlpack_ != nullptr && tensor.type().is(tensor_type_);
}

bool TensorReader::may_have_tangents() const {
  static const nb::handle kLevel = interned("_current_level");
  PyObject* const level = PyDict_GetItemWithError(forward_ad_.ptr(), kLevel.ptr());
  return level == nullptr || PyLong_AsLong(level) >= 0;
}

bool TensorReader::is_recorded(nb::handle tensor) const {
  static const nb::handle kRequiresGrad = interned("requires_grad");
  return nb::cast<bool>(tensor.attr(kRequiresGrad)) && nb::cast<bool>(is_grad_enabled_());
}

bool TensorReader::read(nb::handle tensor, Tensor& view, bool is_strict) const {
  DLTensor found{.device = {kDLCPU, 0}};
  if (!is_quick(tensor)) return false;
  if (dlpack_->dltensor_from_py_object_no_sync(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = dtype_of(found.dtype, !is_strict);
  const bool on_gpu = found.device.device_type == kDLCUDA;
  if (!dtype || found.ndim > Tensor::kMaxDims || !(on_gpu || found.device.device_type == kDLCPU))
    return false;
  view.data = static_cast<std::byte*>(found.data) + found.byte_offset;
  view.dtype = *dtype;
  view.device = on_gpu ? Device::cuda(found.device.device_id) : Device::cpu();
  view.dims = found.ndim;
  std::copy_n(found.shape, found.ndim, view.shape.begin());
  std::copy_n(found.strides, found.ndim, view.strides.begin());
  if (!c_api_.value().holds_values(tensor, view)) return false;
  return found.dtype.code <= kDLUInt || !(may_have_tangents() || (is_strict && is_recorded(tensor)));
}

void TensorReader::bump_version(nb::handle array) const {
  if (is_quick(array)) {
    c_api_.value().bump_version(array);
  } else if (!array.is_none() && nb::isinstance(array, tensor_type_) &&
             !nb::cast<bool>(array.attr("is_inference")())) {
    autograd_.attr("graph").attr("increment_version")(array);
  }
}

}  // namespace ferry
