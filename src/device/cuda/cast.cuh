#pragma once

#include <cuda_fp8.h>

#include "device/addend.h"
#include "device/casts.h"
#include "device/cuda/formats.cuh"
#include "device/cuda/memory.cuh"

namespace ferry::gpu {

// A warp casts a row in grains, and each lane has this many neighbouring values of a grain.
inline constexpr i32 kLaneValues = 16;
inline constexpr i32 kGrainValues = kLaneValues * kWarpLanes;

// One lane's part of a grain that has been cast. Positions count from the start of the panel.
struct Grain {
  uint4 bytes;
  u32 word;
  i32 first_byte;  // these are negative if the lane has nothing of the kind to write
  i32 word_number;

  // A panel's buffer has room for a whole vector at its end.
  __device__ void store(std::byte* values, std::byte* scales, bool two_to_a_byte) const {
    if (first_byte >= 0 && two_to_a_byte) *reinterpret_cast<uint2*>(values + first_byte) = {bytes.x, bytes.y};
    if (first_byte >= 0 && !two_to_a_byte) *reinterpret_cast<uint4*>(values + first_byte) = bytes;
    if (word_number >= 0) reinterpret_cast<u32*>(scales)[word_number] = word;
  }
};

namespace detail {

// A lane's values as they lie in memory, so that their loads can be in flight while the last grain is cast.
struct RawValues {
  uint4 vectors[4] = {};

  // Values past `columns` are zero.
  __device__ static RawValues load(const Addend& row, i32 first, i32 columns, i32 element_bytes) {
    RawValues raw;
    const std::byte* from = row.data + i64{first} * row.stride;
    if (first + kLaneValues <= columns && row.stride == element_bytes && low_bits(from) % 16 == 0) {
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        if (i < element_bytes) raw.vectors[i] = reinterpret_cast<const uint4*>(from)[i];
      }
    } else if (first < columns) {
      raw = gather(from, row.stride, columns - first, element_bytes);
    }
    return raw;
  }

  __device__ void widen(DType dtype, float* values) const {
    with_format(dtype, [&]<class Format>(Format) {
      constexpr i32 kCount = Values<Format>::kCount;
#pragma unroll
      for (i32 i = 0; i < kLaneValues / kCount; ++i) {
        const auto some = Values<Format>::of(vectors[i]);
#pragma unroll
        for (i32 j = 0; j < kCount; ++j) values[i * kCount + j] = some.at[j];
      }
    });
  }

 private:
  __device__ __noinline__ static RawValues gather(const std::byte* from, i64 stride, i32 count,
                                                  i32 element_bytes) {
    // Shifts each value in from the top, because an index that is not constant would send these to memory.
    u32 words[kLaneValues] = {};
#pragma unroll 1
    for (i32 word = 0; word < kLaneValues; ++word) {
      const i32 at = element_bytes == 4 ? word : 2 * word;
      const auto half = [&](i32 i) -> u32 {
        return i < min(count, kLaneValues) ? *reinterpret_cast<const u16*>(from + i * stride) : 0;
      };
#pragma unroll
      for (i32 i = 0; i + 1 < kLaneValues; ++i) words[i] = words[i + 1];
      words[kLaneValues - 1] = element_bytes == 2 ? half(at) | (half(at + 1) << 16)
                               : at < count       ? *reinterpret_cast<const u32*>(from + at * stride)
                                                  : 0;
    }
    RawValues raw;
#pragma unroll
    for (i32 i = 0; i < 4; ++i)
      raw.vectors[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    return raw;
  }
};

__device__ __forceinline__ u32 to_e4m3x4(const float* values, float multiplier) {
  const auto pair = [&](i32 at) -> u32 {
    return __nv_cvt_float2_to_fp8x2(
        {__fmul_rn(values[at], multiplier), __fmul_rn(values[at + 1], multiplier)}, __NV_SATFINITE,
        __NV_E4M3);
  };
  return pair(0) | (pair(2) << 16);
}

__device__ __forceinline__ u32 to_e2m1x8(const float* values, float multiplier) {
  u32 word = 0;
#pragma unroll
  for (i32 i = 0; i < 8; ++i) word |= to_e2m1(__fmul_rn(values[i], multiplier)) << (4 * i);
  return word;
}

// Each fills `bytes` and returns the stored scale of the lane's group.
__device__ __forceinline__ u32 cast_to_fp8(const float* values, Cast cast, uint4& bytes) {
  float largest = 0.0F;
#pragma unroll
  for (i32 i = 0; i < kLaneValues; ++i) largest = fmaxf(largest, fabsf(values[i]));  // skips NaN
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  if (cast != Cast::kMxFp8) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 4));
  }
  const GroupScale scale = GroupScale::for_fp8(largest, cast);
  bytes = {to_e4m3x4(values, scale.multiplier), to_e4m3x4(values + 4, scale.multiplier),
           to_e4m3x4(values + 8, scale.multiplier), to_e4m3x4(values + 12, scale.multiplier)};
  return scale.stored;
}

__device__ __forceinline__ u32 cast_to_fp4(const float* values, float global, uint4& bytes) {
  u32 largest = 0;  // magnitudes order like their bits, with NaN on top
#pragma unroll
  for (i32 i = 0; i < kLaneValues; ++i) largest = max(largest, __float_as_uint(values[i]) & 0x7FFFFFFFU);
  const float wanted = GroupScale::wanted_for_fp4(__uint_as_float(largest), global);
  const GroupScale scale =
      GroupScale::for_fp4(__nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3), global);
  bytes = {to_e2m1x8(values, scale.multiplier), to_e2m1x8(values + 8, scale.multiplier), 0, 0};
  return scale.stored;
}

// `first` is the lane's first value, of the panel's `columns`. `stored` is its group's scale.
__device__ __forceinline__ Grain place_grain(uint4 bytes, u32 stored, i32 first, i32 columns,
                                             CastShape shape) {
  const i32 group_shift = __ffs(shape.group) - 1;
  const i32 byte_shift = shape.values_per_byte - 1;
  Grain grain{bytes, stored};
  if (shape.groups_per_word > 1) {
    const i32 group_lanes = shape.group / kLaneValues;
    const bool in_row = (first >> group_shift << group_shift) < columns;
    grain.word = in_row ? grain.word << ((first >> group_shift) % 4 * 8) : 0;
    grain.word |= __shfl_xor_sync(kAllLanes, grain.word, group_lanes);
    grain.word |= __shfl_xor_sync(kAllLanes, grain.word, 2 * group_lanes);
  }
  const i32 word_shift = __ffs(shape.values_per_word()) - 1;
  grain.word_number =
      first < columns && (first & (shape.values_per_word() - 1)) == 0 ? first >> word_shift : -1;
  grain.first_byte = first < columns ? first >> byte_shift : -1;
  return grain;
}

__device__ __forceinline__ Grain cast_grain(const float* values, i32 first, i32 columns, Cast cast,
                                            float global) {
  uint4 bytes;
  const u32 stored =
      cast == Cast::kNvFp4 ? cast_to_fp4(values, global, bytes) : cast_to_fp8(values, cast, bytes);
  return place_grain(bytes, stored, first, columns, CastShape::of(cast));
}

// The same in far fewer instructions, for the casts to FP8 whose groups are the largest.
__device__ __forceinline__ Grain cast_grain_to_fp8(const float* values, i32 first, i32 columns, Cast cast) {
  __builtin_assume(cast != Cast::kMxFp8);
  uint4 bytes;
  const u32 stored = cast_to_fp8(values, cast, bytes);
  return cast == Cast::kFp8Ue8m0 ? place_grain(bytes, stored, first, columns, CastShape::of(Cast::kFp8Ue8m0))
                                 : place_grain(bytes, stored, first, columns, CastShape::of(Cast::kFp8));
}

}  // namespace detail

// A warp starts the values on their way into L2.
__device__ __forceinline__ void prefetch(const InputPanel& input) {
  if (input.row.stride != input.element_bytes) return;
  for_range(this_lane() * kLineBytes, input.columns * input.element_bytes, kWarpLanes * kLineBytes,
            [&](i32 at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(input.row.data + at)); });
}

// A warp casts a panel, and calls `use` with each grain.
template <class Use>
__device__ __forceinline__ void cast_grains(const CastSpec& spec, const DType& dtype, const InputPanel& input,
                                            Use use) {
  const float global = spec.global();
  i32 first = this_lane() * kLaneValues;
  auto raw = detail::RawValues::load(input.row, first, input.columns, input.element_bytes);
#pragma unroll 1
  for (i32 done = 0; done < input.columns; done += kGrainValues, first += kGrainValues) {
    float values[kLaneValues];
    raw.widen(dtype, values);
    raw = detail::RawValues::load(input.row, first + kGrainValues, input.columns, input.element_bytes);
    use(detail::cast_grain(values, first, input.columns, spec.cast, global));
  }
}

// The same, into its buffer.
__device__ __forceinline__ void cast_panel(const CastSpec& spec, const DType& dtype, const InputPanel& input,
                                           std::byte* out, std::byte* scales) {
  cast_grains(spec, dtype, input,
              [&](const Grain& grain) { grain.store(out, scales, spec.cast == Cast::kNvFp4); });
}

}  // namespace ferry::gpu
