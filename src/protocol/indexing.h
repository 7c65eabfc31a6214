#pragma once

#include "protocol/counting.h"

// The arithmetic of an index step. A home rank describes each tile of its tokens in a slot of its ring, and
// every rank reads its own part of that. One lane handles one token.
namespace ferry {

// What one rank needs to know about one token.
struct alignas(8) Claim {
  i32 term;
  u32 slots;  // the top-k slots whose experts are on the rank
};

class TileRecord {
 public:
  FERRY_HD TileRecord(const IndexStep& step, i32 home, i32 tile)
      : shares_(reinterpret_cast<TileShare*>(step.ring.memory(step.self.window_of(home), tile))),
        claims_(reinterpret_cast<Claim*>(shares_ + step.self.ranks)),
        slots_(reinterpret_cast<Slot*>(claims_ + i64{step.self.ranks} * kTileTokens)) {}

  FERRY_HD static i32 bytes(i32 ranks, i32 topk) {
    return static_cast<i32>(ranks * sizeof(TileShare) +
                            (ranks * sizeof(Claim) + topk * sizeof(Slot)) * kTileTokens);
  }

  [[nodiscard]] FERRY_HD TileShare& share(i32 rank) const { return shares_[rank]; }
  [[nodiscard]] FERRY_HD Claim& claim(i32 rank, i32 lane) const { return claims_[rank * kTileTokens + lane]; }
  [[nodiscard]] FERRY_HD Slot& slot(i32 slot, i32 lane) const { return slots_[slot * kTileTokens + lane]; }

 private:
  TileShare* shares_;
  Claim* claims_;
  Slot* slots_;
};

namespace detail {

// How many (token, rank) pairs have a lower token than this lane's.
FERRY_HD i32 pairs_before(const TileShare* shares, i32 ranks, i32 lane, u32 sum_of_origins) {
  u32 pairs = 0;
  for (i32 rank = 0; rank < ranks; ++rank)
    pairs += shares[rank].first + count_bits_below(shares[rank].tokens, lane);
  return static_cast<i32>(pairs - sum_of_origins);
}

FERRY_HD void write_id(const IndexStep& step, std::byte* ids, i64 at, i32 id) {
  if (step.wide_ids) {
    reinterpret_cast<i64*>(ids)[at] = id;
  } else {
    reinterpret_cast<i32*>(ids)[at] = id;
  }
}

FERRY_HD void write_rank_slot(const IndexStep& step, i64 at, Slot slot) {
  write_id(step, step.out_ids, at, slot.place);
  if (step.out_weights != nullptr) step.out_weights[at] = slot.weight;
}

}  // namespace detail

FERRY_HD void write_slot(const RouteTables& route, const IndexStep& step, i32 arrival, i32 token, i32 number,
                         Slot slot) {
  if (step.tells_provenance) step.provenance.note_slot(route, arrival, token, number, slot.place);
  const i64 at = route.slot_at(arrival, number);
  if (!route.by_expert()) return detail::write_rank_slot(step, at, slot);
  route.slots[at] = slot;
  if (step.out_weights != nullptr && slot.place >= 0) step.out_weights[slot.place] = slot.weight;
}

FERRY_HD void copy_id(const IndexStep& step, i64 position, Seat seat) {
  if (step.provenance.ids_copy != nullptr)
    detail::write_id(step, step.provenance.ids_copy, position, seat.number);
}

// The share that this rank sends to `rank`, which also goes into the record.
FERRY_HD TileShare describe_share(const IndexStep& step, i32 tile, i32 rank) {
  const TileShare share = CountNotes{step.route, step.placement, step.self.counted()}.share(tile, rank);
  TileRecord(step, step.self.rank, tile).share(rank) = share;
  return share;
}

namespace detail {

FERRY_HD void list_terms(const IndexStep& step, i32 tile, i32 lane, const TileShare* shares) {
  const RouteTables& route = step.route;
  const TileRecord record(step, step.self.rank, tile);
  const i32 token = tile * kTileTokens + lane;
  const Seat* seats = route.seats + route.slot_at(token, 0);
  const auto slots_on = [&](i32 rank) {
    u32 slots = 0;
    for (i32 slot = 0; slot < route.topk; ++slot) slots |= (seats[slot].rank == rank ? 1U : 0U) << slot;
    return slots;
  };
  u32 last_slots = 0;
  for (i32 rank = 0; rank < step.self.ranks && step.by_last_slot; ++rank) {
    if (has_bit(shares[rank].tokens, lane)) last_slots |= 1U << last_bit(slots_on(rank));
  }
  const i32 first_term = pairs_before(shares, step.self.ranks, lane, step.self.counted().sum_of_token_bases);
  route.term_begin[token] = first_term;
  i32 term = first_term;
  for (i32 rank = 0; rank < step.self.ranks; ++rank) {
    const bool goes = has_bit(shares[rank].tokens, lane);
    const i32 index = shares[rank].first + count_bits_below(shares[rank].tokens, lane);
    if (step.provenance.token_rows != nullptr)
      step.provenance.token_rows[i64{token} * step.self.ranks + rank] = goes ? index : -1;
    if (!goes) continue;
    const u32 slots = slots_on(rank);
    const i32 number = step.by_last_slot ? first_term + count_bits_below(last_slots, last_bit(slots)) : term;
    record.claim(rank, lane) = {number, slots};
    route.terms[number] = {rank, index};
    ++term;
  }
  if (token == route.tokens - 1) route.head->terms = route.term_begin[route.tokens] = term;
}

}  // namespace detail

// Writes one token's terms and its part of the record. `shares` come from `describe_share`.
FERRY_HD void describe_token(const IndexStep& step, i32 tile, i32 lane, const TileShare* shares) {
  constexpr i32 kBatch = 8;  // slots whose loads are in flight together
  const RouteTables& route = step.route;
  const CountNotes notes{route, step.placement, step.self.counted()};
  const TileRecord record(step, step.self.rank, tile);
  const i32 token = tile * kTileTokens + lane;
  const Seat* seats = route.seats + route.slot_at(token, 0);

  for (i32 first = 0; first < route.topk; first += kBatch) {
    Slot batch[kBatch];
    for (i32 i = 0; i < kBatch; ++i) {
      const i32 slot = lesser(first + i, route.topk - 1);
      const Seat seat = seats[slot];
      batch[i] = {-1, step.weights.data == nullptr ? 1.0F : step.weights.get<float>(token, slot)};
      if (!seat.taken()) continue;
      batch[i].place = route.by_expert() ? notes.row(token, slot, seat)
                                         : seat.number - step.placement.first_seat(seat.rank);
    }
    for (i32 i = 0; i < kBatch; ++i) {
      if (first + i < route.topk) record.slot(first + i, lane) = batch[i];
    }
  }

  for (i32 slot = 0; slot < route.topk && step.provenance.ids_copy != nullptr; ++slot)
    copy_id(step, route.slot_at(token, slot), seats[slot]);
  detail::list_terms(step, tile, lane, shares);
}

// The share that `source` sends to this rank. `source_tiles` is how many tiles it has.
FERRY_HD TileShare read_share(const IndexStep& step, i32 tile, i32 source, i32 source_tiles) {
  if (tile >= source_tiles) return {0, step.self.counted().source_begin[source + 1]};
  return TileRecord(step, source, tile).share(step.self.rank);
}

// Writes the arrivals of one token number from every source. `shares` come from `read_share`.
FERRY_HD void read_token(const IndexStep& step, i32 tile, i32 lane, const TileShare* shares) {
  constexpr i32 kBatch = 8;
  i32 position =
      detail::pairs_before(shares, step.self.ranks, lane, step.self.counted().sum_of_source_begins);
  for (i32 source = 0; source < step.self.ranks; ++source) {
    if (!has_bit(shares[source].tokens, lane)) continue;
    const TileRecord record(step, source, tile);
    const Claim claim = record.claim(step.self.rank, lane);
    const i32 index = shares[source].first + count_bits_below(shares[source].tokens, lane);
    const i32 token = tile * kTileTokens + lane;
    step.route.arrivals[position++] = {index, source, token, claim.term};
    if (step.tells_provenance) step.provenance.note_arrival(step.route, index, source, token, claim.slots);
    const u32 read = step.all_weights ? ~0U >> (kMaxTopk - greater(step.route.topk, 1)) : claim.slots;
    for (i32 first = 0; first < step.route.topk; first += kBatch) {
      Slot batch[kBatch];
      for (i32 i = 0; i < kBatch; ++i) {
        batch[i] = has_bit(read, first + i) ? record.slot(first + i, lane) : Slot{-1, 0.0F};
      }
      for (i32 i = 0; i < kBatch; ++i) {
        if (!has_bit(claim.slots, first + i)) batch[i].place = -1;
        if (first + i < step.route.topk) write_slot(step.route, step, index, token, first + i, batch[i]);
      }
    }
  }
}

// Gives ids of -1 and weights of 0 to the rows from `first` on.
FERRY_HD void blank_rows_from(const Team& team, const IndexStep& step, i32 first) {
  const RouteTables& route = step.route;
  if (!route.by_expert()) {
    for_range(route.slot_at(first, team.index), route.slot_at(route.rows, 0), team.size,
              [&](i64 at) { detail::write_rank_slot(step, at, {-1, 0.0F}); });
  } else if (step.out_weights != nullptr) {
    for_range(first + team.index, route.rows, team.size, [&](i32 row) { step.out_weights[row] = 0.0F; });
  }
}

// By the lanes of one warp.
FERRY_HD void zero_weights(const Team& team, const IndexStep& step, const Gap& gap) {
  if (step.out_weights == nullptr) return;
  for_range(gap.begin + team.lane(), gap.end, Lanes::kCount, [&](i32 row) { step.out_weights[row] = 0.0F; });
}

FERRY_HD void write_count(const IndexStep& step, i32 expert, i32 count) {
  step.summary[summary::kCounts + expert] = count;
  if (step.expert_load != nullptr) Team::add(step.expert_load[expert], i64{count});
  if (step.provenance.load != nullptr) Team::add(step.provenance.load[expert], count);
}

// What reached this rank in the expert or the rank layout.
struct Totals {
  const i32* counts;
  const i32* offsets;
  i32 rows;
  i32 needed;
  i32 overflow;
};

// Writes the summary, the padding and the tail.
FERRY_HD void write_totals(const Team& team, const IndexStep& step, const Totals& totals) {
  const RouteTables& route = step.route;
  i32* offsets = step.summary + summary::kCounts + route.local_experts;
  team.for_each_by_lanes(route.local_experts, [&](i32 expert) {
    const i32 count = totals.counts[expert];
    const Gap gap{totals.offsets[expert] + count, totals.offsets[expert + 1]};
    if (route.by_expert()) zero_weights(team, step, gap);
    if (team.lane() != 0) return;
    write_count(step, expert, count);
    offsets[expert + 1] = gap.end;
    route.gaps[expert] = gap;
    if (step.provenance.expert_ends != nullptr)
      step.provenance.expert_ends[expert] = route.by_expert() ? gap.begin : gap.end;
  });
  blank_rows_from(team, step, totals.rows);
  if (team.index != team.size - 1) return;
  offsets[0] = 0;
  step.summary[summary::kRows] = totals.rows;
  step.summary[summary::kNeeded] = totals.needed;
  step.summary[summary::kOverflow] = totals.overflow;
}

// Writes everything that no token's lane does.
FERRY_HD void write_head_and_totals(const Team& team, const IndexStep& step, u64 number) {
  const RouteTables& route = step.route;
  const Counted& counted = step.self.counted();
  write_totals(team, step, {counted.counts, counted.offsets, counted.rows, counted.needed, counted.overflow});
  step.provenance.note_sources(team, route, counted.source_begin, step.self.ranks);
  if (team.index != team.size - 1) return;
  route.head->identity = number;
  route.head->arrivals = counted.source_begin[step.self.ranks];
  route.head->origins = route.head->small = 0;
  if (route.tokens == 0) route.head->terms = route.term_begin[0] = 0;
}

}  // namespace ferry
