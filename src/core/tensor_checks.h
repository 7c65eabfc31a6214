#pragma once

#include <string_view>

#include "core/base.h"
#include "ferry/tensor.h"

// What checks of arguments are made of. Each throws `InvalidValue` or `InvalidType`.
namespace ferry {

inline constexpr i64 kMostAlign = 1 << 20;

// The bytes that a tensor's elements lie in.
struct Extent {
  const std::byte* begin;
  const std::byte* end;

  static Extent of(const Tensor& tensor);
};

i64 rows_of(const Tensor& tensor);
i64 width_of(const Tensor& tensor);
bool is_empty(const Tensor& tensor);

void check_range(const char* name, i64 value, i64 least, i64 most);

// `shape` names each dimension.
void check_tensor(const char* name, const Tensor& tensor, std::string_view shape, Device device,
                  std::initializer_list<DType> dtypes);

// Of the last two dimensions.
void check_shape(const char* name, const Tensor& tensor, i64 rows, i64 columns, const char* why);

}  // namespace ferry
