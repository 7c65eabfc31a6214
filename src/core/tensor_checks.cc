#include "core/tensor_checks.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {

Extent Extent::of(const Tensor& tensor) {
  const std::byte* first = tensor.as<std::byte>();
  i64 below = 0;
  i64 above = 1;
  for (int dim = 0; dim < tensor.dims; ++dim) {
    if (tensor.shape[dim] == 0) return {first, first};
    (tensor.strides[dim] < 0 ? below : above) += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return {first + below * size_of(tensor.dtype), first + above * size_of(tensor.dtype)};
}

void check_range(const char* name, i64 value, i64 least, i64 most) {
  if (value < least || value > most)
    throw InvalidValue(str_cat(name, " is ", value, "; it must be from ", least, " to ", most));
}

i64 rows_of(const Tensor& tensor) { return tensor.shape.at(tensor.dims - 2); }
i64 width_of(const Tensor& tensor) { return tensor.shape.at(tensor.dims - 1); }
bool is_empty(const Tensor& tensor) {
  return std::ranges::count(std::span(tensor.shape).first(tensor.dims), 0) > 0;
}

void check_tensor(const char* name, const Tensor& tensor, std::string_view shape, Device device,
                  std::initializer_list<DType> dtypes) {
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string names;
    for (const DType dtype : dtypes) names += str_cat(names.empty() ? "" : " or ", name_of(dtype));
    throw InvalidType(str_cat(name, " has dtype ", name_of(tensor.dtype), "; convert it to ", names));
  }
  if (tensor.dims != 1 + std::ranges::count(shape, ',')) {
    throw InvalidValue(str_cat(name, " has shape ", tensor.shape_text(), "; reshape it to ", shape));
  }
  if (tensor.device != device) {
    throw InvalidValue(str_cat(name, " is on ", tensor.device.name(), "; move it to the Exchange's device, ",
                               device.name()));
  }
  if (is_empty(tensor)) return;
  const i64 size = size_of(tensor.dtype);
  const i64 column_stride = width_of(tensor) > 1 ? tensor.strides.at(tensor.dims - 1) * size : size;
  if (tensor.data == nullptr) throw InvalidValue(str_cat(name, " has no memory; pass a tensor with storage"));
  if (std::bit_cast<u64>(tensor.data) % size != 0 || std::abs(column_stride) > INT32_MAX) {
    throw InvalidValue(str_cat(name, " has elements that are not aligned, or over 2 GiB apart; pass a copy"));
  }
}

void check_shape(const char* name, const Tensor& tensor, i64 rows, i64 columns, const char* why) {
  if (rows_of(tensor) == rows && width_of(tensor) == columns) return;
  throw InvalidValue(str_cat(name, " has shape ", tensor.shape_text(), "; it must be [",
                             tensor.dims == 3 ? str_cat(tensor.shape[0], ", ") : "", rows, ", ", columns,
                             "], ", why));
}

}  // namespace ferry
