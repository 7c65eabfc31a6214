#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>

#include "ferry/exchange.h"
#include "tensor_reader.h"
#include "torch_shims.h"

// PyTorch's tensors, for calls whose cost on the host counts. PyTorch is reached through Python's C API,
// and where it can be through C functions of its own, so that one build serves every version of it.
namespace ferry {

// A new PyTorch tensor, and its view.
struct Made {
  nanobind::object object;
  Tensor tensor;  // its owner is set if the shims made it
};

class TorchPort {
 public:
  // `tools` is the module `deep_ep._tensors`, or has its attributes.
  TorchPort(nanobind::handle tools, Device device);

  // These raise an error that names the argument.
  [[nodiscard]] Tensor view(const char* name, nanobind::handle tensor) const;
  [[nodiscard]] std::optional<Tensor> maybe_view(const char* name, nanobind::handle tensor) const;

  // See `TensorReader`.
  [[nodiscard]] bool read_plain(nanobind::handle tensor, Tensor& view) const {
    return reader_.read(tensor, view, false);
  }
  void bump_version(nanobind::handle tensor) const { reader_.bump_version(tensor); }

  // With the dtype, shape, strides and device of `tensor`. Raises `ResourceError` if there is no memory.
  [[nodiscard]] Made empty_like(Tensor tensor, bool as_bool = false) const;

  // The same from `arena`, a `deep_ep._arena.ArenaOutputs`. Empty if that has no room.
  [[nodiscard]] std::optional<Made> empty_in(nanobind::handle arena, Tensor tensor) const;

  // A contiguous view that starts `offset` elements in.
  [[nodiscard]] nanobind::object part_of(const Made& whole, std::initializer_list<std::int64_t> shape,
                                         std::int64_t offset) const;

  // The first rows of `whole`, as many as `like` has.
  [[nodiscard]] nanobind::object shortened(const Made& whole, const Tensor& like) const;

  [[nodiscard]] void* current_stream() const;
  [[nodiscard]] Device device() const { return device_; }

 private:
  Device device_;
  TensorReader reader_;
  std::optional<TorchShims> shims_ = TorchShims::find();
  nanobind::object slow_view_;
  nanobind::object empty_strided_;
  nanobind::object keywords_;
  nanobind::object dtypes_;
  nanobind::object bool_dtype_;
  std::array<nanobind::object, 2> devices_;  // the CPU, and the exchange's
  nanobind::object raw_stream_;
};

// One call's place and outputs. `flight` is None, or a `deep_ep._flight.Flight` that chooses the stream and
// is told of every tensor made.
class TorchCall {
 public:
  TorchCall(const TorchPort& port, nanobind::handle flight, std::optional<std::int64_t> num_sms);
  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;
  ~TorchCall() = default;

  Made empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool = false);

  // Has the core find this output at `data`, and not ask PyTorch for it.
  void place(Output output, void* data) { places_.at(static_cast<int>(output)) = data; }
  void place(Output output, Made made);

  // None if the call made no such output.
  [[nodiscard]] nanobind::object output(Output output) const;

  Launch launch;
  Device device;
  nanobind::handle arena;  // if set, large rows and their scales come from it while it has room

 private:
  static constexpr int kOutputs = static_cast<int>(Output::kArrivals) + 1;

  Made keep(Made made);
  Made make_output(Output output, const Tensor& like);

  const TorchPort& port_;
  nanobind::object made_;  // the flight's list, if there is one
  bool rows_in_arena_ = false;
  std::array<void*, kOutputs> places_{};
  std::array<Made, kOutputs> outputs_;
};

}  // namespace ferry
