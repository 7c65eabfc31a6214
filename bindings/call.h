#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>

#include "tensor_adapter.h"

namespace ferry {

// The `Launch` of one call from Python, and the allocator of its outputs. A `scope` is a `Scope` of
// ferry/_native.pyi, and outlives the call.
class Call {
 public:
  // For C++ that builds the results. The scope gives only the streams, and None means the current one.
  Call(const TensorAdapter& adapter, nanobind::handle scope, std::optional<std::int64_t> num_sms);

  // For Python that builds the results. The scope gives everything, and its `outputs` are filled.
  explicit Call(nanobind::handle scope);

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() = default;

  NewTensor empty(DType dtype, std::initializer_list<std::int64_t> shape, bool as_bool = false);

  // Has the core find this output at `data`, and not ask for it.
  void place(Output output, void* data) { places_.at(static_cast<int>(output)) = data; }
  void place(Output output, NewTensor made);

  // None if the call made no such output.
  [[nodiscard]] nanobind::object output(Output output) const;

  Launch launch;
  Device device;
  nanobind::handle arena;  // if set, large rows and their scales come from it while it has room

 private:
  static constexpr int kOutputs = static_cast<int>(Output::kArrivals) + 1;

  void read_streams(nanobind::handle scope);
  void set_allocator();
  NewTensor keep(NewTensor made);
  void set_output(Output output, NewTensor made);
  NewTensor make_output(Output output, const Tensor& like);
  [[nodiscard]] std::optional<NewTensor> supplied(Output output, Tensor like) const;

  const TensorAdapter* adapter_ = nullptr;  // null for NumPy's arrays, which the scope supplies
  nanobind::object made_;
  nanobind::object supply_;
  nanobind::object listed_outputs_;
  bool rows_in_arena_ = false;
  std::array<void*, kOutputs> places_{};
  std::array<NewTensor, kOutputs> outputs_;
};

}  // namespace ferry
