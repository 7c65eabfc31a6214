#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/steps.h"
#include "protocol/spoiling.h"

namespace ferry::cpu {
namespace {

using Shares = std::array<TileShare, kMaxRanks>;

void count_tile(const CountStep& step, i32 tile, i32* tally, Header& header) {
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
      if (route.by_expert()) route.places[at] = tally[seat.number];
      ++tally[seat.number];
      if (!route.by_ranks) bound[seat.rank] |= 1U << lane;
    }
    for (i32 rank = 0, chosen = 0; rank < step.self.ranks && route.by_ranks; ++rank) {
      if (!goes_to(step, token, rank)) continue;
      bound[rank] |= 1U << lane;
      if (++chosen > kMaxTopk && header.fault == Fault::kNone) report_bad_id(step, token, header);
    }
  }
  for (i32 rank = 0; rank < step.self.ranks; ++rank) {
    i32& tokens = tally[step.placement.experts + rank];
    route.shares[i64{tile} * step.self.ranks + rank] = {bound[rank], tokens};
    tokens += count_bits(bound[rank]);
  }
}

void count_segments(const CountStep& step, const Meeting& meeting, i32* tally, Header& header) {
  const RouteTables& route = step.route;
  const i64 columns = tally_columns(step.placement);
  for (i32 segment = 0; segment < route.segments; ++segment) {
    meeting.note_progress();
    std::fill_n(tally, columns, 0);
    const i32 end = lesser(route.tiles, (segment + 1) * route.segment_tiles);
    for (i32 tile = segment * route.segment_tiles; tile < end; ++tile) count_tile(step, tile, tally, header);
    std::copy_n(tally, columns, route.segment_tallies + segment * columns);
  }
}

// Each node gets only what its ranks will read.
void relay_tile(const IndexStep& step, const Meeting& meeting, i32 tile, const Shares& shares) {
  const Span& span = *meeting.span();
  const TileRecord record(step, step.self.rank, tile);
  std::bitset<kMaxRanks> has_slots;  // by node
  for (const int peer : span.remote) {
    meeting.relay(peer, &record.share(peer), sizeof(TileShare));
    if (const u32 tokens = shares[peer].tokens; tokens != 0) {
      const i32 first = std::countr_zero(tokens);
      meeting.relay(peer, &record.claim(peer, first), (last_bit(tokens) + 1 - first) * i64{sizeof(Claim)});
      if (const int node = span.topology.node_of(peer); !has_slots[node]) {
        meeting.relay(peer, &record.slot(0, 0), i64{step.route.topk} * kTileTokens * i64{sizeof(Slot)});
        has_slots.set(node);
      }
    }
  }
  for (const int peer : span.remote) meeting.send_errand({tile, peer});
}

bool describe_tile(const IndexStep& step, Meeting& meeting, i32 tile) {
  const Self& self = step.self;
  const i32 slot = step.ring.slot(tile);
  for (i32 peer = 0; peer < self.ranks && !step.ring.first_lap(tile); ++peer) {
    if (!meeting.reached(self.window().reply(peer, slot), tile - step.ring.slots)) return false;
  }
  Shares shares;
  for (i32 peer = 0; peer < self.ranks; ++peer) shares[peer] = describe_share(step, tile, peer);
  const TileRecord record(step, self.rank, tile);
  for (i32 token = tile * kTileTokens; token < tile * kTileTokens + step.route.tokens_in(tile); ++token) {
    for (i32 number = 0; number < step.route.topk; ++number) describe_slot(step, record, token, number);
    describe_token(step, record, token, shares.data());
  }
  for (i32 peer = 0; peer < self.ranks; ++peer) {
    if (self.reaches(peer) && !meeting.is_remote(peer))
      meeting.signal(peer, self.window_of(peer).invite(self.rank, slot), tile);
  }
  if (meeting.span() != nullptr) relay_tile(step, meeting, tile, shares);
  return true;
}

// Writes the arrivals of one token number from every source.
void read_token(const IndexStep& step, i32 tile, i32 lane, const Shares& shares) {
  const i32 token = tile * kTileTokens + lane;
  i32 position = first_position(step, lane, shares.data());
  for (i32 source = 0; source < step.self.ranks; ++source) {
    if (!has_bit(shares[source].tokens, lane)) continue;
    const TileRecord record(step, source, tile);
    const Claim claim = record.claim(step.self.rank, lane);
    const i32 index = shares[source].index_of(lane);
    write_arrival(step, step.route, position++, {index, source, token, claim.term}, claim.slots);
    for (i32 number = 0; number < step.route.topk; ++number) {
      write_slot(step.route, step, index, token, number,
                 as_seen(step, record.slot(lane, number), has_bit(claim.slots, number)));
    }
  }
}

bool read_tile(const IndexStep& step, Meeting& meeting, i32 tile) {
  const Self& self = step.self;
  Shares shares;
  for (i32 source = 0; source < self.ranks; ++source) {
    const i32 tiles = meeting.headers()[source].panel_items;
    if (tile < tiles && !meeting.is_invited(source, step.ring, tile)) return false;
    shares[source] = read_share(step, tile, source, tiles);
  }
  for (i32 lane = 0; lane < kTileTokens; ++lane) read_token(step, tile, lane, shares);
  for (i32 source = 0; source < self.ranks; ++source) {
    if (tile >= meeting.headers()[source].panel_items) continue;
    meeting.give_back(source, step.ring, tile, 1);
  }
  return true;
}

Outcome count_once(const CountStep& step, Tools& tools) {
  i32* totals = tools.counts.ledger.totals();
  Meeting meeting(step.self, tools.waiting, step.header);
  if (meeting.await_turn()) {
    Header header = header_of(step);
    count_segments(step, meeting, totals, header);
    scan_segments({}, step, totals);
    for (i32 peer = 0; peer < step.self.ranks; ++peer) {
      if (!step.self.reaches(peer)) continue;
      const i32 columns = tally_columns(step.placement);
      i32* place = step.self.window_of(peer).tally(meeting.number(), step.self.rank);
      std::copy_n(totals, columns, meeting.writable(peer, place, columns));
    }
    meeting.publish(header);
    meeting.say_served();
    tools.counts.seating.load({}, step.placement);
    if (meeting.collect()) meeting.set_outcome(settle_counts({}, step, meeting.number(), tools.counts));
  }
  meeting.finish();
  return meeting.outcome();
}

}  // namespace

void count(const CountStep& step, Tools& tools) {
  if (count_once(step, tools) == Outcome::kRetry) count_once(step, tools);
}

void index(const IndexStep& step, Tools& tools) {
  Meeting meeting(step.self, tools.waiting, step.header);
  if (meeting.announce(step.header) && meeting.collect()) {
    i32 most_tiles = 0;
    for (i32 peer = 0; peer < step.self.ranks; ++peer) {
      most_tiles = greater(most_tiles, meeting.headers()[peer].panel_items);
    }
    write_head_and_totals({}, step, meeting.number());
    meeting.drive_rings({step.ring,
                         {},
                         step.route.tiles,
                         [&](i32 tile) { return describe_tile(step, meeting, tile); },
                         most_tiles,
                         [&](i32 tile) { return read_tile(step, meeting, tile); },
                         [] { return true; }},
                        tools.math);
  }
  if (!meeting.fine()) spoil({}, step, meeting.outcome());
  meeting.finish(1);
}

}  // namespace ferry::cpu
