#pragma once

#include "backends/cuda/device/formats.cuh"
#include "backends/cuda/device/memory.cuh"
#include "protocol/peer_view.h"

namespace ferry::gpu {

// A sum of rows. It starts at +0, does one FP32 fused multiply-add for each addend in order, and rounds once,
// so its bits depend neither on when rows arrive nor on how threads share the columns.
struct RowSum {
  Addend addends[kMaxAddends];
  std::byte* out;
  i32 count;
  i32 columns;
};

namespace detail {

// Takes each thread's (vector, addend) pairs as one stream, so that the same few instructions keep eight
// loads in flight however many addends there are.
template <class Format, class Store>
__device__ __forceinline__ void sum_vectors(const Team& team, const RowSum& sum, i32 bytes,
                                            CachePolicy policy, Store store) {
  constexpr i32 kBatch = 8;
  const Addend* const end = sum.addends + sum.count;
  const i32 step = 16 * team.size;
  const Addend* loading = sum.addends;
  const Addend* adding = loading;
  i32 load_at = 16 * team.index;
  i32 at = load_at;
  Values<Format> total;
  uint4 loaded[kBatch] = {};
#pragma unroll 1
  while (at < bytes) {
#pragma unroll
    for (uint4& vector : loaded) {
      load_vector_if(load_at < bytes, vector, loading->data + load_at, policy);
      const bool wraps = ++loading == end;
      loading = wraps ? sum.addends : loading;
      load_at += wraps ? step : 0;
    }
#pragma unroll
    for (const uint4& vector : loaded) {
      total.add_scaled(vector, adding->weight);
      if (++adding != end) continue;
      store(sum.out + at, total.packed());
      at += step;
      if (at >= bytes) return;
      total = {};
      adding = sum.addends;
    }
  }
}

template <class Format>
__device__ __noinline__ void sum_elements(Team team, const RowSum& sum, i32 first_column) {
  using Element = typename Format::Element;
  for_range(first_column + team.index, sum.columns, team.size, [&](i32 column) {
    float total = 0.0F;
    for_range(0, sum.count, 1, [&](i32 row) {
      const Addend& addend = sum.addends[row];
      total =
          __fmaf_rn(load_element<Format>(addend.data + i64{column} * addend.stride), addend.weight, total);
    });
    reinterpret_cast<Element*>(sum.out)[column] = static_cast<Element>(total);
  });
}

}  // namespace detail

// `team` is one or more whole warps, and `sum` is in shared memory. `store(address, vector)` writes the
// result.
template <class Format, class Store>
__device__ __forceinline__ void sum_rows(const Team& team, const RowSum& sum, CachePolicy loads,
                                         Store store) {
  constexpr i32 kElementBytes = sizeof(typename Format::Element);
  bool aligned = low_bits(sum.out) % 16 == 0;
  for_range(this_lane(), sum.count, kWarpLanes, [&](i32 row) {
    aligned &= low_bits(sum.addends[row].data) % 16 == 0 && sum.addends[row].stride == kElementBytes;
  });
  const i32 bytes = __all_sync(kAllLanes, aligned) ? sum.columns * kElementBytes & ~15 : 0;
  if (sum.count > 0) {
    detail::sum_vectors<Format>(team, sum, bytes, loads, store);
  } else {
    for_range(16 * team.index, bytes, 16 * team.size, [&](i32 at) { store(sum.out + at, uint4{}); });
  }
  if (bytes < sum.columns * kElementBytes) detail::sum_elements<Format>(team, sum, bytes / kElementBytes);
}

}  // namespace ferry::gpu
