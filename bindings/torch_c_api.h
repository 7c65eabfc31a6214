#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>

#include "ferry/tensor.h"

namespace ferry {

// Makes tensors through PyTorch's C functions, at half the cost of its Python ones. They are looked up in the
// libraries that the process has loaded, so Ferry links none. A result that is not valid means: ask Python.
class TorchCApi {
 public:
  // Empty if this PyTorch lacks any of them.
  static std::optional<TorchCApi> find();

  // A new tensor with the dtype, shape, strides and device of `like`, whose `data` it sets.
  [[nodiscard]] nanobind::object empty_like(Tensor& like, bool as_bool, std::shared_ptr<void>& kept) const;

  // Another view of the storage of what `empty_like` has `kept`.
  [[nodiscard]] nanobind::object part_of(const std::shared_ptr<void>& kept, const Tensor& part,
                                         std::int64_t offset) const;

  // Whether a `torch.Tensor` object has its `at::Tensor` where the two functions below look for it.
  [[nodiscard]] bool knows_objects() const;

  // False if `tensor` is negated lazily, or if `view` of it is only an offset into a null storage.
  [[nodiscard]] bool holds_values(nanobind::handle tensor, const Tensor& view) const;

  void bump_version(nanobind::handle tensor) const;

 private:
  using Handle = void*;  // an `at::Tensor*`
  using Sizes = const std::int64_t*;

  int (*empty_strided_)(std::int64_t, Sizes, Sizes, int, int, int, Handle*) = nullptr;
  int (*reinterpret_)(Handle, std::int64_t, Sizes, Sizes, std::int64_t, Handle*) = nullptr;
  int (*data_of_)(Handle, void**) = nullptr;
  int (*release_)(Handle) = nullptr;
  int (*offset_of_)(Handle, std::int64_t*) = nullptr;
  PyObject* (*wrap_)(Handle) = nullptr;
  bool (*is_neg_)(Handle) = nullptr;
  bool (*is_inference_)(Handle) = nullptr;
  void (*bump_version_)(Handle) = nullptr;
  std::array<int, 8> dtypes_{};   // in the order of `DType`, and then bool
  std::array<int, 2> devices_{};  // CPU, CUDA
};

}  // namespace ferry
