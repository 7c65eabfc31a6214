#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>

#include "ferry/tensor.h"
#include "torch_c_api.h"

namespace ferry {

// Reads the caller's PyTorch tensors, and bumps their versions, with no Python call for the usual ones.
class TensorReader {
 public:
  TensorReader(nanobind::handle torch, bool uses_c_functions);

  // False for all but a dense `torch.Tensor` whose dtype is one of Ferry's own, and whose memory is all of
  // its value. Python must then convert or refuse it. If `is_strict`, that goes for a bool tensor too, and
  // for one that autograd is recording.
  [[nodiscard]] bool read(nanobind::handle tensor, Tensor& view, bool is_strict) const;

  // Tells autograd that a call writes `array`, so that it refuses a backward pass that needs the old values.
  // Passes over whatever is not a tensor.
  void bump_version(nanobind::handle array) const;

  [[nodiscard]] const std::optional<TorchCApi>& c_api() const { return c_api_; }

 private:
  [[nodiscard]] bool is_quick(nanobind::handle tensor) const;
  [[nodiscard]] bool may_have_tangents() const;
  [[nodiscard]] bool is_recorded(nanobind::handle tensor) const;

  const DLPackExchangeAPI* dlpack_ = nullptr;  // null before PyTorch 2.10, and without the C functions
  std::optional<TorchCApi> c_api_;
  nanobind::object tensor_type_;
  nanobind::object is_grad_enabled_;
  nanobind::object autograd_;
  nanobind::object forward_ad_;  // the globals of `torch.autograd.forward_ad`
};

}  // namespace ferry
