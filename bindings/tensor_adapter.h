#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "ferry/exchange.h"
#include "tensor_reader.h"

// Reads and makes the caller's arrays. PyTorch is reached through Python's C API, and where it can be through
// C functions of its own, so that one build serves every version of it.
namespace ferry {

// A new array, and its view.
struct NewTensor {
  nanobind::object object;
  Tensor tensor;  // its owner is set if the C functions made it
};

// Calls `make(detail, dtype code, shape, strides)`, which returns an array with its address, or None. The
// code -1 is bool. Throws `ResourceError` if there is no memory.
std::optional<NewTensor> made_by_python(nanobind::handle make, Tensor like, int detail, bool as_bool = false);

// For one kind of array.
class TensorAdapter {
 public:
  // `view(name, array, is_written)` converts or refuses what `reader` does not read. `empty` is as for
  // `made_by_python`, given the CUDA index. `current_stream(cuda_index)` returns a number.
  TensorAdapter(nanobind::object view, nanobind::object empty, nanobind::object current_stream,
                int cuda_index, std::optional<TensorReader> reader, bool is_strict);

  // These raise an error that names the argument.
  [[nodiscard]] Tensor view(const char* name, nanobind::handle array, bool is_written = false) const;
  [[nodiscard]] std::optional<Tensor> maybe_view(const char* name, nanobind::handle array,
                                                 bool is_written = false) const;

  void bump_version(nanobind::handle tensor) const { reader_.value().bump_version(tensor); }

  // With the dtype, shape, strides and device of `tensor`.
  [[nodiscard]] NewTensor empty_like(Tensor tensor, bool as_bool = false) const;

  // A contiguous view that starts `offset` elements in.
  [[nodiscard]] nanobind::object part_of(const NewTensor& whole, std::initializer_list<std::int64_t> shape,
                                         std::int64_t offset) const;

  // The first rows of `whole`, as many as `like` has. To autograd they are neither a view nor changed in
  // place.
  [[nodiscard]] nanobind::object shortened(const NewTensor& whole, const Tensor& like) const;

  [[nodiscard]] void* current_stream() const;
  [[nodiscard]] Device device() const { return device_; }

 private:
  nanobind::object slow_view_;
  nanobind::object slow_empty_;
  nanobind::object current_stream_;
  Device device_;
  std::optional<TensorReader> reader_;
  std::optional<TorchCApi> c_api_;
  bool is_strict_;
};

}  // namespace ferry
