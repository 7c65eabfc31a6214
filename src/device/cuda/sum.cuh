#pragma once

#include "device/addend.h"
#include "device/cuda/formats.cuh"
#include "device/cuda/memory.cuh"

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

// Takes each thread's (vector, addend) pairs as one stream, so that the same few instructions keep `kBatch`
// loads in flight however many addends there are.
template <class Format, i32 kBatch>
__device__ __forceinline__ void sum_vectors(const ThreadGroup& threads, const RowSum& sum, i32 bytes,
                                            CachePolicy policy) {
  const Addend* const end = sum.addends + sum.count;
  const i32 step = 16 * threads.size;
  const Addend* loading = sum.addends;
  const Addend* adding = loading;
  i32 load_at = 16 * threads.index;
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
    for (i32 i = 0; i < kBatch; ++i) {
      total.add_scaled(loaded[i], i == 0 ? after_loads(adding->weight, loaded, at) : adding->weight);
      if (++adding != end) continue;
      *reinterpret_cast<uint4*>(sum.out + at) = total.packed();
      at += step;
      if (at >= bytes) return;
      total = {};
      adding = sum.addends;
    }
  }
}

template <class Format>
__device__ __noinline__ void sum_elements(ThreadGroup threads, const RowSum& sum, i32 first_column) {
  using Element = typename Format::Element;
  for_range(first_column + threads.index, sum.columns, threads.size, [&](i32 column) {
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

// The bytes at the start of the rows that can be moved as vectors. By a warp.
template <class Format>
__device__ __forceinline__ i32 vector_bytes(const RowSum& sum) {
  constexpr i32 kElementBytes = sizeof(typename Format::Element);
  bool aligned = low_bits(sum.out) % 16 == 0;
  for_range(this_lane(), sum.count, kWarpLanes, [&](i32 row) {
    aligned &= low_bits(sum.addends[row].data) % 16 == 0 && sum.addends[row].stride == kElementBytes;
  });
  return __all_sync(kAllLanes, aligned) ? sum.columns * kElementBytes & ~15 : 0;
}

// `threads` is one or more whole warps, and `sum` is in shared memory.
template <class Format, i32 kBatch = 8>
__device__ __forceinline__ void sum_rows(const ThreadGroup& threads, const RowSum& sum, CachePolicy loads) {
  constexpr i32 kElementBytes = sizeof(typename Format::Element);
  const i32 bytes = vector_bytes<Format>(sum);
  if (sum.count > 0) {
    detail::sum_vectors<Format, kBatch>(threads, sum, bytes, loads);
  } else {
    for_range(16 * threads.index, bytes, 16 * threads.size,
              [&](i32 at) { *reinterpret_cast<uint4*>(sum.out + at) = {}; });
  }
  if (bytes < sum.columns * kElementBytes) detail::sum_elements<Format>(threads, sum, bytes / kElementBytes);
}

}  // namespace ferry::gpu
