#pragma once

#include "core/base.h"
#include "ferry/exchange.h"

// The arithmetic of casts that both backends share. Each operation is one IEEE rounding, so they agree.
namespace ferry {

inline constexpr float kFp8Max = 448.0F;
inline constexpr float kFp4Max = 6.0F;
inline constexpr i32 kLargestScaleGroup = 128;

// How a cast packs a row.
struct CastShape {
  i32 group;            // values that share a scale
  i32 groups_per_word;  // scales in each 32-bit word
  i32 values_per_byte;

  FERRY_HD static constexpr CastShape of(Cast cast) {
    if (cast == Cast::kNvFp4) return {16, 4, 2};
    if (cast == Cast::kMxFp8) return {32, 4, 1};
    return {kLargestScaleGroup, cast == Cast::kFp8Ue8m0 ? 4 : 1, 1};
  }

  [[nodiscard]] FERRY_HD i32 values_per_word() const { return group * groups_per_word; }
};

struct CastSpec {
  Cast cast = Cast::kNone;
  i32 columns = 0;  // of the input
  float global_scale = 1.0F;
  const float* global_scale_at = nullptr;  // read by the device in place of `global_scale`

  [[nodiscard]] FERRY_HD float global() const {
    return global_scale_at == nullptr ? global_scale : *global_scale_at;
  }
};

// How one group of values is cast.
struct GroupScale {
  u32 stored;        // FP32 bits, or one byte
  float multiplier;  // applied before rounding

  // For the casts to FP8. `largest` is the group's largest magnitude, NaN aside.
  FERRY_HD static GroupScale for_fp8(float largest, Cast cast) {
    constexpr float kLeastNormal = 0x1p-126F;
    const float bound = cast == Cast::kMxFp8 ? largest : max(1e-4F, largest);
    const float scale = max(kLeastNormal, bound * (1.0F / kFp8Max));
    if (cast == Cast::kFp8) return {ferry::bit_cast<u32>(scale), kFp8Max / bound};
    const u32 power_of_two = (ferry::bit_cast<u32>(scale) + 0x007FFFFFU) & 0x7F800000U;
    return {cast == Cast::kFp8Pow2 ? power_of_two : power_of_two >> 23,
            1.0F / ferry::bit_cast<float>(power_of_two)};
  }

  // The scale that an NVFP4 group needs, before it is rounded to E4M3. E2M1 has no NaN, so here `largest` is
  // NaN if any value is, and the scale carries it.
  FERRY_HD static float wanted_for_fp4(float largest, float global) { return global * (largest / kFp4Max); }

  FERRY_HD static GroupScale for_fp4(u32 e4m3, float global) {
    const u32 code = e4m3 & 0x7FU;
    if (code == 0 || code == 0x7FU) return {code, 0.0F};
    const float scale =
        code < 8 ? static_cast<float>(code) * 0x1p-9F : ferry::bit_cast<float>((code + (120U << 3)) << 20);
    return {code, global / scale};
  }
};

// To nearest even, saturating at 6. NaN gives +0.
FERRY_HD u32 to_e2m1(float value) {
  const u32 bits = ferry::bit_cast<u32>(value);
  const auto size = ferry::bit_cast<float>(bits & 0x7FFFFFFFU);
  const auto one_if = [](bool condition) { return condition ? 1U : 0U; };
  const u32 code = one_if(size > 0.25F) + one_if(size >= 0.75F) + one_if(size > 1.25F) +
                   one_if(size >= 1.75F) + one_if(size > 2.5F) + one_if(size >= 3.5F) + one_if(size > 5.0F);
  return code | (size >= 0.0F ? (bits >> 31) << 3 : 0U);
}

}  // namespace ferry
