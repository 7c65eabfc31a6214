#pragma once

#include "ops/moe/poison.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// As many as shared memory has room for.
constexpr i32 kIndexWarps = kAcrossNodes ? 16 : 32;

struct IndexShared {
  StepShared context;
  i32 tiles_of[kKernelRanks];
  TileMask shares[kIndexWarps][kKernelRanks];
};

// Each node gets only what its ranks will read.
__device__ inline void forward_tile(const IndexStep& step, i32 tile, const TileMask* shares) {
  const DeviceComm& comm = step.comm;
  const Nodes nodes(comm);
  const TileRecord record(step, comm.rank, tile);
  const std::byte* start = step.ring.memory(comm.window(), tile);
  WorkBatchWriter batch(comm);
  copy_bytes(batch.send_buffer(), start, TileRecord::bytes(comm.ranks, step.route.topk));
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    const i32 gateway = nodes.gateway_to(peer);
    const auto forward = [&]<class T>(bool wanted, const T& first, i32 count) {
      batch.forward(is_remote && wanted, gateway, &first,
                    batch.send_buffer() + (reinterpret_cast<const std::byte*>(&first) - start),
                    count * i64{sizeof(T)});
    };
    const u32 tokens = shares[peer].tokens;
    const i32 first = max(0, __ffs(static_cast<i32>(tokens)) - 1);
    forward(true, record.share(peer), 1);
    forward(tokens != 0, record.claim(peer, first), last_bit(tokens | 1) + 1 - first);
    forward(peer == gateway, record.slot(0, 0), step.route.topk * kTileTokens);
  });
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    batch.forward_request(is_remote && nodes.gateway_to(peer) == peer, peer, {tile, peer});
  });
  batch.send();
}

// Neighbouring lanes take neighbouring top-k slots, so that their accesses coalesce.
__device__ inline void describe_tile(const IndexStep& step, i32 tile, TileMask* shares) {
  const RouteTables& route = step.route;
  const i32 first_token = tile * kTileTokens;
  const i32 tokens = route.tokens_in(tile);
  prefetch_nearby(route.seats + route.slot_at(first_token, 0), tokens * route.topk * i32{sizeof(Seat)});
  prefetch_rows(step.weights, first_token, tokens, route.topk);
  if (route.by_expert()) {
    const i32 columns = histogram_columns(step.placement);
    prefetch_nearby(route.places + route.slot_at(first_token, 0), tokens * route.topk * i32{sizeof(i32)});
    prefetch_nearby(route.segment_histograms + tile / route.segment_tiles * columns,
                    columns * i32{sizeof(i32)});
  }
  for_range(this_lane(), step.comm.ranks, kWarpLanes,
            [&](i32 peer) { shares[peer] = describe_share(step, tile, peer); });
  const TileRecord record(step, step.comm.rank, tile);
  for_range(this_lane(), tokens << route.slot_bits, kWarpLanes, [&](i32 at) {
    if (const i32 number = at & ((1 << route.slot_bits) - 1); number < route.topk)
      describe_slot(step, record, first_token + (at >> route.slot_bits), number);
  });
  __syncwarp();
  if (this_lane() < tokens) describe_token(step, record, first_token + this_lane(), shares);
  __syncwarp();
}

// Writes what one source's tile brings. `position` is that of the next arrival with this lane's token number.
__device__ inline void read_record(const IndexStep& step, i32 tile, i32 source, TileMask share,
                                   i32& position) {
  constexpr i32 kBatch = 4;  // loads in flight
  const RouteTables& route = step.route;
  const TileRecord record(step, source, tile);
  const bool comes = has_bit(share.tokens, this_lane());
  const TileTokenMeta claim = comes ? record.claim(step.comm.rank, this_lane()) : TileTokenMeta{};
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
__device__ inline void read_tile(const IndexStep& step, i32 tile, const TileMask* shares, i32 first,
                                 i32 end) {
  constexpr i32 kAhead = 3;  // sources whose records are on their way
  i32 position = first_position(step, this_lane(), shares);
  for_range(0, first, 1,
            [&](i32 source) { position += has_bit(shares[source].tokens, this_lane()) ? 1 : 0; });
  for_range(first - kAhead, end, 1, [&](i32 source) {
    if (const i32 later = source + kAhead; later < end && has_bit(shares[later].tokens, this_lane())) {
      const TileRecord record(step, later, tile);
      prefetch_nearby(&record.claim(step.comm.rank, this_lane()));
      prefetch_nearby(&record.slot(this_lane(), 0));
      prefetch_nearby(&record.slot(this_lane(), max(step.route.topk, 1) - 1));
    }
    if (source >= first && shares[source].tokens != 0)
      read_record(step, tile, source, shares[source], position);
  });
}

__device__ inline void describe_tiles(const IndexStep& step, const StepContext& context, TileMask* shares) {
  const DeviceComm& comm = step.comm;
  WorkCounter work(comm.progress().next_own_item, step.route.tiles);
  for (i32 tile = 0; work.take(tile); work.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool free = true;
#pragma unroll 1
    for (i32 peer = this_lane(); peer < comm.ranks && !step.ring.first_lap(tile); peer += kWarpLanes) {
      free =
          free && context.wait(context.nodes().window_from(peer).reply(peer, slot), tile - step.ring.slots);
    }
    if (!in_all_lanes(free)) return;

    describe_tile(step, tile, shares);
    if (context.nodes().are_several()) forward_tile(step, tile, shares);
#pragma unroll 1
    for (i32 peer = this_lane(); peer < comm.ranks; peer += kWarpLanes) {
      if (context.is_local(peer))
        context.signal_written(context.window_of(peer).invite(comm.rank, slot), tile);
    }
  }
}

// `warps` is how many the block group has. If no slot is used twice, several may share a tile's sources.
__device__ inline void read_tiles(const IndexStep& step, const StepContext& context, const i32* tiles_of,
                                  TileMask* shares, i32 warps) {
  const DeviceComm& comm = step.comm;
  const i32 tiles = context.most_items();
  const i32 parts = tiles > step.ring.slots ? 1 : max(1, min(warps / max(1, tiles), comm.ranks));
  WorkCounter work(comm.progress().next_peer_item, tiles * parts);
  for (i32 item = 0; work.take(item); work.draw_next()) {
    const i32 tile = item / parts;
    const i32 part = item % parts;
    const i32 slot = step.ring.slot(tile);
    bool described = true;
#pragma unroll 1
    for (i32 source = this_lane(); source < comm.ranks; source += kWarpLanes) {
      described = described &&
                  (tile >= tiles_of[source] || context.wait(context.nodes().invitation(source, slot), tile));
      if (described) shares[source] = read_share(step, tile, source, tiles_of[source]);
    }
    if (!in_all_lanes(described)) return;
    link_model::round_trip();  // for the shares
    link_model::round_trip();  // and for the records, which are fetched together

    read_tile(step, tile, shares, part * comm.ranks / parts, (part + 1) * comm.ranks / parts);
    __syncwarp();
#pragma unroll 1
    for (i32 source = this_lane(); source < comm.ranks; source += kWarpLanes) {
      if (tile + step.ring.slots >= tiles_of[source] || context.is_remote(source)) continue;
      context.signal_read(context.window_of(source).reply(comm.rank, slot), tile);
    }
    if (!kAcrossNodes) continue;
    context.nodes().for_each_rank([&](i32 source, bool is_remote) {
      post_replies(comm, is_remote && tile + step.ring.slots < tiles_of[source], source, slot,
                   sequence_value(context.step_state().epoch, tile));
    });
  }
}

// Half of each block's warps read the peers' tiles. The others join them once this rank's are described.
__device__ __forceinline__ void take_index_step(const IndexStep& step, BlockGroup block_group,
                                                IndexShared& shared) {
  const StepContext context(step.comm, shared.context, block_group.blocks);
  if (context.begin([&] { return step.header; }) && context.announce() &&
      context.collect([&](i32 peer, const Header& header) { shared.tiles_of[peer] = header.panel_items; })) {
    context.become_gateway(step.ring, {});
    const i32 warps = min(this_block().size / kWarpLanes, kIndexWarps);
    if (const i32 warp = this_warp(); warp < warps) {
      if (warp % 2 == 0) describe_tiles(step, context, shared.shares[warp]);
      read_tiles(step, context, shared.tiles_of, shared.shares[warp], warps * block_group.blocks);
    }
    write_head_and_totals(block_group.threads(), step, context.number());
  }
  if (!context.leave(Wrote::kTables)) return;
  if (!context.all_fine()) poison(this_block(), step, context.outcome());
  context.finish(1);
}

}  // namespace ferry::gpu
