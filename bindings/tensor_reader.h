#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "ferry/tensor.h"
#include "torch_c_api.h"

namespace ferry {

struct DlpackApi;

// Reads the caller's PyTorch tensors, and bumps their versions, with no Python call for the usual ones.
class TensorReader {
 public:
  TensorReader(nanobind::handle torch, bool uses_c_functions);

  // False for all but a dense `torch.Tensor` whose dtype is one of Ferry's own, and whose memory is all of
  // its value. Python must then convert or refuse it.
  [[nodiscard]] bool read(nanobind::handle tensor, Tensor& view, bool takes_bool) const;

  // Tells autograd that a call writes `array`, so that it refuses a backward pass that needs the old values.
  // Passes over whatever is not a tensor.
  void bump_version(nanobind::handle array) const;

 private:
  [[nodiscard]] bool is_quick(nanobind::handle tensor) const;
  [[nodiscard]] bool may_have_tangents() const;

  const DlpackApi* dlpack_ = nullptr;  // null before PyTorch 2.10, and without the C functions
  std::optional<TorchCApi> c_api_ = TorchCApi::find();
  nanobind::object tensor_type_;
  nanobind::object autograd_;
  nanobind::object forward_ad_;  // the globals of `torch.autograd.forward_ad`
};

void bind_tensor_reader(nanobind::module_& module);

}  // namespace ferry
