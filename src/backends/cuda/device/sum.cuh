#pragma once

#include "backends/cuda/device/formats.cuh"
#include "backends/cuda/device/memory.cuh"
#include "protocol/peer_view.h"

namespace ferry::gpu {

// A sum of rows. It starts at +0, does one FP32 fused multiply-add for each addend in order, and rounds once,
// so its bits depend neither on when rows arrive nor on how threads share the columns.
struct RowSum {
  Addend addends[kMaxAddends];
  std::byte* out;  // global or shared
  i32 count;
  i32 columns;
};

struct SumPolicies {
  CachePolicy loads;
  CachePolicy stores;
};

namespace detail {

// Keeps `kRows` times `kVectors` loads in flight for each thread. Takes more than `kRows` addends only if
// `kVectors` is 1, because otherwise the sums would not fit in registers beside the loads.
template <class Format, i32 kRows, i32 kVectors>
__device__ __forceinline__ void sum_vectors(const Team& team, const RowSum& sum, i32 bytes,
                                            SumPolicies policies) {
  const i32 count = sum.count;
  const i32 step = 16 * team.size;
#pragma unroll 1
  for (i32 first = 16 * team.index; first < bytes; first += kVectors * step) {
    Values<Format> totals[kVectors];
    i32 done = 0;
    do {
      uint4 loaded[kVectors][kRows] = {};
#pragma unroll
      for (i32 row = 0; row < kRows; ++row) {
        if (done + row >= count) break;
        const std::byte* data = sum.addends[done + row].data + first;
#pragma unroll
        for (i32 v = 0; v < kVectors; ++v) {
          if (first + v * step < bytes) loaded[v][row] = load_vector(data + v * step, policies.loads);
        }
      }
#pragma unroll
      for (i32 v = 0; v < kVectors; ++v) {
        if (first + v * step >= bytes) break;
#pragma unroll
        for (i32 row = 0; row < kRows; ++row) {
          if (done + row >= count) break;
          totals[v].add_scaled(loaded[v][row], sum.addends[done + row].weight);
        }
        if (kVectors == 1 && done + kRows < count) break;
        std::byte* out = sum.out + first + v * step;
        if (__isShared(out)) {
          *reinterpret_cast<uint4*>(out) = totals[v].packed();
        } else {
          store_vector(out, totals[v].packed(), policies.stores);
        }
      }
      done += kRows;
    } while (kVectors == 1 && done < count);
  }
}

template <class Format>
__device__ __forceinline__ void sum_elements(const Team& team, const RowSum& sum, i32 first_column) {
  using Element = typename Format::Element;
#pragma unroll 1
  for (i32 column = first_column + team.index; column < sum.columns; column += team.size) {
    float total = 0.0F;
    for (i32 row = 0; row < sum.count; ++row) {
      const Addend& addend = sum.addends[row];
      total =
          __fmaf_rn(load_element<Format>(addend.data + i64{column} * addend.stride), addend.weight, total);
    }
    reinterpret_cast<Element*>(sum.out)[column] = static_cast<Element>(total);
  }
}

}  // namespace detail

// `team` is one or more whole warps, and `sum` is in shared memory.
template <class Format>
__device__ __forceinline__ void sum_rows(const Team& team, const RowSum& sum, SumPolicies policies) {
  constexpr i32 kElementBytes = sizeof(typename Format::Element);
  bool aligned = low_bits(sum.out) % 16 == 0;
  for (i32 row = this_lane(); row < sum.count; row += kWarpLanes) {
    aligned &= low_bits(sum.addends[row].data) % 16 == 0 && sum.addends[row].stride == kElementBytes;
  }
  const i32 bytes = __all_sync(kAllLanes, aligned) ? sum.columns * kElementBytes / 16 * 16 : 0;
  if (sum.count <= 2) {
    detail::sum_vectors<Format, 2, 4>(team, sum, bytes, policies);
  } else if (sum.count <= 4) {
    detail::sum_vectors<Format, 4, 2>(team, sum, bytes, policies);
  } else {
    detail::sum_vectors<Format, 8, 1>(team, sum, bytes, policies);
  }
  detail::sum_elements<Format>(team, sum, bytes / kElementBytes);
}

}  // namespace ferry::gpu
