#include <algorithm>
#include <array>
#include <bit>

#include "ops/moe/cpu_steps.h"
#include "ops/moe/poison.h"

namespace ferry::cpu {
namespace {

using Shares = std::array<TileMask, kMaxRanks>;

void count_tile(const CountStep& step, i32 tile, i32* histogram, Header& header) {
  const RouteTables& route = step.route;
  std::array<u32, kMaxRanks> bound{};
  for (i32 lane = 0; lane < route.tokens_in(tile); ++lane) {
    const i32 token = tile * kTileTokens + lane;
    for (i32 slot = 0; slot < route.topk; ++slot) {
      const i64 at = route.slot_at(token, slot);
      bool bad = false;
      const Seat seat = route.seats[at] = seat_to_count(step, token, slot, bad);
      if (bad && header.fault == Fault::kNone) report_bad_id(step, at, header);
      if (!seat.taken()) continue;
      if (route.by_expert()) route.places[at] = histogram[seat.number];
      ++histogram[seat.number];
      if (!route.by_ranks) bound[seat.rank] |= 1U << lane;
    }
    for (i32 rank = 0, chosen = 0; rank < step.comm.ranks && route.by_ranks; ++rank) {
      if (!goes_to(step, token, rank)) continue;
      bound[rank] |= 1U << lane;
      if (++chosen > kMaxTopk && header.fault == Fault::kNone) report_bad_id(step, token, header);
    }
  }
  for (i32 rank = 0; rank < step.comm.ranks; ++rank) {
    i32& tokens = histogram[step.placement.experts + rank];
    route.shares[i64{tile} * step.comm.ranks + rank] = {bound[rank], tokens};
    tokens += count_bits(bound[rank]);
  }
}

void count_segments(const CountStep& step, const StepContext& context, i32* histogram, Header& header) {
  const RouteTables& route = step.route;
  const i64 columns = histogram_columns(step.placement);
  for (i32 segment = 0; segment < route.segments; ++segment) {
    context.note_progress();
    std::fill_n(histogram, columns, 0);
    const i32 end = min(route.tiles, (segment + 1) * route.segment_tiles);
    for (i32 tile = segment * route.segment_tiles; tile < end; ++tile)
      count_tile(step, tile, histogram, header);
    std::copy_n(histogram, columns, route.segment_histograms + segment * columns);
  }
}

// Each node gets only what its ranks will read.
void forward_tile(const IndexStep& step, const StepContext& context, i32 tile, const Shares& shares) {
  const NetContext& net = *context.net();
  const TileRecord record(step, step.comm.rank, tile);
  std::bitset<kMaxRanks> has_slots;  // by node
  for (const int peer : net.remote) {
    context.forward(peer, &record.share(peer), sizeof(TileMask));
    if (const u32 tokens = shares[peer].tokens; tokens != 0) {
      const i32 first = std::countr_zero(tokens);
      context.forward(peer, &record.claim(peer, first),
                      (last_bit(tokens) + 1 - first) * i64{sizeof(TileTokenMeta)});
      if (const int node = net.topology.node_of(peer); !has_slots[node]) {
        context.forward(peer, &record.slot(0, 0), i64{step.route.topk} * kTileTokens * i64{sizeof(Slot)});
        has_slots.set(node);
      }
    }
  }
  for (const int peer : net.remote) context.send_forward_request({tile, peer});
}

bool describe_tile(const IndexStep& step, StepContext& context, i32 tile) {
  const DeviceComm& comm = step.comm;
  const i32 slot = step.ring.slot(tile);
  for (i32 peer = 0; peer < comm.ranks && !step.ring.first_lap(tile); ++peer) {
    if (!context.reached(comm.window().reply(peer, slot), tile - step.ring.slots)) return false;
  }
  Shares shares;
  for (i32 peer = 0; peer < comm.ranks; ++peer) shares[peer] = describe_share(step, tile, peer);
  const TileRecord record(step, comm.rank, tile);
  for (i32 token = tile * kTileTokens; token < tile * kTileTokens + step.route.tokens_in(tile); ++token) {
    for (i32 number = 0; number < step.route.topk; ++number) describe_slot(step, record, token, number);
    describe_token(step, record, token, shares.data());
  }
  for (i32 peer = 0; peer < comm.ranks; ++peer) {
    if (comm.reaches(peer) && !context.is_remote(peer))
      context.signal(peer, comm.window_of(peer).invite(comm.rank, slot), tile);
  }
  if (context.net() != nullptr) forward_tile(step, context, tile, shares);
  return true;
}

// Writes the arrivals of one token number from every source.
void read_token(const IndexStep& step, i32 tile, i32 lane, const Shares& shares) {
  const i32 token = tile * kTileTokens + lane;
  i32 position = first_position(step, lane, shares.data());
  for (i32 source = 0; source < step.comm.ranks; ++source) {
    if (!has_bit(shares[source].tokens, lane)) continue;
    const TileRecord record(step, source, tile);
    const TileTokenMeta claim = record.claim(step.comm.rank, lane);
    const i32 index = shares[source].index_of(lane);
    write_arrival(step, step.route, position++, {index, source, token, claim.term}, claim.slots);
    for (i32 number = 0; number < step.route.topk; ++number) {
      write_slot(step.route, step, index, token, number,
                 as_seen(step, record.slot(lane, number), has_bit(claim.slots, number)));
    }
  }
}

bool read_tile(const IndexStep& step, StepContext& context, i32 tile) {
  const DeviceComm& comm = step.comm;
  Shares shares;
  for (i32 source = 0; source < comm.ranks; ++source) {
    const i32 tiles = context.headers()[source].panel_items;
    if (tile < tiles && !context.is_invited(source, step.ring, tile)) return false;
    shares[source] = read_share(step, tile, source, tiles);
  }
  for (i32 lane = 0; lane < kTileTokens; ++lane) read_token(step, tile, lane, shares);
  for (i32 source = 0; source < comm.ranks; ++source) {
    if (tile >= context.headers()[source].panel_items) continue;
    context.give_back(source, step.ring, tile, 1);
  }
  return true;
}

Outcome count_once(const CountStep& step, Tools& tools) {
  i32* totals = tools.counts.prefix_sums.totals();
  StepContext context(step.comm, tools.waiting, step.header);
  if (context.await_turn()) {
    Header header = header_of(step);
    count_segments(step, context, totals, header);
    scan_segments({}, step, totals);
    for (i32 peer = 0; peer < step.comm.ranks; ++peer) {
      if (!step.comm.reaches(peer)) continue;
      const i32 columns = histogram_columns(step.placement);
      i32* place = histogram_in(step.comm.window_of(peer), context.number(), step.comm.rank);
      std::copy_n(totals, columns, context.channel(peer).reserve(place, columns));
    }
    context.publish(header);
    context.send_end_of_step();
    tools.counts.seating.load({}, step.placement);
    if (context.collect()) context.set_outcome(settle_counts({}, step, context.number(), tools.counts));
  }
  context.finish();
  return context.outcome();
}

}  // namespace

void take(const CountStep& step, Tools& tools) {
  if (count_once(step, tools) == Outcome::kRetry) count_once(step, tools);
}

void take(const IndexStep& step, Tools& tools) {
  StepContext context(step.comm, tools.waiting, step.header);
  if (context.announce(step.header) && context.collect()) {
    i32 most_tiles = 0;
    for (i32 peer = 0; peer < step.comm.ranks; ++peer) {
      most_tiles = max(most_tiles, context.headers()[peer].panel_items);
    }
    write_head_and_totals({}, step, context.number());
    context.drive_rings({step.ring,
                         {},
                         step.route.tiles,
                         [&](i32 tile) { return describe_tile(step, context, tile); },
                         most_tiles,
                         [&](i32 tile) { return read_tile(step, context, tile); },
                         [] { return true; }},
                        tools.math);
  }
  if (!context.fine()) poison({}, step, context.outcome());
  context.finish(1);
}

}  // namespace ferry::cpu
