#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {

// As many as shared memory has room for.
constexpr i32 kIndexWarps = kAcrossNodes ? 16 : 32;

struct IndexShared {
  MeetingState meeting;
  i32 tiles_of[kKernelRanks];
  TileShare shares[kIndexWarps][kKernelRanks];
};

// Each node gets only what its ranks will read.
__device__ inline void relay_tile(const IndexStep& step, i32 tile, const TileShare* shares) {
  const Self& self = step.self;
  const Nodes nodes(self);
  const TileRecord record(step, self.rank, tile);
  const std::byte* start = step.ring.memory(self.window(), tile);
  Post post(self);
  copy_bytes(post.cargo(), start, TileRecord::bytes(self.ranks, step.route.topk));
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    const i32 gateway = nodes.gateway_to(peer);
    const auto relay = [&]<class T>(bool wanted, const T& first, i32 count) {
      post.relay(is_remote && wanted, gateway, &first,
                 post.cargo() + (reinterpret_cast<const std::byte*>(&first) - start), count * i64{sizeof(T)});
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

// Neighbouring lanes take neighbouring top-k slots, so that their accesses coalesce.
__device__ inline void describe_tile(const IndexStep& step, i32 tile, TileShare* shares) {
  const RouteTables& route = step.route;
  const i32 first_token = tile * kTileTokens;
  const i32 tokens = route.tokens_in(tile);
  prefetch_nearby(route.seats + route.slot_at(first_token, 0), tokens * route.topk * i32{sizeof(Seat)});
  prefetch_rows(step.weights, first_token, tokens, route.topk);
  if (route.by_expert()) {
    const i32 columns = tally_columns(step.placement);
    prefetch_nearby(route.places + route.slot_at(first_token, 0), tokens * route.topk * i32{sizeof(i32)});
    prefetch_nearby(route.segment_tallies + tile / route.segment_tiles * columns, columns * i32{sizeof(i32)});
  }
  for_range(this_lane(), step.self.ranks, kWarpLanes,
            [&](i32 peer) { shares[peer] = describe_share(step, tile, peer); });
  const TileRecord record(step, step.self.rank, tile);
  for_range(this_lane(), tokens << route.slot_bits, kWarpLanes, [&](i32 at) {
    if (const i32 number = at & ((1 << route.slot_bits) - 1); number < route.topk)
      describe_slot(step, record, first_token + (at >> route.slot_bits), number);
  });
  __syncwarp();
  if (this_lane() < tokens) describe_token(step, record, first_token + this_lane(), shares);
  __syncwarp();
}

// Writes what one source's tile brings. `position` is that of the next arrival with this lane's token number.
__device__ inline void read_record(const IndexStep& step, i32 tile, i32 source, TileShare share,
                                   i32& position) {
  constexpr i32 kBatch = 4;  // loads in flight
  const RouteTables& route = step.route;
  const TileRecord record(step, source, tile);
  const bool comes = has_bit(share.tokens, this_lane());
  const Claim claim = comes ? record.claim(step.self.rank, this_lane()) : Claim{};
  const i32 number = this_lane() & ((1 << route.slot_bits) - 1);
  const i32 lanes_at_once = kTileTokens >> route.slot_bits;
  const u32 wanted = number < route.topk ? share.tokens : 0;
  for_range(this_lane() >> route.slot_bits, kTileTokens, kBatch * lanes_at_once, [&](i32 first) {
    const auto is_wanted = [&](i32 lane) { return lane < kTileTokens && has_bit(wanted, lane); };
    Slot batch[kBatch] = {};
#pragma unroll
    for (i32 i = 0, lane = first; i < kBatch; ++i, lane += lanes_at_once) {
      if (is_wanted(lane)) batch[i] = record.slot(lane, number);
    }
#pragma unroll
    for (i32 i = 0, lane = first; i < kBatch; ++i, lane += lanes_at_once) {
      const bool claimed = has_bit(__shfl_sync(kAllLanes, claim.slots, lane), number);
      if (is_wanted(lane)) {
        write_slot(route, step, share.index_of(lane), tile * kTileTokens + lane, number,
                   as_seen(step, batch[i], claimed));
      }
    }
  });
  if (!comes) return;
  write_arrival(step, route, position++,
                {share.index_of(this_lane()), source, tile * kTileTokens + this_lane(), claim.term},
                claim.slots);
}

// For the sources from `first` to `end`.
__device__ inline void read_tile(const IndexStep& step, i32 tile, const TileShare* shares, i32 first,
                                 i32 end) {
  constexpr i32 kAhead = 3;  // sources whose records are on their way
  i32 position = first_position(step, this_lane(), shares);
  for_range(0, first, 1,
            [&](i32 source) { position += has_bit(shares[source].tokens, this_lane()) ? 1 : 0; });
  for_range(first - kAhead, end, 1, [&](i32 source) {
    if (const i32 later = source + kAhead; later < end && has_bit(shares[later].tokens, this_lane())) {
      const TileRecord record(step, later, tile);
      prefetch_nearby(&record.claim(step.self.rank, this_lane()));
      prefetch_nearby(&record.slot(this_lane(), 0));
      prefetch_nearby(&record.slot(this_lane(), greater(step.route.topk, 1) - 1));
    }
    if (source >= first && shares[source].tokens != 0)
      read_record(step, tile, source, shares[source], position);
  });
}

__device__ inline void describe_tiles(const IndexStep& step, const Meeting& meeting, TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_home_item, step.route.tiles);
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool free = true;
#pragma unroll 1
    for (i32 peer = this_lane(); peer < self.ranks && !step.ring.first_lap(tile); peer += kWarpLanes) {
      free =
          free && meeting.wait(meeting.nodes().window_from(peer).reply(peer, slot), tile - step.ring.slots);
    }
    if (!in_all_lanes(free)) return;

    describe_tile(step, tile, shares);
    if (meeting.nodes().are_several()) relay_tile(step, tile, shares);
#pragma unroll 1
    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes) {
      if (meeting.is_neighbour(peer))
        meeting.signal_written(meeting.window_of(peer).invite(self.rank, slot), tile);
    }
  }
}

// `warps` is how many the crew has. If no slot is used twice, several may share a tile's sources.
__device__ inline void read_tiles(const IndexStep& step, const Meeting& meeting, const i32* tiles_of,
                                  TileShare* shares, i32 warps) {
  const Self& self = step.self;
  const i32 tiles = meeting.most_items();
  const i32 parts = tiles > step.ring.slots ? 1 : greater(1, lesser(warps / greater(1, tiles), self.ranks));
  Tickets tickets(self.progress().next_expert_item, tiles * parts);
  for (i32 item = 0; tickets.take(item); tickets.draw_next()) {
    const i32 tile = item / parts;
    const i32 part = item % parts;
    const i32 slot = step.ring.slot(tile);
    bool described = true;
#pragma unroll 1
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      described = described &&
                  (tile >= tiles_of[source] || meeting.wait(meeting.nodes().invitation(source, slot), tile));
      if (described) shares[source] = read_share(step, tile, source, tiles_of[source]);
    }
    if (!in_all_lanes(described)) return;

    read_tile(step, tile, shares, part * self.ranks / parts, (part + 1) * self.ranks / parts);
    __syncwarp();
#pragma unroll 1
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

// Half of each block's warps read the peers' tiles. The others join them once this rank's are described.
__device__ __forceinline__ void take_index_step(const IndexStep& step, Crew crew, IndexShared& shared) {
  const Meeting meeting(step.self, shared.meeting, crew.blocks);
  if (meeting.begin([&] { return step.header; }) && meeting.announce() &&
      meeting.collect([&](i32 peer, const Header& header) { shared.tiles_of[peer] = header.panel_items; })) {
    meeting.become_gateway(step.ring, {});
    const i32 warps = lesser(this_block().size / kWarpLanes, kIndexWarps);
    if (const i32 warp = this_warp(); warp < warps) {
      if (warp % 2 == 0) describe_tiles(step, meeting, shared.shares[warp]);
      read_tiles(step, meeting, shared.tiles_of, shared.shares[warp], warps * crew.blocks);
    }
    write_head_and_totals(crew.threads(), step, meeting.number());
  }
  if (!meeting.leave(Wrote::kTables)) return;
  if (!meeting.all_fine()) spoil(this_block(), step, meeting.outcome());
  meeting.finish(1);
}

}  // namespace ferry::gpu
