#include "backends/cpu/row_math.h"

#include <cstring>
#include <vector>

#include "backends/cpu/formats.h"
#include "backends/cpu/log_rows.h"
#include "core/text.h"
#include "ferry/error.h"
#include "ferry/system.h"

namespace ferry::cpu {
namespace {

// Columns summed at a time. Their accumulators fit in the vector registers.
constexpr i32 kBlock = 64;

template <class Format>
FERRY_HD float value_at(const std::byte* data, i64 stride, i64 column) {
  typename Format::Bits bits;
  std::memcpy(&bits, data + column * stride, sizeof(bits));
  return Format::widen(bits);
}

// With `kDense`, the width and every stride are constants, which is what lets the compiler vectorise.
template <class Format, bool kDense>
FERRY_HD void sum_block(std::span<const Addend> addends, i64 first, i32 width, std::byte* out) {
  using Bits = typename Format::Bits;
  const i32 columns = kDense ? kBlock : width;
  float sums[kBlock] = {};
  for (const Addend& addend : addends) {
    const i64 stride = kDense ? i64{sizeof(Bits)} : addend.stride;
    const std::byte* data = addend.data + first * stride;
    const float weight = addend.weight;
    for (i32 i = 0; i < columns; ++i)
      sums[i] = __builtin_fmaf(value_at<Format>(data, stride, i), weight, sums[i]);
  }
  Bits* results = reinterpret_cast<Bits*>(out) + first;
  for (i32 i = 0; i < columns; ++i) results[i] = Format::narrow(sums[i]);
}

template <class Format>
FERRY_HD void sum_row(std::span<const Addend> addends, i32 columns, std::byte* out) {
  bool dense = true;
  for (const Addend& addend : addends) dense &= addend.stride == sizeof(typename Format::Bits);
  i32 first = 0;
  for (; dense && first + kBlock <= columns; first += kBlock)
    sum_block<Format, true>(addends, first, kBlock, out);
  for (; first < columns; first += kBlock) {
    sum_block<Format, false>(addends, first, lesser(kBlock, columns - first), out);
  }
}

// A group's values, and the bits of its largest magnitude, which order as the magnitudes do.
template <class Format, i32 kGroup, bool kDense>
FERRY_HD u32 load_group(const Addend& row, i64 first, i32 width, bool skips_nan, float* values) {
  const i32 columns = kDense ? kGroup : width;
  const i64 stride = kDense ? i64{sizeof(typename Format::Bits)} : row.stride;
  const std::byte* data = row.data + first * stride;
  u32 largest = 0;
  for (i32 i = 0; i < columns; ++i) {
    values[i] = value_at<Format>(data, stride, i);
    const auto bits = bits_as<u32>(values[i]);
    largest = greater(largest, select(skips_nan && is_nan(bits), 0, bits & kMagnitudeBits));
  }
  for (i32 i = columns; i < kGroup; ++i) values[i] = 0.0F;
  return largest;
}

// Returns the group's stored scale.
template <class Format, i32 kGroup, bool kDense>
FERRY_HD u32 cast_group(const Addend& row, i64 first, i32 width, Cast cast, float global, std::byte* out) {
  constexpr bool kToFp4 = kGroup == CastShape::of(Cast::kNvFp4).group;
  const i32 columns = kDense ? kGroup : width;
  float values[kGroup];
  const auto largest = bits_as<float>(load_group<Format, kGroup, kDense>(row, first, width, !kToFp4, values));
  if constexpr (kToFp4) {
    const GroupScale scale =
        GroupScale::for_fp4(to_e4m3(GroupScale::wanted_for_fp4(largest, global)), global);
    for (i32 i = 0; i < columns; i += 2) {
      const u32 pair =
          to_e2m1(values[i] * scale.multiplier) | (to_e2m1(values[i + 1] * scale.multiplier) << 4);
      out[(first + i) / 2] = static_cast<std::byte>(pair);
    }
    return scale.stored;
  } else {
    const GroupScale scale = GroupScale::for_fp8(largest, cast);
    for (i32 i = 0; i < columns; ++i)
      out[first + i] = static_cast<std::byte>(to_e4m3(values[i] * scale.multiplier));
    return scale.stored;
  }
}

template <class Format, i32 kGroup>
FERRY_HD void cast_groups(const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                          std::byte* scales) {
  const Cast cast = spec.cast;
  const float global = spec.global();
  const i64 scale_bytes = 4 / CastShape::of(cast).groups_per_word;
  for (i32 first = 0; first < columns; first += kGroup) {
    const i32 width = lesser(kGroup, columns - first);
    const bool dense = width == kGroup && row.stride == sizeof(typename Format::Bits);
    const u32 scale = dense ? cast_group<Format, kGroup, true>(row, first, width, cast, global, values)
                            : cast_group<Format, kGroup, false>(row, first, width, cast, global, values);
    std::memcpy(scales + first / kGroup * scale_bytes, &scale, scale_bytes);
  }
}

template <class Format>
FERRY_HD void cast_row(const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                       std::byte* scales) {
  if (spec.cast == Cast::kNvFp4)
    return cast_groups<Format, CastShape::of(Cast::kNvFp4).group>(row, columns, spec, values, scales);
  if (spec.cast == Cast::kMxFp8)
    return cast_groups<Format, CastShape::of(Cast::kMxFp8).group>(row, columns, spec, values, scales);
  cast_groups<Format, kLargestScaleGroup>(row, columns, spec, values, scales);
}

FERRY_HD void sum_any(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out) {
  if (dtype == DType::kBFloat16) return sum_row<BFloat16>(addends, columns, out);
  if (dtype == DType::kFloat16) return sum_row<Float16>(addends, columns, out);
  sum_row<Float32>(addends, columns, out);
}

FERRY_HD void cast_any(DType dtype, const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
                       std::byte* scales) {
  if (dtype == DType::kBFloat16) return cast_row<BFloat16>(row, columns, spec, values, scales);
  if (dtype == DType::kFloat16) return cast_row<Float16>(row, columns, spec, values, scales);
  cast_row<Float32>(row, columns, spec, values, scales);
}

// Everything above is inlined here, and so compiled anew under each set's attributes.
#define FERRY_ROW_MATH(Name, ...)                                                                            \
  struct Name {                                                                                              \
    __VA_ARGS__ static void sum(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out) { \
      sum_any(dtype, addends, columns, out);                                                                 \
    }                                                                                                        \
    __VA_ARGS__ static void cast(DType dtype, const Addend& row, i32 columns, const CastSpec& spec,          \
                                 std::byte* values, std::byte* scales) {                                     \
      cast_any(dtype, row, columns, spec, values, scales);                                                   \
    }                                                                                                        \
    __VA_ARGS__ static void encode_log(const std::byte* row, const RowFormat& format, std::byte* slot) {     \
      encode_log_row(row, format, slot);                                                                     \
    }                                                                                                        \
    __VA_ARGS__ static void sum_log(std::span<const Addend> slots, const RowFormat& format,                  \
                                    std::byte* out) {                                                        \
      sum_log_rows(slots, format, out);                                                                      \
    }                                                                                                        \
    static RowMath named(const char* name) { return {name, sum, cast, encode_log, sum_log}; }                \
  }

FERRY_ROW_MATH(Portable, );
#ifdef __x86_64__
FERRY_ROW_MATH(Avx2, [[gnu::target("avx2,fma")]]);
FERRY_ROW_MATH(Avx512, [[gnu::target("avx512f,avx512bw,avx512vl,fma")]]);
#endif
#undef FERRY_ROW_MATH

// Best first.
std::vector<RowMath> runnable_here() {
  std::vector<RowMath> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(Avx512::named("avx512"));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(Avx2::named("avx2"));
#endif
  sets.push_back(Portable::named("portable"));
  return sets;
}

}  // namespace

const RowMath& RowMath::choose() {
  static const std::vector<RowMath> kSets = runnable_here();
  const auto wanted = env_text("FERRY_CPU_ISA");
  std::string names;
  for (const RowMath& math : kSets) {
    if (!wanted || *wanted == math.instruction_set) return math;
    names += text(names.empty() ? "" : ", ", math.instruction_set);
  }
  throw InvalidValue(
      text("FERRY_CPU_ISA is \"", wanted.value_or(""), "\"; unset it, or use one that runs here: ", names));
}

void gather_columns(std::byte* out, const Addend& row, i32 columns, i32 element_bytes) {
  if (row.stride == element_bytes) {
    std::memcpy(out, row.data, i64{columns} * element_bytes);
    return;
  }
  for (i64 column = 0; column < columns; ++column) {
    std::memcpy(out + column * element_bytes, row.data + column * row.stride, element_bytes);
  }
}

}  // namespace ferry::cpu

const char* ferry::cpu_instruction_set() { return cpu::RowMath::choose().instruction_set; }
