#pragma once

#include "ops/moe/compat/side_values.h"
#include "ops/moe/term_groups.cuh"

// The kinds of combine kernel, and the side values that some of them carry.
namespace ferry::gpu {

// What a kernel has code for. Whatever it has costs registers, and a spill goes all the way to L2.
enum class Extras { kNone, kSideByRank, kSideByExpert, kSideBySlot, kAll };

inline Extras extras_of(const CombineStep& step) {
  if (step.node_ranks != 0) return Extras::kAll;
  if (step.route.by_slot) return Extras::kSideBySlot;
  if (step.side.width == 0) return Extras::kNone;
  return step.route.by_expert() ? Extras::kSideByExpert : Extras::kSideByRank;
}

// By a warp. Inlined, it would make the senders spill.
__device__ inline __noinline__ void stage_side(const CombineStep& step, i32 index, std::byte* buffer) {
  if (this_lane() < step.side.width)
    stage_word(buffer + step.side.offset + 4 * this_lane(), side_place(step, index, this_lane()));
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

// Lane i has term i, which lies at `image`. The whole thread group waits for this, so the usual kernels leave
// out the sums by node. Inlined, it would make the rows' sums spill.
template <Extras kExtras>
__device__ __noinline__ void sum_side(const CombineStep& step, const PeerView* peers, i32 token, i32 count,
                                      Term term, const std::byte* image) {
  const float* values = term.rank < 0 ? nullptr : side_values_of(step, term, peers[term.rank], image);
  sum_side_values(step, token, count, term.rank, values,
                  [&](i32 /*lane*/, i32 rank) { return kExtras == Extras::kAll ? step.node_of(rank) : 0; });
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
