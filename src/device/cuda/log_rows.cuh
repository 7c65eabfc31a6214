#pragma once

#include "device/cuda/formats.cuh"
#include "device/cuda/memory.cuh"
#include "device/log_format.h"

// Rows in the log format. Each lane has eight neighbouring values, so half a warp has a group.
namespace ferry::gpu {

// Selects the slot combine that uses these.
struct LogBFloat16 : BFloat16 {};

namespace detail {

inline constexpr i32 kLogLaneValues = 8;
inline constexpr i32 kLogWarpValues = kLogLaneValues * kWarpLanes;

// Where the values from `column` on lie in a row's slot.
struct LogPlace {
  std::byte* plain;
  std::byte* low_bytes;
  std::byte* high_bits;
  u32* word;

  __device__ static LogPlace of(std::byte* slot, const RowFormat& format, u32 column) {
    std::byte* group = slot + column / kLogGroup * kLogGroup * 2;
    const u32 within = column % kLogGroup;
    return {group + 2 * within, group + within, group + kLogGroup + within / 4,
            reinterpret_cast<u32*>(slot + format.whole().scale_offset()) + column / kLogGroup};
  }
};

__device__ __forceinline__ u32 range_word(uint4 vector) {
  constexpr u32 kMagnitudes = 0x7FFF7FFFU;
  const uint4 pairs{vector.x & kMagnitudes, vector.y & kMagnitudes, vector.z & kMagnitudes,
                    vector.w & kMagnitudes};
  const u32 least = __vminu2(__vminu2(pairs.x, pairs.y), __vminu2(pairs.z, pairs.w));
  const u32 largest = __vmaxu2(__vmaxu2(pairs.x, pairs.y), __vmaxu2(pairs.z, pairs.w));
  const u32 group = this_lane() < kWarpLanes / 2 ? 0xFFFFU : 0xFFFF0000U;
  return LogRange::word_of(__reduce_min_sync(group, min(least >> 16, least & 0xFFFFU)),
                           __reduce_max_sync(group, max(largest >> 16, largest & 0xFFFFU)));
}

__device__ __forceinline__ void store_codes(uint4 vector, u32 word, const LogPlace& to) {
  const LogRange range(word);
  const float per_octave = range.steps_per_octave();
  const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
  u64 low = 0;
  u32 high = 0;
#pragma unroll
  for (i32 i = 0; i < kLogLaneValues; ++i) {
    const u32 code = range.encode((pairs[i / 2] >> (i % 2 * 16)) & 0xFFFFU, per_octave);
    low |= u64{code & 0xFFU} << (8 * i);
    high |= code >> 8 << (2 * i);
  }
  *reinterpret_cast<u64*>(to.low_bytes) = low;
  *reinterpret_cast<u16*>(to.high_bits) = static_cast<u16>(high);
}

// One lane's values in both forms, since waiting to learn which one holds would take longer.
struct LogValues {
  uint4 plain;
  u64 low;
  u32 high;
  u32 word;

  __device__ void load(const LogPlace& from) {
    plain = __ldcg(reinterpret_cast<const uint4*>(from.plain));
    low = __ldcg(reinterpret_cast<const u64*>(from.low_bytes));
    high = __ldcg(reinterpret_cast<const u16*>(from.high_bits));
    word = __ldcg(from.word);
  }

  __device__ void add_to(Values<BFloat16>& total, float weight) const {
    if (word == 0) return total.add_scaled(plain, weight);
    const LogRange range(word);
#pragma unroll
    for (i32 i = 0; i < kLogLaneValues; ++i) {
      const u32 code = (static_cast<u32>(low >> (8 * i)) & 0xFFU) | ((high >> (2 * i)) & 3U) << 8;
      total.at[i] = __fmaf_rn(range.decode(code), weight, total.at[i]);
    }
  }
};

}  // namespace detail

// By a warp. `row` starts on 16 bytes.
__device__ inline void encode_log_row(const std::byte* row, const RowFormat& format, std::byte* slot) {
  constexpr i32 kMostVectors = 2 * kLeastLogBlock / detail::kLogWarpValues;
  const i32 block = log_block_of(format.hidden);
  for_range(128 * this_lane(), 2 * format.hidden, 128 * kWarpLanes,
            [&](i32 at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(row + at)); });
  for_range(detail::kLogLaneValues * this_lane(), format.hidden, block, [&](i32 first) {
    // A short block's vectors are simply taken twice.
    const auto column = [&](i32 i) { return first + (i * detail::kLogWarpValues & (block - 1)); };
    uint4 vectors[kMostVectors];
    u32 words[kMostVectors];
    bool encodes = true;
#pragma unroll
    for (i32 i = 0; i < kMostVectors; ++i)
      vectors[i] = __ldcg(reinterpret_cast<const uint4*>(row + 2 * column(i)));
#pragma unroll
    for (i32 i = 0; i < kMostVectors; ++i) {
      words[i] = detail::range_word(vectors[i]);
      encodes &= words[i] != 0;
    }
    encodes = __all_sync(kAllLanes, encodes);
#pragma unroll
    for (i32 i = 0; i < kMostVectors; ++i) {
      if (i * detail::kLogWarpValues >= block) break;
      const auto to = detail::LogPlace::of(slot, format, column(i));
      if (column(i) % kLogGroup == 0) *to.word = encodes ? words[i] : 0;
      if (encodes) {
        detail::store_codes(vectors[i], words[i], to);
      } else {
        *reinterpret_cast<uint4*>(to.plain) = vectors[i];
      }
    }
  });
}

// By a warp. Sums `range` of the rows in the lanes' slots, in lane order. A lane with no row has a null slot.
__device__ inline void sum_log_rows(std::byte* slot, float weight, const RowFormat& format,
                                    const Panel& range, std::byte* out_row) {
  constexpr i32 kBatch = 4;  // rows whose loads are in flight
  const i32 end = range.first_column + range.columns;
  for_range(range.first_column, end, detail::kLogWarpValues, [&](i32 first) {
    const i32 column = first + detail::kLogLaneValues * this_lane();
    Values<BFloat16> total;
    for (u32 lanes = __ballot_sync(kAllLanes, slot != nullptr); lanes != 0;) {
      detail::LogValues batch[kBatch];
      u32 loading = lanes;
#pragma unroll
      for (detail::LogValues& values : batch) {
        const i32 lane = __ffs(static_cast<i32>(loading == 0 ? lanes : loading)) - 1;
        values.load(detail::LogPlace::of(pointer_in_lane(slot, lane), format,
                                         min(column, end - detail::kLogLaneValues)));
        loading &= loading - 1;
      }
#pragma unroll
      for (const detail::LogValues& values : batch) {
        if (lanes == 0) break;
        values.add_to(total, __shfl_sync(kAllLanes, weight, __ffs(static_cast<i32>(lanes)) - 1));
        lanes &= lanes - 1;
      }
    }
    if (column < end) *reinterpret_cast<uint4*>(out_row + 2 * column) = total.packed();
  });
}

}  // namespace ferry::gpu
