#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>

#include "tensor_adapter.h"

namespace ferry {

// The `Launch` of one call from Python, and the allocator of its outputs.
class CallLaunch {
 public:
  // `scope` is a `CallScope` of ferry/_runtime/scope.py that outlives the call, or None for the current
  // stream.
  CallLaunch(const TensorAdapter& adapter, nanobind::handle scope, std::optional<std::int64_t> num_sms);
  CallLaunch(const CallLaunch&) = delete;
  CallLaunch& operator=(const CallLaunch&) = delete;
  ~CallLaunch() = default;

  // The constructor takes only the scope's streams and its list of outputs. This takes the rest.
  void read_settings(nanobind::handle scope);

  NewTensor empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool = false);

  // Has the core find this output at `data`, and not ask for it.
  void place(Output output, void* data) { places_.at(static_cast<int>(output)) = data; }
  void place(Output output, NewTensor made);

  // None if the call made no such output.
  [[nodiscard]] nanobind::object output(Output output) const;
  [[nodiscard]] nanobind::list outputs() const;

  // The stream on which the outputs were allocated.
  [[nodiscard]] std::uintptr_t output_stream() const {
    return reinterpret_cast<std::uintptr_t>(launch.allocation_stream.value_or(launch.stream));
  }

  Launch launch;
  Device device;
  nanobind::object arena;  // if set, large rows and their scales come from it while it has room

 private:
  static constexpr int kOutputs = static_cast<int>(Output::kArrivals) + 1;

  NewTensor keep(NewTensor made);
  NewTensor make_output(Output output, const Tensor& like);

  const TensorAdapter& adapter_;
  nanobind::object made_;
  nanobind::object supply_;
  bool rows_in_arena_ = false;
  std::array<void*, kOutputs> places_{};
  std::array<NewTensor, kOutputs> outputs_;
};

}  // namespace ferry
