#pragma once

#include "ops/moe/plan/counting.h"

// The arithmetic of an index step. A home rank describes each tile of its tokens in a slot of its ring, and
// every rank reads its own part of that. A token's place in its tile is its lane.
namespace ferry {

// What one rank needs to know about one token.
struct alignas(8) TileTokenMeta {
  i32 term;
  u32 slots;  // the top-k slots whose experts are on the rank
};

class TileRecord {
 public:
  FERRY_HD TileRecord(const IndexStep& step, i32 home, i32 tile)
      : shares_(reinterpret_cast<TileMask*>(step.ring.memory(step.comm.window_of(home), tile))),
        claims_(reinterpret_cast<TileTokenMeta*>(shares_ + step.comm.ranks)),
        slots_(reinterpret_cast<Slot*>(claims_ + i64{step.comm.ranks} * kTileTokens)),
        topk_(step.route.topk) {}

  FERRY_HD static i32 bytes(i32 ranks, i32 topk) {
    return static_cast<i32>(ranks * sizeof(TileMask) +
                            (ranks * sizeof(TileTokenMeta) + topk * sizeof(Slot)) * kTileTokens);
  }

  [[nodiscard]] FERRY_HD TileMask& share(i32 rank) const { return shares_[rank]; }
  [[nodiscard]] FERRY_HD TileTokenMeta& claim(i32 rank, i32 lane) const {
    return claims_[rank * kTileTokens + lane];
  }
  [[nodiscard]] FERRY_HD Slot& slot(i32 lane, i32 slot) const { return slots_[lane * topk_ + slot]; }

 private:
  TileMask* shares_;
  TileTokenMeta* claims_;
  Slot* slots_;
  i32 topk_;
};

namespace detail {

// How many (token, rank) pairs have a lower token than this lane's.
FERRY_HD i32 pairs_before(const TileMask* shares, i32 ranks, i32 lane, u32 sum_of_origins) {
  u32 pairs = 0;
  for_range(0, ranks, 1, [&](i32 rank) { pairs += shares[rank].index_of(lane); });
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
FERRY_HD TileMask describe_share(const IndexStep& step, i32 tile, i32 rank) {
  const TileMask share =
      CountNotes{step.route, step.placement, moe_state(step.comm).counted}.share(tile, rank);
  TileRecord(step, step.comm.rank, tile).share(rank) = share;
  return share;
}

// Writes one top-k slot's part of the record.
FERRY_HD void describe_slot(const IndexStep& step, const TileRecord& record, i32 token, i32 number) {
  const RouteTables& route = step.route;
  const Seat seat = route.seats[route.slot_at(token, number)];
  Slot slot{-1, step.weights.data == nullptr ? 1.0F : step.weights.get<float>(token, number)};
  if (seat.taken()) {
    slot.place = route.by_expert() ? CountNotes{route, step.placement, moe_state(step.comm).counted}.row(
                                         token, number, seat)
                                   : seat.number - step.placement.first_seat(seat.rank);
  }
  record.slot(token % kTileTokens, number) = slot;
  copy_id(step, route.slot_at(token, number), seat);
}

// Writes one token's terms and its claims. `shares` come from `describe_share`.
FERRY_HD void describe_token(const IndexStep& step, const TileRecord& record, i32 token,
                             const TileMask* shares) {
  constexpr i32 kHeld = 8;  // slots whose ranks stay in registers
  const RouteTables& route = step.route;
  const i32 lane = token % kTileTokens;
  const Seat* seats = route.seats + route.slot_at(token, 0);
  i32 held[kHeld];
  for (i32 slot = 0; slot < kHeld; ++slot) held[slot] = slot < route.topk ? seats[slot].rank : -1;
  const auto slots_on = [&](i32 rank) {
    u32 slots = 0;
    for (i32 slot = 0; slot < kHeld; ++slot) slots |= (held[slot] == rank ? 1U : 0U) << slot;
    for_range(kHeld, route.topk, 1, [&](i32 slot) { slots |= (seats[slot].rank == rank ? 1U : 0U) << slot; });
    return slots;
  };
  u32 last_slots = 0;
  for_range(0, step.by_last_slot ? step.comm.ranks : 0, 1, [&](i32 rank) {
    if (has_bit(shares[rank].tokens, lane)) last_slots |= 1U << last_bit(slots_on(rank));
  });
  const i32 first_term =
      detail::pairs_before(shares, step.comm.ranks, lane, moe_state(step.comm).counted.sum_of_token_bases);
  route.term_begin[token] = first_term;
  i32 term = first_term;
  for_range(0, step.comm.ranks, 1, [&](i32 rank) {
    const bool goes = has_bit(shares[rank].tokens, lane);
    const i32 index = shares[rank].index_of(lane);
    if (step.provenance.token_rows != nullptr)
      step.provenance.token_rows[i64{token} * step.comm.ranks + rank] = goes ? index : -1;
    if (!goes) return;
    const u32 slots = slots_on(rank);
    const i32 number = step.by_last_slot ? first_term + count_bits_below(last_slots, last_bit(slots)) : term;
    record.claim(rank, lane) = {number, slots};
    route.terms[number] = {rank, index};
    ++term;
  });
  if (token == route.tokens - 1) route.head->terms = route.term_begin[route.tokens] = term;
}

// The share that `source` sends to this rank. `source_tiles` is how many tiles it has.
FERRY_HD TileMask read_share(const IndexStep& step, i32 tile, i32 source, i32 source_tiles) {
  if (tile >= source_tiles) return {0, moe_state(step.comm).counted.source_begin[source + 1]};
  return TileRecord(step, source, tile).share(step.comm.rank);
}

// Where the arrivals of one token number start in the route's list. `shares` come from `read_share`.
FERRY_HD i32 first_position(const IndexStep& step, i32 lane, const TileMask* shares) {
  return detail::pairs_before(shares, step.comm.ranks, lane,
                              moe_state(step.comm).counted.sum_of_source_begins);
}

FERRY_HD void write_arrival(const IndexStep& step, const RouteTables& route, i32 position,
                            const Arrival& arrival, u32 slots) {
  route.arrivals[position] = arrival;
  if (step.tells_provenance)
    step.provenance.note_arrival(route, arrival.index, arrival.source, arrival.token, slots);
}

// What a rank learns of a top-k slot. It is `claimed` if its expert is there.
FERRY_HD Slot as_seen(const IndexStep& step, Slot slot, bool claimed) {
  return {claimed ? slot.place : -1, claimed || step.all_weights ? slot.weight : 0.0F};
}

// Gives ids and tokens of -1, and weights of 0, to the rows from `first` on.
FERRY_HD void blank_rows_from(const ThreadGroup& threads, const IndexStep& step, i32 first) {
  const RouteTables& route = step.route;
  if (step.provenance.row_tokens != nullptr)
    for_range(first + threads.index, route.rows, threads.size,
              [&](i32 row) { step.provenance.row_tokens[row] = -1; });
  if (!route.by_expert()) {
    for_range(route.slot_at(first, threads.index), route.slot_at(route.rows, 0), threads.size,
              [&](i64 at) { detail::write_rank_slot(step, at, {-1, 0.0F}); });
  } else if (step.out_weights != nullptr) {
    for_range(first + threads.index, route.rows, threads.size,
              [&](i32 row) { step.out_weights[row] = 0.0F; });
  }
}

// By the lanes of one warp.
FERRY_HD void zero_weights(const ThreadGroup& threads, const IndexStep& step, const Gap& gap) {
  if (step.out_weights == nullptr) return;
  for_range(gap.begin + threads.lane(), gap.end, Lanes::kCount,
            [&](i32 row) { step.out_weights[row] = 0.0F; });
}

FERRY_HD void write_count(const IndexStep& step, i32 expert, i32 count) {
  step.summary[summary::kCounts + expert] = count;
  if (step.expert_load != nullptr) ThreadGroup::add(step.expert_load[expert], i64{count});
  if (step.provenance.load != nullptr) ThreadGroup::add(step.provenance.load[expert], count);
}

// The start of the summary.
FERRY_HD void write_room(const IndexStep& step, i32 rows, i32 needed, i32 overflow) {
  step.summary[summary::kRows] = rows;
  step.summary[summary::kNeeded] = needed;
  step.summary[summary::kOverflow] = overflow;
  step.summary[summary::kCounts - 1] = 0;  // unused, but in the storage of `counts`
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
FERRY_HD void write_totals(const ThreadGroup& threads, const IndexStep& step, const Totals& totals) {
  const RouteTables& route = step.route;
  i32* offsets = step.summary + summary::kCounts + route.local_experts;
  threads.for_each_by_lanes(route.local_experts, [&](i32 expert) {
    const i32 count = totals.counts[expert];
    const Gap gap{totals.offsets[expert] + count, totals.offsets[expert + 1]};
    if (route.by_expert()) zero_weights(threads, step, gap);
    if (threads.lane() != 0) return;
    write_count(step, expert, count);
    offsets[expert + 1] = gap.end;
    route.gaps[expert] = gap;
    if (step.provenance.expert_ends != nullptr)
      step.provenance.expert_ends[expert] = route.by_expert() ? gap.begin : gap.end;
  });
  blank_rows_from(threads, step, totals.rows);
  if (threads.index != threads.size - 1) return;
  offsets[0] = 0;
  write_room(step, totals.rows, totals.needed, totals.overflow);
}

// Writes everything that no token's lane does.
FERRY_HD void write_head_and_totals(const ThreadGroup& threads, const IndexStep& step, u64 number) {
  const RouteTables& route = step.route;
  const Counted& counted = moe_state(step.comm).counted;
  write_totals(threads, step,
               {counted.counts, counted.offsets, counted.rows, counted.needed, counted.overflow});
  step.provenance.note_sources(threads, route, counted.source_begin, step.comm.ranks);
  if (threads.index != threads.size - 1) return;
  route.head->identity = number;
  route.head->exchange = step.comm.tag;
  route.head->arrivals = counted.source_begin[step.comm.ranks];
  route.head->origins = route.head->small = 0;
  if (route.tokens == 0) route.head->terms = route.term_begin[0] = 0;
}

}  // namespace ferry
