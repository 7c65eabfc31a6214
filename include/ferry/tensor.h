#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace ferry {

enum class DType : std::int32_t { kBFloat16, kFloat16, kFloat32, kFloat8E4M3, kInt32, kInt64, kUInt8 };

[[nodiscard]] int size_of(DType dtype);  // in bytes
[[nodiscard]] const char* name_of(DType dtype);

struct Device {
  int cuda_index = -1;  // negative for host memory

  static Device cpu() { return {}; }
  static Device cuda(int index) { return {index}; }
  [[nodiscard]] bool is_cuda() const { return cuda_index >= 0; }
  [[nodiscard]] std::string name() const;
  bool operator==(const Device&) const = default;
};

// A strided view of memory. Strides count elements.
struct Tensor {
  static constexpr int kMaxDims = 3;
  using Extents = std::array<std::int64_t, kMaxDims>;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int dims = 0;
  Extents shape{};
  Extents strides{};
  std::shared_ptr<void> owner;  // keeps the memory alive; empty for a view of the caller's memory

  // A row-major view of `data`.
  static Tensor view(void* data, DType dtype, std::span<const std::int64_t> shape, Device device = {});
  static Tensor view(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {}) {
    return view(data, dtype, std::span(shape.begin(), shape.size()), device);
  }

  // Bytes from the first element to the end of the last, for strides that are not negative.
  [[nodiscard]] std::int64_t span_bytes() const;
  [[nodiscard]] std::string shape_text() const;

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace ferry
