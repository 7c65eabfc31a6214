#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {

struct IndexShared {
  MeetingState meeting;
  i32 tiles_of[kMaxRanks];
  TileShare shares[kPlannerWarps][kMaxRanks];
};

// Each node gets only what its ranks will read.
__device__ inline void relay_tile(const IndexStep& step, i32 tile, const TileShare* shares) {
  const Self& self = step.self;
  const Nodes nodes(self);
  const TileRecord record(step, self.rank, tile);
  const std::byte* start = step.ring.memory(self.window(), tile);
  Post post(self);
  copy_bytes(post.content(), start, TileRecord::bytes(self.ranks, step.route.topk));
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    const i32 gateway = nodes.gateway_to(peer);
    const auto relay = [&]<class T>(bool wanted, const T& first, i32 count) {
      post.relay(is_remote && wanted, gateway, &first,
                 post.content() + (reinterpret_cast<const std::byte*>(&first) - start),
                 count * i64{sizeof(T)});
    };
    const u32 tokens = shares[peer].tokens;
    const i32 first = greater(0, __ffs(static_cast<i32>(tokens)) - 1);
    relay(true, record.share(peer), 1);
    relay(tokens != 0, record.claim(peer, first), last_bit(tokens | 1) + 1 - first);
    relay(peer == gateway, record.slot(0, 0), step.route.topk * kTileTokens);
  });
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    post.errand(is_remote && nodes.gateway_to(peer) == peer, peer, {tile, peer});
  });
  post.send();
}

__device__ inline void describe_tiles(const IndexStep& step, const Meeting& meeting, TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_home_item, step.route.tiles);
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool free = true;
    for (i32 peer = this_lane(); peer < self.ranks && !step.ring.first_lap(tile); peer += kWarpLanes) {
      free =
          free && meeting.wait(meeting.nodes().window_from(peer).reply(peer, slot), tile - step.ring.slots);
    }
    if (!in_all_lanes(free)) return;

    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes)
      shares[peer] = describe_share(step, tile, peer);
    __syncwarp();
    if (this_lane() < step.route.tokens_in(tile)) describe_token(step, tile, this_lane(), shares);
    __syncwarp();
    if (meeting.nodes().are_several()) relay_tile(step, tile, shares);
    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes) {
      if (meeting.is_neighbour(peer))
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
      described = described &&
                  (tile >= tiles_of[source] || meeting.wait(meeting.nodes().invitation(source, slot), tile));
      if (described) shares[source] = read_share(step, tile, source, tiles_of[source]);
    }
    if (!in_all_lanes(described)) return;

    read_token(step, tile, this_lane(), shares);
    __syncwarp();
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      if (tile + step.ring.slots >= tiles_of[source] || meeting.is_remote(source)) continue;
      meeting.signal_read(meeting.window_of(source).reply(self.rank, slot), tile);
    }
    if (!kAcrossNodes) continue;
    meeting.nodes().for_each_rank([&](i32 source, bool is_remote) {
      post_replies(self, is_remote && tile + step.ring.slots < tiles_of[source], source, slot,
                   stamp(meeting.standing().epoch, tile));
    });
  }
}

// Half of each block's planning warps describe this rank's tiles, and half read the peers'.
__device__ __forceinline__ void take_index_step(const IndexStep& step, Crew crew, IndexShared& shared) {
  const Meeting meeting(step.self, shared.meeting, crew.blocks);
  if (meeting.begin([&] { return step.header; }) && meeting.announce() &&
      meeting.collect([&](i32 peer, const Header& header) { shared.tiles_of[peer] = header.panel_items; })) {
    meeting.become_gateway(step.ring, {});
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
