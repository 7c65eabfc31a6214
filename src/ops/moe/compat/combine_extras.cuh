#pragma once

#include "ops/moe/compat/side_values.h"
#include "ops/moe/term_groups.cuh"

// The side values that a combine through the rings may carry.
namespace ferry::gpu {

// Lane k gets column k of what goes home beside an arrival's term.
__device__ inline __noinline__ float load_side_value(const CombineStep& step, i32 index) {
  const float* place = this_lane() < step.side.width ? side_place(step, index, this_lane()) : nullptr;
  return place == nullptr ? 0.0F : *place;
}

// By a warp whose lane i has the rank of term i, its `values` (null if it has none) and its `node`. Lane k
// makes column k.
__device__ __forceinline__ void sum_side_values(const CombineStep& step, i32 token, i32 count, i32 rank,
                                                const float* values, auto node_in_lane) {
  constexpr i32 kBatch = 8;  // loads in flight
  const i32 width = step.side.width;
  const i32 column = min(this_lane(), width - 1);
  const auto load = [&](i32 lane) {
    const float* from = pointer_in_lane(values, lane);
    return from == nullptr ? 0.0F : __ldcg(from + column);
  };
  const bool from_owners = step.side.from_owners;
  const i32 owner = from_owners ? step.route.seats[step.route.slot_at(token, column)].rank : -1;
  float owners = 0.0F;
  SideSum sum;
  for_range(0, count, kBatch, [&](i32 first) {
    float batch[kBatch];
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) batch[i] = load(first + i);
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      const i32 its_rank = __shfl_sync(kAllLanes, rank, first + i);
      owners = its_rank == owner ? batch[i] : owners;
      sum.add(node_in_lane(first + i, its_rank), batch[i]);
    }
  });
  const float total = from_owners ? owners : sum.total();
  if (this_lane() < width) step.side.out[i64{token} * width + this_lane()] = total;
}

// Lane i has term i, which lies at `image`.
__device__ inline __noinline__ void sum_side(const CombineStep& step, const PeerView* peers, i32 token,
                                             i32 count, Term term, const std::byte* image) {
  const float* values = term.rank < 0 ? nullptr : side_values_of(step, term, peers[term.rank], image);
  sum_side_values(step, token, count, term.rank, values,
                  [&](i32 /*lane*/, i32 rank) { return step.node_of(rank); });
}

// The same across nodes, where a gateway leaves the values of a merged group with its last term.
__device__ inline __noinline__ void sum_grouped_side(const CombineStep& step, const PeerView* peers,
                                                     i32 token, i32 count, Term term, GroupedTerm grouped,
                                                     const std::byte* image) {
  const i32 last = last_bit(grouped.group);
  const auto* merged = reinterpret_cast<const float*>(pointer_in_lane(image, last) + step.side.offset);
  const float* values = term.rank < 0          ? nullptr
                        : !grouped.is_merged() ? side_values_of(step, term, peers[term.rank], image)
                        : step.side.from_owners || grouped.ends_group() ? merged
                                                                        : nullptr;
  sum_side_values(step, token, count, term.rank, values,
                  [&](i32 lane, i32 /*rank*/) { return __shfl_sync(kAllLanes, last, lane); });
}

}  // namespace ferry::gpu
