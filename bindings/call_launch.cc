#include "call_launch.h"

#include <nanobind/stl/optional.h>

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

CallLaunch::CallLaunch(const TensorAdapter& adapter, nb::handle scope, std::optional<std::int64_t> num_sms)
    : launch{.num_sms = num_sms}, device(adapter.device()), adapter_(adapter) {
  static const nb::handle kStream = interned("stream");
  static const nb::handle kAllocationStream = interned("allocation_stream");
  static const nb::handle kMade = interned("made");
  launch.allocator = [this](Output output, Tensor& tensor) {
    tensor.data = places_.at(static_cast<int>(output));
    if (tensor.data != nullptr) return;
    const Locked locked;
    tensor.data = (outputs_.at(static_cast<int>(output)) = keep(make_output(output, tensor))).tensor.data;
  };
  launch.shorten = [this](Output output, const Tensor& like) {
    const Locked locked;
    NewTensor& made = outputs_.at(static_cast<int>(output));
    made = {adapter_.shortened(made, like), {}};
  };
  if (scope.is_none()) {
    launch.stream = adapter.current_stream();
    return;
  }
  launch.stream = as_stream(nb::cast<std::uintptr_t>(scope.attr(kStream)));
  if (const auto other = nb::cast<std::optional<std::uintptr_t>>(scope.attr(kAllocationStream)))
    launch.allocation_stream = as_stream(*other);
  made_ = scope.attr(kMade);
}

void CallLaunch::read_settings(nb::handle scope) {
  static const nb::handle kHook = interned("hook");
  static const nb::handle kGradients = interned("gradients");
  static const nb::handle kArena = interned("arena");
  static const nb::handle kSupply = interned("supply");
  if (scope.is_none()) return;
  launch.gradients = static_cast<Gradients>(nb::cast<int>(scope.attr(kGradients)));
  launch.hook = nb::cast<Hook*>(scope.attr(kHook));
  arena = unless_none(scope, kArena);
  supply_ = unless_none(scope, kSupply);
  if (supply_.is_valid()) launch.shorten = nullptr;  // it must be shown the true shapes
}

NewTensor CallLaunch::make_output(Output output, const Tensor& like) {
  static const nb::handle kLeastBytes = interned("least_bytes");
  if (supply_.is_valid()) {
    if (auto given = made_by_python(supply_, like, static_cast<int>(output))) return std::move(*given);
  }
  const bool is_large = output == Output::kRows && arena.is_valid() &&
                        like.span_bytes() >= nb::cast<std::int64_t>(arena.attr(kLeastBytes));
  if (is_large || (output == Output::kScales && rows_in_arena_)) {
    std::optional<NewTensor> made = made_by_python(arena, like, static_cast<int>(output));
    rows_in_arena_ = made.has_value();
    if (made) return std::move(*made);
  }
  return adapter_.empty_like(like);
}

NewTensor CallLaunch::keep(NewTensor made) {
  if (made_.is_valid()) nb::borrow<nb::list>(made_).append(made.object);
  return made;
}

NewTensor CallLaunch::empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool) {
  return keep(adapter_.empty_like(Tensor::view(nullptr, dtype, shape, device), as_bool));
}

void CallLaunch::place(Output output, NewTensor made) {
  place(output, made.tensor.data);
  outputs_.at(static_cast<int>(output)) = std::move(made);
}

nb::object CallLaunch::output(Output output) const {
  const nb::object& made = outputs_.at(static_cast<int>(output)).object;
  return made.is_valid() ? made : nb::none();
}

nb::list CallLaunch::outputs() const {
  nb::list all;
  for (int each = 0; each < kOutputs; ++each) all.append(output(static_cast<Output>(each)));
  return all;
}

}  // namespace ferry
