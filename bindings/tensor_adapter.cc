#include "tensor_adapter.h"

#include <nanobind/stl/optional.h>

#include "module.h"
#include "python_objects.h"
#include "tensor_caster.h"

namespace nb = nanobind;

namespace ferry {

std::optional<NewTensor> made_by_python(nb::handle make, Tensor like, int detail, bool as_bool) {
  try {
    const nb::object made = make(detail, as_bool ? -1 : static_cast<int>(like.dtype),
                                 tuple_of(like.shape, like.dims), tuple_of(like.strides, like.dims));
    if (made.is_none()) return std::nullopt;
    like.data = std::bit_cast<void*>(nb::cast<std::uintptr_t>(made[1]));
    return NewTensor{made[0], std::move(like)};
  } catch (const nb::python_error& error) {
    const nb::str reason(error.value());
    if (error.matches(nb::module_::import_("ferry.errors").attr("InvalidValue")))
      throw InvalidValue(reason.c_str());
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_MemoryError)) throw;
    throw ResourceError("no memory for an output of shape " + like.shape_text() +
                        "; free some, or send fewer rows: " + reason.c_str());
  }
}

TensorAdapter::TensorAdapter(nb::object view, nb::object empty, nb::object current_stream, int cuda_index,
                             std::optional<TensorReader> reader, bool is_strict)
    : slow_view_(std::move(view)),
      slow_empty_(std::move(empty)),
      current_stream_(std::move(current_stream)),
      device_{cuda_index},
      reader_(std::move(reader)),
      c_api_(reader_ ? reader_->c_api() : std::nullopt),
      is_strict_(is_strict) {}

Tensor TensorAdapter::view(const char* name, nb::handle array, bool is_written) const {
  Tensor view;
  return reader_ && reader_->read(array, view, is_strict_)
             ? view
             : nb::cast<Tensor>(slow_view_(name, array, is_written));
}

std::optional<Tensor> TensorAdapter::maybe_view(const char* name, nb::handle array, bool is_written) const {
  if (array.is_none()) return std::nullopt;
  return view(name, array, is_written);
}

NewTensor TensorAdapter::empty_like(Tensor tensor, bool as_bool) const {
  if (c_api_) {
    if (nb::object made = c_api_->empty_like(tensor, as_bool, tensor.owner); made.is_valid())
      return {std::move(made), std::move(tensor)};
    tensor.owner.reset();
  }
  return made_by_python(slow_empty_, tensor, tensor.device.cuda_index, as_bool).value();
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
  return whole.object.attr("resize_")(tuple_of(like.shape, like.dims)).attr("data");
}

void* TensorAdapter::current_stream() const {
  return device_.is_cuda() ? as_stream(nb::cast<std::uintptr_t>(current_stream_(device_.cuda_index)))
                           : nullptr;
}

void bind_tensor_adapter(nb::module_& module) {
  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<nb::handle, bool>())
      .def(
          "read",
          [](const TensorReader& self, nb::handle tensor) -> nb::typed<nb::object, std::optional<Tensor>> {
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
  const auto any = nb::arg().none();
  nb::class_<TensorAdapter>(module, "TensorAdapter")
      .def(nb::init<nb::object, nb::object, nb::object, int, std::optional<TensorReader>, bool>(), any, any,
           any, any, any, any);
}

}  // namespace ferry
