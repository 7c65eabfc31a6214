#include "launch.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "interpreter_lock.h"
#include "python_objects.h"
#include "torch_shims.h"

namespace nb = nanobind;

namespace ferry {
namespace {

void allocate_in_python(nb::handle place, Output output, Tensor& tensor) {
  static const nb::handle kAllocate = interned("allocate");
  const nb::object address =
      place.attr(kAllocate)(static_cast<int>(output), static_cast<int>(tensor.dtype),
                            tuple_of(tensor.shape, tensor.dims), tuple_of(tensor.strides, tensor.dims));
  // In place of an address, text is the reason why there is no memory, and an error why the call is wrong.
  if (PyExceptionInstance_Check(address.ptr())) throw InvalidValue(nb::str(address).c_str());
  if (nb::isinstance<nb::str>(address)) throw ResourceError(nb::cast<std::string>(address));
  tensor.data = std::bit_cast<void*>(nb::cast<std::uintptr_t>(address));
}

// False if Python must do it, or say why it cannot.
bool allocate_in_torch(nb::handle outputs, Output output, Tensor& tensor) {
  static const std::optional<TorchShims> kShims = TorchShims::find();
  std::shared_ptr<void> kept;
  const nb::object made = kShims ? kShims->empty_like(tensor, false, kept) : nb::object();
  if (made.is_valid()) outputs[static_cast<int>(output)] = made;
  return made.is_valid();
}

}  // namespace

void read_streams(nb::handle place, Launch& launch) {
  static const nb::handle kStream = interned("stream");
  static const nb::handle kAllocationStream = interned("allocation_stream");
  launch.stream = std::bit_cast<void*>(nb::cast<std::uintptr_t>(place.attr(kStream)));
  if (const auto other = nb::cast<std::optional<std::uintptr_t>>(place.attr(kAllocationStream)))
    launch.allocation_stream = std::bit_cast<void*>(*other);
}

Launch launch_of(nb::handle place) {
  static const nb::handle kNumSms = interned("num_sms");
  static const nb::handle kHook = interned("hook");
  static const nb::handle kGradients = interned("gradients");
  static const nb::handle kTorchOutputs = interned("torch_outputs");
  Launch launch{.num_sms = nb::cast<std::optional<std::int64_t>>(place.attr(kNumSms)),
                .gradients = static_cast<Gradients>(nb::cast<int>(place.attr(kGradients)))};
  read_streams(place, launch);
  if (const nb::object hook = place.attr(kHook); !hook.is_none()) launch.hook = nb::cast<Hook*>(hook);
  const nb::handle outputs = place.attr(kTorchOutputs);  // which `place` keeps alive
  launch.allocator = [place, outputs](Output output, Tensor& tensor) {
    const Locked locked;
    if (outputs.is_none() || !allocate_in_torch(outputs, output, tensor))
      allocate_in_python(place, output, tensor);
  };
  if (outputs.is_none()) return launch;
  launch.shorten = [outputs](Output output, const Tensor& like) {
    const Locked locked;
    outputs[static_cast<int>(output)] = cut_short(outputs[static_cast<int>(output)], like);
  };
  return launch;
}

}  // namespace ferry
