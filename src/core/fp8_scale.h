#pragma once

#include "core/base.h"
#include "ferry/exchange.h"

namespace ferry {

inline constexpr i32 kScaleGroup = 128;
inline constexpr float kFp8Max = 448.0F;

FERRY_HD i32 values_per_scale_word(Cast cast) {
  return cast == Cast::kFp8Ue8m0 ? 4 * kScaleGroup : kScaleGroup;
}

// How one group of values is cast to E4M3. Each operation is one IEEE rounding, so both backends agree.
struct Fp8Scale {
  float stored;      // multiply an FP8 value by this to recover it
  float multiplier;  // applied before rounding to FP8

  // `largest` is the group's largest magnitude, NaN aside.
  FERRY_HD static Fp8Scale of(float largest, Cast cast) {
    const float bound = greater(1e-4F, largest);
    const float scale = bound * (1.0F / kFp8Max);
    if (cast == Cast::kFp8) return {scale, kFp8Max / bound};
    const auto power_of_two = bits_as<float>((bits_as<u32>(scale) + 0x007FFFFFU) & 0x7F800000U);
    return {power_of_two, 1.0F / power_of_two};
  }

  FERRY_HD void store(std::byte* scales, i32 group, Cast cast) const {
    if (cast == Cast::kFp8Ue8m0) {
      scales[group] = static_cast<std::byte>(bits_as<u32>(stored) >> 23);
    } else {
      reinterpret_cast<float*>(scales)[group] = stored;
    }
  }
};

}  // namespace ferry
