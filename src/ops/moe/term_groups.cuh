#pragma once

#include "ops/moe/peer_view.h"
#include "transport/net/nodes.cuh"

namespace ferry::gpu {

// One of a token's terms, in a warp that holds them in the order of their summing. The terms of a group,
// which are summed and rounded first, lie together in the place of the last.
struct GroupedTerm {
  i32 lane;  // that had it before
  i32 rank;
  u32 group;         // the lanes that have its group
  bool summed_away;  // the group lies on one other node, whose gateway can sum it

  // Lane i has the rank of term i, which is negative if there is none.
  __device__ static GroupedTerm of(const CombineStep& step, i32 rank) {
    const Nodes nodes(step.comm);
    const i32 node = rank >= 0 && nodes.are_several() ? nodes.node_of(rank) : -1;
    const i32 key = key_of(step, rank, node);
    const u32 group = __match_any_sync(kAllLanes, key);
    const bool on_one_node = (__match_any_sync(kAllLanes, node) & group) == group;
    const i32 lane = in_all_lanes(__popc(group) == 1) ? this_lane() : lane_before_sorting(group);
    return {lane, __shfl_sync(kAllLanes, rank, lane),
            __match_any_sync(kAllLanes, __shfl_sync(kAllLanes, key, lane)),
            __shfl_sync(kAllLanes, on_one_node && nodes.is_remote(rank) ? 1 : 0, lane) != 0};
  }

  [[nodiscard]] __device__ bool ends_group() const { return last_bit(group) == this_lane(); }

  // True if the group's terms come home as one, in the slot of the last.
  [[nodiscard]] __device__ bool is_merged() const { return summed_away && __popc(group) > 1; }

 private:
  // The same for the lanes of a group.
  __device__ static i32 key_of(const CombineStep& step, i32 rank, i32 node) {
    const i32 alone = kMaxRanks + this_lane();
    if (step.node_ranks == 0) return node >= 0 && step.sums_by_node && !step.route.by_slot ? node : alone;
    const i32 named = rank < 0 ? alone : step.node_of(rank);
    return count_bits_below(__ballot_sync(kAllLanes, __shfl_down_sync(kAllLanes, named, 1) != named),
                            this_lane());
  }

  __device__ static i32 lane_before_sorting(u32 group) {
    const i32 last = last_bit(group);
    i32 place = count_bits_below(group, this_lane());
    for_range(0, kWarpLanes, 1,
              [&](i32 lane) { place += __shfl_sync(kAllLanes, last, lane) < last ? 1 : 0; });
    i32 source = 0;
    for_range(0, kWarpLanes, 1,
              [&](i32 lane) { source = __shfl_sync(kAllLanes, place, lane) == this_lane() ? lane : source; });
    return source;
  }
};

}  // namespace ferry::gpu
