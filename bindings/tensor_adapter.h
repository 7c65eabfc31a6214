#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>

#include "ferry/exchange.h"
#include "tensor_reader.h"
#include "torch_c_api.h"

// PyTorch's tensors, for calls whose cost on the host counts. PyTorch is reached through Python's C API,
// and where it can be through C functions of its own, so that one build serves every version of it.
namespace ferry {

// A new PyTorch tensor, and its view.
struct NewTensor {
  nanobind::object object;
  Tensor tensor;  // its owner is set if the C functions made it
};

// Throws `ResourceError` if that is what an allocator's error means.
void throw_if_out_of_memory(const nanobind::python_error& error, const Tensor& output);

class TensorAdapter {
 public:
  // `view(name, tensor)` converts or refuses what `TensorReader` does not read.
  TensorAdapter(nanobind::handle view, int cuda_index, bool uses_c_functions);

  // These raise an error that names the argument.
  [[nodiscard]] Tensor view(const char* name, nanobind::handle tensor) const;
  [[nodiscard]] std::optional<Tensor> maybe_view(const char* name, nanobind::handle tensor) const;

  // See `TensorReader`.
  [[nodiscard]] bool read_plain(nanobind::handle tensor, Tensor& view) const {
    return reader_.read(tensor, view, false);
  }
  void bump_version(nanobind::handle tensor) const { reader_.bump_version(tensor); }

  // With the dtype, shape, strides and device of `tensor`. Raises `ResourceError` if there is no memory.
  [[nodiscard]] NewTensor empty_like(Tensor tensor, bool as_bool = false) const;

  // The same from `arena`, a `deep_ep._arena.ArenaOutputs`. Empty if that has no room.
  [[nodiscard]] std::optional<NewTensor> empty_in(nanobind::handle arena, Tensor tensor) const;

  // A contiguous view that starts `offset` elements in.
  [[nodiscard]] nanobind::object part_of(const NewTensor& whole, std::initializer_list<std::int64_t> shape,
                                         std::int64_t offset) const;

  // The first rows of `whole`, as many as `like` has.
  [[nodiscard]] nanobind::object shortened(const NewTensor& whole, const Tensor& like) const;

  [[nodiscard]] void* current_stream() const;
  [[nodiscard]] Device device() const { return device_; }

 private:
  Device device_;
  TensorReader reader_;
  std::optional<TorchCApi> c_api_ = TorchCApi::find();
  nanobind::object slow_view_;
  nanobind::object empty_strided_;
  nanobind::object keywords_;
  nanobind::object dtypes_;
  nanobind::object bool_dtype_;
  std::array<nanobind::object, 2> devices_;  // the CPU, and the exchange's
  nanobind::object raw_stream_;
};

}  // namespace ferry
