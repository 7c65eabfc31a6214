#include "tensor_adapter.h"

#include <nanobind/stl/optional.h>

#include <bit>
#include <span>

#include "python_objects.h"
#include "tensor_caster.h"

namespace nb = nanobind;

namespace ferry {

namespace {

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

void throw_if_out_of_memory(const nb::python_error& error, const Tensor& output) {
  if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_MemoryError)) return;
  throw ResourceError("no memory for an output of shape " + output.shape_text() +
                      "; free some, or send fewer rows: " + nb::str(error.value()).c_str());
}

TensorAdapter::TensorAdapter(nb::handle view, int cuda_index, bool uses_c_functions)
    : device_{cuda_index},
      reader_(nb::module_::import_("torch"), uses_c_functions),
      slow_view_(nb::borrow(view)) {
  const nb::object torch = nb::module_::import_("torch");
  empty_strided_ = torch.attr("empty_strided");
  keywords_ = nb::make_tuple(interned("dtype"), interned("device"));
  nb::list dtypes;
  for (const nb::handle name : nb::module_::import_("ferry._native").attr("DTYPE_NAMES"))
    dtypes.append(torch.attr(name));
  dtypes_ = nb::tuple(dtypes);
  bool_dtype_ = torch.attr("bool");
  devices_ = {torch.attr("device")("cpu"), torch.attr("device")(device_.name().c_str())};
  if (device_.is_cuda()) raw_stream_ = torch.attr("_C").attr("_cuda_getCurrentRawStream");
  if (!uses_c_functions) c_api_.reset();
}

Tensor TensorAdapter::view(const char* name, nb::handle tensor) const {
  Tensor view;
  return reader_.read(tensor, view, true) ? view : nb::cast<Tensor>(slow_view_(name, tensor));
}

std::optional<Tensor> TensorAdapter::maybe_view(const char* name, nb::handle tensor) const {
  if (tensor.is_none()) return std::nullopt;
  return view(name, tensor);
}

NewTensor TensorAdapter::empty_like(Tensor tensor, bool as_bool) const {
  if (c_api_) {
    if (nb::object made = c_api_->empty_like(tensor, as_bool, tensor.owner); made.is_valid())
      return {std::move(made), std::move(tensor)};
    tensor.owner.reset();
  }
  const nb::object shape = tuple_of(tensor.shape, tensor.dims);
  const nb::object strides = tuple_of(tensor.strides, tensor.dims);
  const std::array arguments{
      shape.ptr(), strides.ptr(),
      as_bool ? bool_dtype_.ptr() : PyTuple_GetItem(dtypes_.ptr(), static_cast<int>(tensor.dtype)),
      devices_.at(tensor.device.is_cuda() ? 1 : 0).ptr()};
  try {
    nb::object made =
        checked(PyObject_Vectorcall(empty_strided_.ptr(), arguments.data(), 2, keywords_.ptr()));
    tensor.data = view("an output", made).data;
    return {std::move(made), std::move(tensor)};
  } catch (const nb::python_error& error) {
    throw_if_out_of_memory(error, tensor);
    throw;
  }
}

std::optional<NewTensor> TensorAdapter::empty_in(nb::handle arena, Tensor tensor) const {
  nb::object made = arena(static_cast<int>(tensor.dtype), tuple_of(tensor.shape, tensor.dims),
                          tuple_of(tensor.strides, tensor.dims));
  if (made.is_none()) return std::nullopt;
  tensor.data = view("an output", made).data;
  return NewTensor{std::move(made), std::move(tensor)};
}

nb::object TensorAdapter::part_of(const NewTensor& whole, std::initializer_list<std::int64_t> shape,
                                  std::int64_t offset) const {
  const Tensor part = Tensor::view(nullptr, whole.tensor.dtype, shape);
  if (c_api_ && whole.tensor.owner) {
    if (nb::object made = c_api_->part_of(whole.tensor.owner, part, offset); made.is_valid()) return made;
  }
  return whole.object.attr("as_strided")(tuple_of(part.shape, part.dims), tuple_of(part.strides, part.dims),
                                         offset);
}

nb::object TensorAdapter::shortened(const NewTensor& whole, const Tensor& like) const {
  if (c_api_ && whole.tensor.owner) {
    if (nb::object made = c_api_->part_of(whole.tensor.owner, like, 0); made.is_valid()) return made;
  }
  return cut_short(whole.object, like);
}

void* TensorAdapter::current_stream() const {
  if (!device_.is_cuda()) return nullptr;
  return std::bit_cast<void*>(nb::cast<std::uintptr_t>(raw_stream_(device_.cuda_index)));
}

}  // namespace ferry
