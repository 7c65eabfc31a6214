#include "call.h"

#include <nanobind/stl/optional.h>

#include <bit>

#include "interpreter_lock.h"
#include "python_objects.h"

namespace nb = nanobind;

namespace ferry {
namespace {

// Not valid if the attribute is None.
nb::object unless_none(nb::handle scope, nb::handle name) {
  nb::object value = scope.attr(name);
  return value.is_none() ? nb::object() : value;
}

}  // namespace

Call::Call(const TensorAdapter& adapter, nb::handle scope, std::optional<std::int64_t> num_sms)
    : launch{.num_sms = num_sms}, device(adapter.device()), adapter_(&adapter) {
  if (scope.is_none()) {
    launch.stream = adapter.current_stream();
  } else {
    read_streams(scope);
  }
  set_allocator();
}

Call::Call(nb::handle scope) {
  static const nb::handle kNumSms = interned("num_sms");
  static const nb::handle kHook = interned("hook");
  static const nb::handle kGradients = interned("gradients");
  static const nb::handle kAdapter = interned("adapter");
  static const nb::handle kArena = interned("arena");
  static const nb::handle kSupply = interned("supply");
  static const nb::handle kListed = interned("outputs");
  launch.num_sms = nb::cast<std::optional<std::int64_t>>(scope.attr(kNumSms));
  launch.gradients = static_cast<Gradients>(nb::cast<int>(scope.attr(kGradients)));
  launch.hook = nb::cast<Hook*>(scope.attr(kHook));
  adapter_ = nb::cast<const TensorAdapter*>(scope.attr(kAdapter));
  arena = unless_none(scope, kArena);
  supply_ = unless_none(scope, kSupply);
  listed_outputs_ = scope.attr(kListed);
  read_streams(scope);
  set_allocator();
}

void Call::read_streams(nb::handle scope) {
  static const nb::handle kStream = interned("stream");
  static const nb::handle kAllocationStream = interned("allocation_stream");
  static const nb::handle kMade = interned("made");
  launch.stream = std::bit_cast<void*>(nb::cast<std::uintptr_t>(scope.attr(kStream)));
  if (const auto other = nb::cast<std::optional<std::uintptr_t>>(scope.attr(kAllocationStream)))
    launch.allocation_stream = std::bit_cast<void*>(*other);
  made_ = unless_none(scope, kMade);
}

void Call::set_allocator() {
  launch.allocator = [this](Output output, Tensor& tensor) {
    tensor.data = places_.at(static_cast<int>(output));
    if (tensor.data != nullptr) return;
    const Locked locked;
    NewTensor made = keep(make_output(output, tensor));
    tensor.data = made.tensor.data;
    set_output(output, std::move(made));
  };
  if (supply_.is_valid()) return;  // it must be shown the true shapes
  launch.shorten = [this](Output output, const Tensor& like) {
    const Locked locked;
    set_output(output, {adapter_->shortened(outputs_.at(static_cast<int>(output)), like), {}});
  };
}

std::optional<NewTensor> Call::supplied(Output output, Tensor like) const {
  try {
    const nb::object given = supply_(static_cast<int>(output), static_cast<int>(like.dtype),
                                     tuple_of(like.shape, like.dims), tuple_of(like.strides, like.dims));
    if (given.is_none()) return std::nullopt;
    like.data = std::bit_cast<void*>(nb::cast<std::uintptr_t>(given[1]));
    return NewTensor{given[0], std::move(like)};
  } catch (const nb::python_error& error) {
    if (error.matches(nb::module_::import_("ferry.errors").attr("InvalidValue")))
      throw InvalidValue(nb::str(error.value()).c_str());
    throw_if_out_of_memory(error, like);
    throw;
  }
}

NewTensor Call::make_output(Output output, const Tensor& like) {
  static const nb::handle kLeastBytes = interned("least_bytes");
  if (std::optional<NewTensor> given = supply_.is_valid() ? supplied(output, like) : std::nullopt)
    return std::move(*given);
  const bool is_large = output == Output::kRows && arena.is_valid() &&
                        like.span_bytes() >= nb::cast<std::int64_t>(arena.attr(kLeastBytes));
  if (is_large || (output == Output::kScales && rows_in_arena_)) {
    std::optional<NewTensor> made = adapter_->empty_in(arena, like);
    rows_in_arena_ = made.has_value();
    if (made) return std::move(*made);
  }
  return adapter_->empty_like(like);
}

NewTensor Call::keep(NewTensor made) {
  if (made_.is_valid()) nb::borrow<nb::list>(made_).append(made.object);
  return made;
}

void Call::set_output(Output output, NewTensor made) {
  if (listed_outputs_.is_valid()) listed_outputs_[static_cast<int>(output)] = made.object;
  outputs_.at(static_cast<int>(output)) = std::move(made);
}

NewTensor Call::empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool) {
  return keep(adapter_->empty_like(Tensor::view(nullptr, dtype, shape, device), as_bool));
}

void Call::place(Output output, NewTensor made) {
  place(output, made.tensor.data);
  set_output(output, std::move(made));
}

nb::object Call::output(Output output) const {
  const nb::object& made = outputs_.at(static_cast<int>(output)).object;
  return made.is_valid() ? made : nb::none();
}

}  // namespace ferry
