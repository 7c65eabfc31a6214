#include "ferry/tensor.h"

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {
namespace {

struct DTypeFacts {
  const char* name;
  int size;
};

const DTypeFacts& facts_of(DType dtype) {
  static constexpr std::array<DTypeFacts, 7> kFacts{{{"bfloat16", 2},
                                                     {"float16", 2},
                                                     {"float32", 4},
                                                     {"float8_e4m3fn", 1},
                                                     {"int32", 4},
                                                     {"int64", 8},
                                                     {"uint8", 1}}};
  return kFacts.at(static_cast<std::size_t>(dtype));
}

}  // namespace

int size_of(DType dtype) { return facts_of(dtype).size; }

const char* name_of(DType dtype) { return facts_of(dtype).name; }

std::string Device::name() const { return is_cuda() ? str_cat("cuda:", cuda_index) : "cpu"; }

Tensor Tensor::view(void* data, DType dtype, std::span<const i64> shape, Device device) {
  if (shape.size() > kMaxDims) throw InvalidValue(str_cat("a tensor has at most ", kMaxDims, " dimensions"));
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .dims = static_cast<int>(shape.size())};
  i64 stride = 1;
  for (int dim = tensor.dims - 1; dim >= 0; --dim) {
    tensor.shape[dim] = shape[dim];
    tensor.strides[dim] = stride;
    if (shape[dim] < 0 || __builtin_mul_overflow(stride, max<i64>(shape[dim], 1), &stride) ||
        stride > (i64{1} << 56)) {
      throw InvalidValue(str_cat("a tensor's size ", shape[dim], " is negative or makes it too large"));
    }
  }
  return tensor;
}

i64 Tensor::span_bytes() const {
  i64 last = 0;
  for (int dim = 0; dim < dims; ++dim) {
    if (shape[dim] == 0) return 0;
    last += (shape[dim] - 1) * strides[dim];
  }
  return (last + 1) * size_of(dtype);
}

std::string Tensor::shape_text() const {
  if (dims > kMaxDims) return str_cat("of ", dims, " dimensions");
  return str_cat("[", joined(std::span(shape).first(max(dims, 0)), ", "), "]");
}

}  // namespace ferry
