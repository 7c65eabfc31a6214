#include "tensor_reader.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>

#include "python_objects.h"

namespace nb = nanobind;

namespace ferry {

// The table behind `torch.Tensor.__dlpack_c_exchange_api__`, as DLPack 1.2 fixes it.
struct DlpackApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* earlier_api;
  std::array<const void*, 3> owning_functions;
  int (*view_of)(void* object, nb::dlpack::dltensor* view);
};

namespace {

enum DlpackCode : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10 };

std::optional<DType> dtype_of(nb::dlpack::dtype dtype, bool takes_bool) {
  if (dtype.lanes != 1 || (dtype.code == kBool && !takes_bool)) return std::nullopt;
  switch (dtype.code << 8 | dtype.bits) {
    case kBFloat << 8 | 16:
      return DType::kBFloat16;
    case kFloat << 8 | 16:
      return DType::kFloat16;
    case kFloat << 8 | 32:
      return DType::kFloat32;
    case kE4M3 << 8 | 8:
      return DType::kFloat8E4M3;
    case kInt << 8 | 32:
      return DType::kInt32;
    case kInt << 8 | 64:
      return DType::kInt64;
    case kUInt << 8 | 8:
    case kBool << 8 | 8:
      return DType::kUInt8;
    default:
      return std::nullopt;
  }
}

}  // namespace

TensorReader::TensorReader(nb::handle torch, bool uses_c_functions)
    : tensor_type_(torch.attr("Tensor")),
      autograd_(torch.attr("autograd")),
      forward_ad_(autograd_.attr("forward_ad").attr("__dict__")) {
  const nb::object capsule = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
  if (!uses_c_functions || PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
  const auto* api = static_cast<const DlpackApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->major == 1 && api->view_of != nullptr && c_api_ && c_api_->knows_objects()) dlpack_ = api;
}

bool TensorReader::is_quick(nb::handle tensor) const {
  return dlpack_ != nullptr && tensor.type().is(tensor_type_);
}

bool TensorReader::may_have_tangents() const {
  static const nb::handle kLevel = interned("_current_level");
  PyObject* const level = PyDict_GetItemWithError(forward_ad_.ptr(), kLevel.ptr());
  return level == nullptr || PyLong_AsLong(level) >= 0;
}

bool TensorReader::read(nb::handle tensor, Tensor& view, bool takes_bool) const {
  nb::dlpack::dltensor found;
  if (!is_quick(tensor)) return false;
  if (dlpack_->view_of(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = dtype_of(found.dtype, takes_bool);
  const bool on_gpu = found.device.device_type == nb::device::cuda::value;
  if (!dtype || found.ndim > Tensor::kMaxDims ||
      !(on_gpu || found.device.device_type == nb::device::cpu::value))
    return false;
  view.data = static_cast<std::byte*>(found.data) + found.byte_offset;
  view.dtype = *dtype;
  view.device = on_gpu ? Device::cuda(found.device.device_id) : Device::cpu();
  view.dims = found.ndim;
  std::copy_n(found.shape, found.ndim, view.shape.begin());
  std::copy_n(found.strides, found.ndim, view.strides.begin());
  return c_api_.value().holds_values(tensor, view) && (found.dtype.code <= kUInt || !may_have_tangents());
}

void TensorReader::bump_version(nb::handle array) const {
  if (is_quick(array)) {
    c_api_.value().bump_version(array);
  } else if (!array.is_none() && nb::isinstance(array, tensor_type_) &&
             !nb::cast<bool>(array.attr("is_inference")())) {
    autograd_.attr("graph").attr("increment_version")(array);
  }
}

void bind_tensor_reader(nb::module_& module) {
  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<nb::handle, bool>())
      .def(
          "read",
          [](const TensorReader& self, nb::handle tensor) -> nb::object {
            Tensor view;
            if (!self.read(tensor, view, false) || view.dims == 0) return nb::none();
            return nb::make_tuple(reinterpret_cast<std::uintptr_t>(view.data), static_cast<int>(view.dtype),
                                  view.device.cuda_index, tuple_of(view.shape, view.dims),
                                  tuple_of(view.strides, view.dims));
          },
          nb::arg().none())
      .def("bump_versions", [](const TensorReader& self, const nb::tuple& arrays) {
        for (const nb::handle array : arrays) self.bump_version(array);
      });
}

}  // namespace ferry
