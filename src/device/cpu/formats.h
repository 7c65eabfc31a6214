#pragma once

#include <cstring>

#include "core/base.h"

// Conversions to and from FP32, free of branches so that loops over them vectorise. They round to nearest
// even, and turn every NaN into the one that a GPU makes.
namespace ferry::cpu {

inline constexpr u32 kMagnitudeBits = 0x7FFFFFFFU;
inline constexpr u32 kInfinityBits = 0x7F800000U;

FERRY_HD u32 select(bool condition, u32 if_true, u32 if_false) {
  const u32 mask = 0U - static_cast<u32>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

FERRY_HD bool is_nan(u32 bits) {
  return static_cast<i32>(bits & kMagnitudeBits) > static_cast<i32>(kInfinityBits);
}

// The exponent and mantissa bits of a narrower format, for a finite magnitude. Too large a one gives too
// large a code, which the caller clamps.
template <int kMantissaBits, int kBias>
FERRY_HD u32 narrow_magnitude(u32 magnitude) {
  constexpr int kShift = 23 - kMantissaBits;
  constexpr u32 kLeastNormal = u32{127 - kBias + 1} << 23;
  // Adding a number whose last place is the format's least subnormal lets the hardware do the rounding.
  constexpr u32 kRounder = kLeastNormal + (u32{kShift} << 23);
  const u32 subnormal =
      ferry::bit_cast<u32>(ferry::bit_cast<float>(magnitude) + ferry::bit_cast<float>(kRounder)) - kRounder;
  const u32 rounding = (1U << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1U);
  const u32 normal = (magnitude - (u32{127 - kBias} << 23) + rounding) >> kShift;
  return select(static_cast<i32>(magnitude) < static_cast<i32>(kLeastNormal), subnormal, normal);
}

struct Float32 {
  using Bits = u32;
  FERRY_HD static float widen(u32 bits) { return ferry::bit_cast<float>(bits); }

  FERRY_HD static u32 narrow(float value) {
    const auto bits = ferry::bit_cast<u32>(value);
    return select(is_nan(bits), kMagnitudeBits, bits);
  }
};

struct BFloat16 {
  using Bits = u16;
  FERRY_HD static float widen(u32 bits) { return ferry::bit_cast<float>(bits << 16); }

  FERRY_HD static u32 narrow(float value) {
    const auto bits =
        ferry::bit_cast<u32>(__builtin_isnan(value) != 0 ? ferry::bit_cast<float>(0x7FFF0000U) : value);
    return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  }
};

struct Float16 {
  using Bits = u16;

  FERRY_HD static float widen(u32 bits) {
    const u32 magnitude = bits & 0x7FFFU;
    const auto subnormal = ferry::bit_cast<u32>(static_cast<float>(static_cast<i32>(magnitude)) * 0x1p-24F);
    const u32 normal = (magnitude << 13) + select(magnitude >= 0x7C00U, 224U << 23, 112U << 23);
    return ferry::bit_cast<float>(select(magnitude < 0x0400U, subnormal, normal) | ((bits & 0x8000U) << 16));
  }

  FERRY_HD static u32 narrow(float value) {
    const auto bits = ferry::bit_cast<u32>(value);
    const u32 code = min(narrow_magnitude<10, 15>(bits & kMagnitudeBits), 0x7C00U);
    return select(is_nan(bits), 0x7FFFU, code | ((bits >> 16) & 0x8000U));
  }
};

struct Float8 {
  using Bits = u8;

  FERRY_HD static float widen(u32 bits) {
    const u32 magnitude = bits & 0x7FU;
    const auto subnormal = ferry::bit_cast<u32>(static_cast<float>(static_cast<i32>(magnitude)) * 0x1p-9F);
    const u32 normal = select(magnitude == 0x7FU, kMagnitudeBits, (magnitude << 20) + (120U << 23));
    return ferry::bit_cast<float>(select(magnitude < 8, subnormal, normal) | ((bits & 0x80U) << 24));
  }
};

template <class Format>
FERRY_HD float value_at(const std::byte* data, i64 stride, i64 column) {
  typename Format::Bits bits;
  std::memcpy(&bits, data + column * stride, sizeof(bits));
  return Format::widen(bits);
}

// Saturates at 448.
FERRY_HD u8 to_e4m3(float value) {
  const auto bits = ferry::bit_cast<u32>(value);
  const u32 code = min(narrow_magnitude<3, 7>(bits & kMagnitudeBits), 0x7EU);
  return static_cast<u8>(select(is_nan(bits), 0x7FU, code | ((bits >> 24) & 0x80U)));
}

}  // namespace ferry::cpu
