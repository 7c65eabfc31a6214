#pragma once

#include <cfenv>
#include <span>

#include "device/addend.h"
#include "device/casts.h"

namespace ferry::cpu {

// Callers may have turned on flush-to-zero, which would change the bits of sums.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  IeeeArithmetic(const IeeeArithmetic&) = delete;
  IeeeArithmetic& operator=(const IeeeArithmetic&) = delete;
  ~IeeeArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

struct RowWriter {
  // `cached_out`, unless it is null, is one more place, which is never non-temporal.
  void (*copy)(std::span<std::byte* const> outs, std::byte* cached_out, const std::byte* in, i64 bytes);

  // Starts at +0, does one FP32 fused multiply-add for each addend in order, and rounds once.
  void (*sum)(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out);

  // The same for 16-bit rows, with an FP32 result that is not rounded.
  void (*sum_wide)(DType dtype, std::span<const Addend> addends, i32 columns, std::byte* out);
};

// The arithmetic on rows, compiled once for each instruction set. All sets give the same bits.
struct RowMath {
  const char* instruction_set;
  RowWriter cached;
  RowWriter non_temporal;  // for large steps, whose rows would not stay in the caches

  void (*cast)(DType dtype, const Addend& row, i32 columns, const CastSpec& spec, std::byte* values,
               std::byte* scales);

  void (*encode_log)(const std::byte* row, const RowFormat& format, std::byte* slot);
  void (*sum_log)(std::span<const Addend> slots, const RowFormat& format, std::byte* out);

  // Of bfloat16 biases, and then of whole FP8 rows, each with its scales after it. A term's weight is
  // multiplied by its scale first. The result is bfloat16, or FP32 if `widens`.
  void (*sum_fp8)(std::span<const Addend> biases, std::span<const Addend> terms, const Panel& row,
                  bool widens, std::byte* out);

  // Best first.
  static std::span<const RowMath> runnable_here();

  // The best that this processor runs, or the one that FERRY_CPU_ISA names.
  static const RowMath& choose();
};

}  // namespace ferry::cpu
