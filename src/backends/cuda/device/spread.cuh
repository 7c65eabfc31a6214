#pragma once

#include "backends/cuda/device/memory.cuh"
#include "protocol/peer_view.h"

// Copies through registers, which cost less time than bulk copies when each warp has few of them to make.
namespace ferry::gpu {

// The bytes that a warp keeps in flight.
inline constexpr i32 kSpreadVectors = 8;
inline constexpr i32 kSpreadBytes = kSpreadVectors * 16 * kWarpLanes;

template <class T>
__device__ __forceinline__ T* pointer_in_lane(T* pointer, i32 lane) {
  return reinterpret_cast<T*>(
      __shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));  // NOLINT(performance-no-int-to-ptr)
}

__device__ __forceinline__ RowPlace place_in_lane(const RowPlace& place, i32 lane) {
  return {pointer_in_lane(place.values, lane), pointer_in_lane(place.scales, lane),
          __shfl_sync(kAllLanes, place.scale_stride, lane)};
}

// Where a panel of the row starts.
__device__ __forceinline__ RowPlace at_panel(const RowPlace& row, const Panel& panel, i32 element_bytes) {
  if (row.values == nullptr) return {};
  return {row.values + panel.first_column * element_bytes, row.scales + panel.first_word * row.scale_stride,
          row.scale_stride};
}

// A warp reads `columns` values once, and writes them to the `to` of every lane where that is not null.
__device__ __forceinline__ void spread_values(const Addend& from, i32 columns, i32 element_bytes,
                                              std::byte* to, CachePolicy loads, CachePolicy stores) {
  const i32 bytes = columns * element_bytes;
  const bool dense = from.stride == element_bytes;
  if (!__all_sync(kAllLanes, dense && (low_bits(from.data) | low_bits(to) | bytes) % 16 == 0)) {
    return for_each_lane(to != nullptr, [&](i32 lane) {
      copy_elements(pointer_in_lane(to, lane), from.data, columns, element_bytes, from.stride);
    });
  }
#pragma unroll 1
  for (i32 done = 0; done < bytes; done += kSpreadBytes) {
    const i32 first = done + 16 * this_lane();
    uint4 batch[kSpreadVectors] = {};
#pragma unroll
    for (i32 i = 0; i < kSpreadVectors; ++i) {
      if (first + i * 16 * kWarpLanes < bytes)
        batch[i] = load_vector(from.data + first + i * 16 * kWarpLanes, loads);
    }
    for_each_lane(to != nullptr, [&](i32 lane) {
      std::byte* start = pointer_in_lane(to, lane) + first;
#pragma unroll
      for (i32 i = 0; i < kSpreadVectors; ++i) {
        if (first + i * 16 * kWarpLanes < bytes) store_vector(start + i * 16 * kWarpLanes, batch[i], stores);
      }
    });
  }
}

// The same for a panel with its scales. All of the places are at the panel's start.
__device__ __forceinline__ void spread_panel(const Addend& values, const std::byte* scales, i64 scale_stride,
                                             const Panel& panel, i32 element_bytes, const RowPlace& to,
                                             CachePolicy loads, CachePolicy stores) {
  const auto load_word = [&](i32 word) {
    return word < panel.words ? *reinterpret_cast<const u32*>(scales + word * scale_stride) : 0;
  };
  u32 held = load_word(this_lane());
  spread_values(values, panel.columns, element_bytes, to.values, loads, stores);
#pragma unroll 1
  for (i32 done = 0; done < panel.words; done += kWarpLanes) {
    const i32 word = done + this_lane();
    for_each_lane(to.values != nullptr, [&](i32 lane) {
      const RowPlace place = place_in_lane(to, lane);
      if (word < panel.words) *reinterpret_cast<u32*>(place.scales + word * place.scale_stride) = held;
    });
    held = load_word(word + kWarpLanes);
  }
}

}  // namespace ferry::gpu
