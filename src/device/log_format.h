#pragma once

#include <cmath>

#include "core/base.h"

// A 10-bit form for bfloat16 values: a sign, and one of 511 steps between the logarithms of a group's least
// and largest magnitudes, or 0. The logarithms are polynomials, so that both backends give the same bits.
//
// An encoded group starts where its values would: first each code's low byte, then the two high bits of
// eight codes to a 16-bit word. Its range goes with the row as a scale word, which is 0 for a plain group.
namespace ferry {

inline constexpr i32 kLogGroup = 128;
inline constexpr i32 kLeastLogBlock = 512;

// A block of columns is encoded only if all of its groups can be.
FERRY_HD i32 log_block_of(i32 hidden) {
  return hidden % (2 * kLeastLogBlock) == 0 ? 2 * kLeastLogBlock : kLeastLogBlock;
}

// NOLINTBEGIN(modernize-use-std-numbers): fitted coefficients, which only lie near the constants
class LogRange {
 public:
  // From the bits of two bfloat16 magnitudes. 0 if the group must stay as it is.
  FERRY_HD static u32 word_of(u32 least, u32 largest) {
    constexpr u32 kOne = 127U << 7;
    constexpr u32 kTiny = 40U << 7;  // below this, the steps would reach the subnormals
    return least < largest && largest < kOne && largest >= kTiny ? largest << 16 | least : 0;
  }

  FERRY_HD explicit LogRange(u32 word) {
    constexpr float kWidest = 32.0F;
    const float high = log2_of(word >> 16);
    low_ = max(log2_of(word & 0xFFFFU), high - kWidest);
    step_ = (high - low_) / kSteps;
  }

  [[nodiscard]] FERRY_HD float steps_per_octave() const { return 1.0F / step_; }

  // Rounds to the nearest value, not to the nearest logarithm.
  [[nodiscard]] FERRY_HD u32 encode(u32 bits, float per_octave) const {
    constexpr float kEighthOfLn2 = 0.0866434F;
    const float code = fmaf(log2_of(bits & 0x7FFFU) - low_, per_octave, fmaf(step_, -kEighthOfLn2, 1.5F));
    return static_cast<u32>(min(max(code, 0.0F), kSteps + 1.0F)) | (bits >> 15 << 9);
  }

  [[nodiscard]] FERRY_HD float decode(u32 code) const {
    const auto steps = static_cast<i32>(code & 0x1FFU);
    const float power = fmaf(static_cast<float>(steps - 1), step_, low_);
    const float whole = floorf(power);
    const float x = power - whole;
    float sum = 0.00178966508F;
    sum = fmaf(sum, x, 0.00919680204F);
    sum = fmaf(sum, x, 0.0556586646F);
    sum = fmaf(sum, x, 0.240206867F);
    sum = fmaf(sum, x, 0.693147600F);
    const u32 magnitude =
        ferry::bit_cast<u32>(fmaf(sum, x, 1.0F)) + (static_cast<u32>(static_cast<i32>(whole)) << 23);
    return ferry::bit_cast<float>((steps == 0 ? 0 : magnitude) | (code >> 9 << 31));
  }

 private:
  static constexpr float kSteps = 510.0F;

  // Zero and the subnormals come out near -127, far below any range.
  FERRY_HD static float log2_of(u32 magnitude) {
    const float x = ferry::bit_cast<float>((magnitude & 0x7FU) << 16 | 127U << 23) - 1.0F;
    float sum = 0.0204903465F;
    sum = fmaf(sum, x, -0.0960662514F);
    sum = fmaf(sum, x, 0.215588540F);
    sum = fmaf(sum, x, -0.339247763F);
    sum = fmaf(sum, x, 0.477705926F);
    sum = fmaf(sum, x, -0.721162736F);
    sum = fmaf(sum, x, 1.44269323F);
    return fmaf(sum, x, static_cast<float>(static_cast<i32>(magnitude >> 7) - 127));
  }

  float low_;
  float step_;
};
// NOLINTEND(modernize-use-std-numbers)

}  // namespace ferry
