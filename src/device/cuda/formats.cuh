#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/base.h"
#include "ferry/tensor.h"

// How each row type packs into a 32-bit word, and converts to and from FP32.
namespace ferry::gpu {

struct BFloat16 {
  using Element = __nv_bfloat16;
  static constexpr i32 kPerWord = 2;

  __device__ static void unpack(u32 word, float* values) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xFFFF0000U);
  }

  __device__ static u32 pack(const float* values) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const u32&>(pair);
  }
};

struct Float16 {
  using Element = __half;
  static constexpr i32 kPerWord = 2;

  __device__ static void unpack(u32 word, float* values) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    values[0] = pair.x;
    values[1] = pair.y;
  }

  __device__ static u32 pack(const float* values) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const u32&>(pair);
  }
};

struct Float32 {
  using Element = float;
  static constexpr i32 kPerWord = 1;

  __device__ static void unpack(u32 word, float* values) { values[0] = __uint_as_float(word); }
  __device__ static u32 pack(const float* values) { return __float_as_uint(values[0]); }
};

// The FP32 values of one 16-byte vector.
template <class Format>
struct Values {
  static constexpr i32 kCount = 4 * Format::kPerWord;
  float at[kCount] = {};

  __device__ static Values of(uint4 vector) {
    Values values;
    Format::unpack(vector.x, values.at);
    Format::unpack(vector.y, values.at + Format::kPerWord);
    Format::unpack(vector.z, values.at + 2 * Format::kPerWord);
    Format::unpack(vector.w, values.at + 3 * Format::kPerWord);
    return values;
  }

  __device__ void add_scaled(uint4 vector, float weight) {
    const Values terms = of(vector);
#pragma unroll
    for (i32 i = 0; i < kCount; ++i) at[i] = __fmaf_rn(terms.at[i], weight, at[i]);
  }

  [[nodiscard]] __device__ uint4 unrounded(i32 first) const {
    return {__float_as_uint(at[first]), __float_as_uint(at[first + 1]), __float_as_uint(at[first + 2]),
            __float_as_uint(at[first + 3])};
  }

  [[nodiscard]] __device__ uint4 packed() const {
    return {Format::pack(at), Format::pack(at + Format::kPerWord), Format::pack(at + 2 * Format::kPerWord),
            Format::pack(at + 3 * Format::kPerWord)};
  }
};

template <class Format>
__device__ __forceinline__ float load_element(const std::byte* address) {
  return static_cast<float>(*reinterpret_cast<const typename Format::Element*>(address));
}

// Calls `use` with the format of `dtype`, which is one of the three.
template <class Use>
__device__ __forceinline__ void with_format(DType dtype, Use use) {
  if (dtype == DType::kBFloat16) return use(BFloat16{});
  if (dtype == DType::kFloat16) return use(Float16{});
  use(Float32{});
}

}  // namespace ferry::gpu
