#include "device/cpu/row_math.h"

#include <vector>

#include "core/text.h"
#include "device/cpu/log_rows.h"
#include "device/cpu/row_casts.h"
#include "device/cpu/row_sums.h"
#include "ferry/error.h"
#include "ferry/system.h"

namespace ferry::cpu {
namespace {

// Everything that these call is inlined, and so compiled anew under each set's attributes.
#define FERRY_ROW_MATH(Name, NonTemporal, ...)                                                               \
  struct Name {                                                                                              \
    template <class Store>                                                                                   \
    __VA_ARGS__ static void copy(std::span<std::byte* const> outs, std::byte* cached_out,                    \
                                 const std::byte* in, i64 bytes) {                                           \
      copy_lines<Store>(outs, cached_out, in, bytes);                                                        \
    }                                                                                                        \
    template <class Store>                                                                                   \
    __VA_ARGS__ static void sum(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out) { \
      sum_any<Store>(dtype, addends, columns, out);                                                          \
    }                                                                                                        \
    __VA_ARGS__ static void sum_wide(DType dtype, std::span<const Addend> addends, i32 columns,              \
                                     std::byte* out) {                                                       \
      sum_widened(dtype, addends, columns, out);                                                             \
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
    __VA_ARGS__ static void sum_fp8(std::span<const Addend> biases, std::span<const Addend> terms,           \
                                    const Panel& row, bool widens, std::byte* out) {                         \
      sum_fp8_rows(biases, terms, row, widens, out);                                                         \
    }                                                                                                        \
    static RowMath named(const char* name) {                                                                 \
      return {name,                                                                                          \
              {copy<CachedStore>, sum<CachedStore>, sum_wide},                                               \
              {copy<NonTemporal>, sum<NonTemporal>, sum_wide},                                               \
              cast,                                                                                          \
              encode_log,                                                                                    \
              sum_log,                                                                                       \
              sum_fp8};                                                                                      \
    }                                                                                                        \
  }

FERRY_ROW_MATH(Portable, PortableNonTemporalStore, );
#ifdef __x86_64__
FERRY_ROW_MATH(Avx2, NonTemporalBy32, [[gnu::target("avx2,fma")]]);
FERRY_ROW_MATH(Avx512, NonTemporalBy64, [[gnu::target("avx512f,avx512bw,avx512vl,fma")]]);
#endif
#undef FERRY_ROW_MATH

}  // namespace

std::span<const RowMath> RowMath::runnable_here() {
  static const std::vector<RowMath> kSets = [] {
    std::vector<RowMath> sets;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      sets.push_back(Avx512::named("avx512"));
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(Avx2::named("avx2"));
#endif
    sets.push_back(Portable::named("portable"));
    return sets;
  }();
  return kSets;
}

const RowMath& RowMath::choose() {
  const auto wanted = env_text("FERRY_CPU_ISA");
  std::string names;
  for (const RowMath& math : runnable_here()) {
    if (!wanted || *wanted == math.instruction_set) return math;
    names += str_cat(names.empty() ? "" : ", ", math.instruction_set);
  }
  throw InvalidValue(str_cat("FERRY_CPU_ISA is \"", wanted.value_or(""),
                             "\"; unset it, or use one that runs here: ", names));
}

}  // namespace ferry::cpu

const char* ferry::cpu_instruction_set() { return cpu::RowMath::choose().instruction_set; }
