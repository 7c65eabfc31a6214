#include "torch_port.h"

#include <nanobind/stl/optional.h>

#include <bit>
#include <span>

#include "interpreter_lock.h"
#include "launch.h"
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

TorchPort::TorchPort(nb::handle tools, Device device)
    : device_(device), reader_(tools.attr("torch"), nb::cast<bool>(tools.attr("USES_C_FUNCTIONS"))) {
  const nb::object torch = tools.attr("torch");
  slow_view_ = tools.attr("view");
  empty_strided_ = torch.attr("empty_strided");
  keywords_ = nb::make_tuple(interned("dtype"), interned("device"));
  dtypes_ = tools.attr("DTYPES");
  bool_dtype_ = torch.attr("bool");
  devices_ = {torch.attr("device")("cpu"), torch.attr("device")(device.name().c_str())};
  if (device.is_cuda()) raw_stream_ = torch.attr("_C").attr("_cuda_getCurrentRawStream");
  if (!nb::cast<bool>(tools.attr("USES_C_FUNCTIONS"))) shims_.reset();
}

Tensor TorchPort::view(const char* name, nb::handle tensor) const {
  Tensor view;
  return reader_.read(tensor, view, true) ? view : nb::cast<Tensor>(slow_view_(name, tensor));
}

std::optional<Tensor> TorchPort::maybe_view(const char* name, nb::handle tensor) const {
  if (tensor.is_none()) return std::nullopt;
  return view(name, tensor);
}

Made TorchPort::empty_like(Tensor tensor, bool as_bool) const {
  if (shims_) {
    if (nb::object made = shims_->empty_like(tensor, as_bool, tensor.owner); made.is_valid())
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
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_MemoryError)) throw;
    throw ResourceError("no memory for an output of shape " + tensor.shape_text() +
                        "; free some, or send fewer rows: " + nb::str(error.value()).c_str());
  }
}

std::optional<Made> TorchPort::empty_in(nb::handle arena, Tensor tensor) const {
  nb::object made = arena(static_cast<int>(tensor.dtype), tuple_of(tensor.shape, tensor.dims),
                          tuple_of(tensor.strides, tensor.dims));
  if (made.is_none()) return std::nullopt;
  tensor.data = view("an output", made).data;
  return Made{std::move(made), std::move(tensor)};
}

nb::object TorchPort::part_of(const Made& whole, std::initializer_list<std::int64_t> shape,
                              std::int64_t offset) const {
  const Tensor part = Tensor::view(nullptr, whole.tensor.dtype, shape);
  if (shims_ && whole.tensor.owner) {
    if (nb::object made = shims_->part_of(whole.tensor.owner, part, offset); made.is_valid()) return made;
  }
  return whole.object.attr("as_strided")(tuple_of(part.shape, part.dims), tuple_of(part.strides, part.dims),
                                         offset);
}

nb::object TorchPort::shortened(const Made& whole, const Tensor& like) const {
  if (shims_ && whole.tensor.owner) {
    if (nb::object made = shims_->part_of(whole.tensor.owner, like, 0); made.is_valid()) return made;
  }
  return cut_short(whole.object, like);
}

void* TorchPort::current_stream() const {
  if (!device_.is_cuda()) return nullptr;
  return std::bit_cast<void*>(nb::cast<std::uintptr_t>(raw_stream_(device_.cuda_index)));
}

TorchCall::TorchCall(const TorchPort& port, nb::handle flight, std::optional<std::int64_t> num_sms)
    : launch{.num_sms = num_sms}, device(port.device()), port_(port) {
  static const nb::handle kMade = interned("made");
  if (flight.is_none()) {
    launch.stream = port.current_stream();
  } else {
    read_streams(flight, launch);
    made_ = flight.attr(kMade);
  }
  launch.allocator = [this](Output output, Tensor& tensor) {
    tensor.data = places_.at(static_cast<int>(output));
    if (tensor.data != nullptr) return;
    const Locked locked;
    Made made = make_output(output, tensor);
    tensor.data = made.tensor.data;
    outputs_.at(static_cast<int>(output)) = std::move(made);
  };
  launch.shorten = [this](Output output, const Tensor& like) {
    const Locked locked;
    Made& made = outputs_.at(static_cast<int>(output));
    made = {port_.shortened(made, like), {}};
  };
}

Made TorchCall::make_output(Output output, const Tensor& like) {
  static const nb::handle kLeastBytes = interned("least_bytes");
  const bool is_large = output == Output::kRows && arena.is_valid() &&
                        like.span_bytes() >= nb::cast<std::int64_t>(arena.attr(kLeastBytes));
  if (is_large || (output == Output::kScales && rows_in_arena_)) {
    std::optional<Made> made = port_.empty_in(arena, like);
    rows_in_arena_ = made.has_value();
    if (made) return keep(std::move(*made));
  }
  return keep(port_.empty_like(like));
}

Made TorchCall::keep(Made made) {
  if (made_.is_valid()) nb::borrow<nb::list>(made_).append(made.object);
  return made;
}

Made TorchCall::empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool) {
  return keep(port_.empty_like(Tensor::view(nullptr, dtype, shape, device), as_bool));
}

void TorchCall::place(Output output, Made made) {
  place(output, made.tensor.data);
  outputs_.at(static_cast<int>(output)) = std::move(made);
}

nb::object TorchCall::output(Output output) const {
  const nb::object& made = outputs_.at(static_cast<int>(output)).object;
  return made.is_valid() ? made : nb::none();
}

}  // namespace ferry
