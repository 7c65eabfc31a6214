#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {

struct IndexShared {
  MeetingState meeting;
  i32 tiles_of[kMaxRanks];
  TileShare shares[kPlannerWarps][kMaxRanks];
};

__device__ inline void describe_tiles(const IndexStep& step, const Meeting& meeting, TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_home_item, step.route.tiles);
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool free = true;
    for (i32 peer = this_lane(); peer < self.ranks && !step.ring.first_lap(tile); peer += kWarpLanes) {
      free = free && meeting.wait(self.window().reply(peer, slot), tile - step.ring.slots);
    }
    if (!in_all_lanes(free)) return;

    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes)
      shares[peer] = describe_share(step, tile, peer);
    __syncwarp();
    if (this_lane() < step.route.tokens_in(tile)) describe_token(step, tile, this_lane(), shares);
    __syncwarp();
    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes) {
      if (meeting.reaches(peer))
        meeting.signal_written(meeting.window_of(peer).invite(self.rank, slot), tile);
    }
  }
}

__device__ inline void read_tiles(const IndexStep& step, const Meeting& meeting, const i32* tiles_of,
                                  TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_expert_item, meeting.most_items());
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool described = true;
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      described =
          described && (tile >= tiles_of[source] || meeting.wait(self.window().invite(source, slot), tile));
      if (described) shares[source] = read_share(step, tile, source, tiles_of[source]);
    }
    if (!in_all_lanes(described)) return;

    read_token(step, tile, this_lane(), shares);
    __syncwarp();
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      if (tile + step.ring.slots >= tiles_of[source]) continue;
      meeting.signal_read(meeting.window_of(source).reply(self.rank, slot), tile);
    }
  }
}

// Half of each block's planning warps describe this rank's tiles, and half read the peers'.
__device__ __forceinline__ void take_index_step(const IndexStep& step, Crew crew, IndexShared& shared) {
  const Meeting meeting(step.self, shared.meeting, crew.blocks);
  if (meeting.begin([&] { return step.header; }) && meeting.announce() &&
      meeting.collect([&](i32 peer, const Header& header) { shared.tiles_of[peer] = header.panel_items; })) {
    if (const i32 warp = this_warp(); warp < kPlannerWarps && warp % 2 == 0) {
      describe_tiles(step, meeting, shared.shares[warp]);
    } else if (warp < kPlannerWarps) {
      read_tiles(step, meeting, shared.tiles_of, shared.shares[warp]);
    }
    write_head_and_totals(crew.threads(), step, meeting.number());
  }
  if (!meeting.leave(Wrote::kTables)) return;
  if (!meeting.all_fine()) spoil(this_block(), step, meeting.outcome());
  meeting.finish(1);
}

}  // namespace ferry::gpu
