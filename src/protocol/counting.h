#pragma once

#include "protocol/steps.h"

// The arithmetic of a count step. Every address comes from a prefix sum, so it depends on the routing alone.
namespace ferry {

FERRY_HD i32 tally_columns(const Placement& placement) { return placement.experts + placement.ranks; }

FERRY_HD i64 read_id(const CountStep& step, i32 token, i32 slot) {
  return step.wide_ids ? step.ids.get<i64>(token, slot) : step.ids.get<i32>(token, slot);
}

// Reads the notes of a finished count.
struct CountNotes {
  const RouteTables& route;
  const Placement& placement;
  const Counted& counted;

  // Where the first row or token of `tile`'s segment lands, for one column of the tally.
  [[nodiscard]] FERRY_HD i32 segment_base(i32 tile, i32 column) const {
    const i64 segment = tile / route.segment_tiles;
    return counted.bases[column] + route.segment_tallies[segment * tally_columns(placement) + column];
  }

  // With `first` as an index among the rank's arrivals.
  [[nodiscard]] FERRY_HD TileShare share(i32 tile, i32 rank) const {
    const TileShare noted = route.shares[i64{tile} * placement.ranks + rank];
    return {noted.tokens, noted.first + segment_base(tile, placement.experts + rank)};
  }

  // The output row, on the seat's rank, that a slot fills.
  [[nodiscard]] FERRY_HD i32 row(i32 token, i32 slot, Seat seat) const {
    const i32 tile = token / kTileTokens;
    if (route.by_expert()) return segment_base(tile, seat.number) + route.places[route.slot_at(token, slot)];
    const TileShare bound = share(tile, seat.rank);
    return bound.first + count_bits_below(bound.tokens, token % kTileTokens);
  }
};

// The seat that a slot counts for. Sets `bad` if its id is out of range.
FERRY_HD Seat seat_to_count(const CountStep& step, i32 token, i32 slot, bool& bad) {
  if (step.second_count) {
    const Seat seat = step.route.seats[step.route.slot_at(token, slot)];
    if (!seat.taken()) return seat;
    const CountNotes first{step.route, step.placement, step.self.counted()};
    return first.row(token, slot, seat) < first.counted.capacities[seat.rank] ? seat : Seat{};
  }
  const i64 id = read_id(step, token, slot);
  bad = id < -1 || id >= step.placement.experts;
  return bad || id < 0 ? Seat{} : step.placement.seat_of(static_cast<i32>(id));
}

// `position` counts slots from the first token's first.
FERRY_HD void report_bad_id(const CountStep& step, i64 position, Header& header) {
  header.fault = Fault::kBadId;
  header.fault_place = static_cast<i32>(position / step.route.topk);
  header.fault_value = read_id(step, header.fault_place, static_cast<i32>(position % step.route.topk));
}

// Turns the segments' tallies into what precedes each segment, and leaves this rank's totals in `totals`.
FERRY_HD void scan_segments(const Team& team, const CountStep& step, i32* totals) {
  constexpr i32 kBatch = 32;  // loads in flight
  const i64 columns = tally_columns(step.placement);
  for (i32 column = team.index; column < columns; column += team.size) {
    i32* cells = step.route.segment_tallies + column;
    i32 total = 0;
    for (i32 first = 0; first < step.route.segments; first += kBatch) {
      i32 batch[kBatch];
      for (i32 i = 0; i < kBatch; ++i)
        batch[i] = first + i < step.route.segments ? cells[(first + i) * columns] : 0;
      for (i32 i = 0; i < kBatch; ++i) {
        if (first + i < step.route.segments) cells[(first + i) * columns] = total;
        total += batch[i];
      }
    }
    totals[column] = total;
  }
}

FERRY_HD void send_tally(const Team& team, const CountStep& step, const Window& to, u64 number,
                         const i32* totals) {
  i32* tally = to.tally(number, step.self.rank);
  for (i32 column = team.index; column < tally_columns(step.placement); column += team.size)
    tally[column] = totals[column];
}

// Fast memory for `settle_counts`, shared by the team.
struct SettleScratch {
  i32 totals[kMaxTallyColumns];
  i32 before[kMaxTallyColumns];  // from lower ranks
  i32 needed[kMaxRanks];
  i32 capacities[kMaxRanks];
  i32 from_source[kMaxRanks];
};

namespace detail {

// Sums past the limit stop there, so that they are refused and not wrapped round.
FERRY_HD i32 saturate(i64 count) { return static_cast<i32>(lesser<i64>(count, i64{kMaxRows} + 1)); }

FERRY_HD void add_tallies(const Team& team, const CountStep& step, u64 number, SettleScratch& scratch) {
  const Self& self = step.self;
  for (i32 column = team.index; column < tally_columns(step.placement); column += team.size) {
    i64 total = 0;
    i64 before = 0;
    FERRY_UNROLL_8
    for (i32 source = 0; source < self.ranks; ++source) {
      const i32 count = self.window().tally(number, source)[column];
      total += count;
      before += source < self.rank ? count : 0;
    }
    scratch.totals[column] = saturate(total);
    scratch.before[column] = saturate(before);
  }
  for (i32 rank = team.size - 1 - team.index; rank < self.ranks; rank += team.size) {
    scratch.capacities[rank] = self.window().header(number, rank).capacity;
    scratch.from_source[rank] = self.window().tally(number, rank)[step.placement.experts + self.rank];
  }
}

// Lays out one rank's groups, and moves `before` to count from the start of that rank's output.
FERRY_HD void lay_out_groups(const CountStep& step, i32 rank, SettleScratch& scratch) {
  const i32 first = step.placement.first_seat(rank);
  const i32 experts = step.placement.experts_on(rank);
  const u32 align = step.header.signature.align;
  i32* offsets = rank == step.self.rank ? step.self.counted().offsets : nullptr;
  i32 start = 0;
  for (i32 expert = 0; expert < experts; ++expert) {
    if (offsets != nullptr) offsets[expert] = start;
    // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): `add_tallies` fills every column
    const u32 total = scratch.totals[first + expert];
    scratch.before[first + expert] = saturate(i64{scratch.before[first + expert]} + start);
    start = saturate(i64{start} + (align == 1 ? total : round_up(total, align)));
  }
  if (offsets != nullptr) offsets[experts] = start;
  scratch.needed[rank] = step.route.by_expert() ? start : scratch.totals[step.placement.experts + rank];
}

FERRY_HD void note_own_totals(const CountStep& step, const SettleScratch& scratch, bool overflow) {
  Counted& counted = step.self.counted();
  i32 begin = 0;
  u32 sum_of_source_begins = 0;
  u32 sum_of_token_bases = 0;
  for (i32 rank = 0; rank < step.self.ranks; ++rank) {
    counted.source_begin[rank] = begin;
    counted.capacities[rank] = scratch.capacities[rank];
    sum_of_source_begins += begin;
    sum_of_token_bases += scratch.before[step.placement.experts + rank];
    begin = saturate(i64{begin} + scratch.from_source[rank]);
  }
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): there is at least one rank
  counted.source_begin[step.self.ranks] = begin;
  counted.sum_of_source_begins = sum_of_source_begins;
  counted.sum_of_token_bases = sum_of_token_bases;
  counted.rows = scratch.needed[step.self.rank];
  if (!step.second_count) {
    counted.needed = counted.rows;
    counted.overflow = overflow ? 1 : 0;
  }
  if (step.serial != 0) {
    step.self.board->arrivals = begin;
    step.self.board->rows = scratch.needed[step.self.rank];
  }
}

}  // namespace detail

// Once every tally is in, fills `Counted`. All ranks see the same numbers, so all reach the same outcome.
FERRY_HD Outcome settle_counts(const Team& team, const CountStep& step, u64 number, SettleScratch& scratch) {
  const Self& self = step.self;
  detail::add_tallies(team, step, number, scratch);
  Team::sync();
  for (i32 rank = team.index; rank < self.ranks; rank += team.size)
    detail::lay_out_groups(step, rank, scratch);
  Team::sync();

  bool overflow = false;
  bool past_limit = false;
  for (i32 rank = 0; rank < self.ranks; ++rank) {
    overflow |= scratch.needed[rank] > scratch.capacities[rank];
    past_limit |= scratch.needed[rank] > kMaxRows;
  }
  if (team.index == team.size - 1) detail::note_own_totals(step, scratch, overflow);
  for (i32 column = team.index; column < tally_columns(step.placement); column += team.size) {
    self.counted().bases[column] = scratch.before[column];
  }
  const i32* own_totals = scratch.totals + step.placement.first_seat(self.rank);
  for (i32 expert = team.index; expert < step.route.local_experts; expert += team.size) {
    self.counted().counts[expert] = own_totals[expert];
    if (step.serial != 0) self.board->counts[expert] = own_totals[expert];
  }

  if (!past_limit && (!overflow || step.header.signature.drops != 0)) return Outcome::kFine;
  for (i32 rank = team.index; rank < self.ranks; rank += team.size)
    self.board->needed[rank] = scratch.needed[rank];
  return Outcome::kOverflowed;
}

}  // namespace ferry
