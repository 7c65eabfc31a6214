#pragma once

#include "device/cuda/fp8_terms.cuh"
#include "device/cuda/lane_sum.cuh"
#include "device/cuda/link_model.cuh"
#include "device/cuda/sum_store.cuh"
#include "ops/moe/steps.h"

namespace ferry::gpu {

// The type of the rows that a combine is given, whose terms travel as `Format`.
template <class Format>
using GivenFormat = std::conditional_t<std::is_same_v<Format, Fp8Terms>, BFloat16, Format>;

// A lane's term of a token, as it travels. Its row is aligned, or null.
struct LaneRow {
  const std::byte* row;
  float weight;
  bool is_over_link;
};

namespace detail {

template <class Format>
__device__ __noinline__ uint4 bias_vector(const Matrix& bias, i32 token, i32 column) {
  using Element = typename Format::Element;
  const std::byte* first = bias.at(token, column);
  if (bias.column_stride == sizeof(Element) && low_bits(first) % 16 == 0)
    return *reinterpret_cast<const uint4*>(first);
  uint4 vector;
#pragma unroll
  for (i32 i = 0; i < Values<Format>::kCount; ++i)
    reinterpret_cast<Element*>(&vector)[i] =
        *reinterpret_cast<const Element*>(first + i * bias.column_stride);
  return vector;
}

}  // namespace detail

// A warp makes a token's result in its registers, from column `begin` to `end`, which are whole vectors. The
// first `terms` lanes have the terms.
template <class Format>
__device__ __forceinline__ void sum_in_registers(const CombineStep& step, i32 token, i32 begin, i32 end,
                                                 const LaneRow& own, i32 terms) {
  using Given = GivenFormat<Format>;
  constexpr i32 kCount = Values<Given>::kCount;
  constexpr i32 kSize = sizeof(typename Given::Element);
  const CachePolicy policy = CachePolicy::of(L2Policy::kEvictFirst);
  for_range(begin, end, kCount * kWarpLanes, [&](i32 first) {
    const i32 column = first + kCount * this_lane();
    const i32 loaded = min(column, end - kCount);
    Values<Given> total;
    for_range(0, step.num_biases, 1, [&](i32 bias) {
      total.add_scaled(detail::bias_vector<Given>(step.biases[bias], token, loaded), 1.0F);
    });
    if constexpr (std::is_same_v<Format, Fp8Terms>) {
      add_lane_fp8_rows(total, own.row, step.format.whole().scale_offset(), own.weight, terms, loaded);
    } else {
      add_lane_rows(total, own.row, own.weight, terms, loaded * kSize, policy);
    }
    link_model::round_trip(own.is_over_link);
    store_sums(total, step.out.at(token, 0), column * kSize, (end - column) * kSize, step.widens, policy);
  });
}

}  // namespace ferry::gpu
