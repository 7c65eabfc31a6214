#pragma once

#include "core/base.h"

namespace ferry::gpu {

// Divides with one multiplication. Exact while the dividend times the divisor is below 2^32.
struct Divisor {
  i32 value;
  u64 reciprocal;

  static Divisor of(i32 value) { return {value, (u64{1} << 32) / value + 1}; }

  [[nodiscard]] FERRY_HD i32 quotient(i32 dividend) const {
    return static_cast<i32>(static_cast<u32>(dividend) * reciprocal >> 32);
  }
};

}  // namespace ferry::gpu
