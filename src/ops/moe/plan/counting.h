#pragma once

#include "ferry/extras.h"
#include "ops/moe/plan/prefix_sums.h"

// The arithmetic of a count step. Every address comes from a prefix sum, so it depends on the routing alone.
namespace ferry {

// Reads the notes of a finished count.
struct CountNotes {
  const RouteTables& route;
  const Placement& placement;
  const Counted& counted;

  // Where the first row or token of `tile`'s segment lands, for one column of the histogram.
  [[nodiscard]] FERRY_HD i32 segment_base(i32 tile, i32 column) const {
    const i64 segment = tile / route.segment_tiles;
    return counted.bases[column] + route.segment_histograms[segment * histogram_columns(placement) + column];
  }

  // With `first` as an index among the rank's arrivals.
  [[nodiscard]] FERRY_HD TileMask share(i32 tile, i32 rank) const {
    const TileMask noted = route.shares[i64{tile} * placement.ranks + rank];
    return {noted.tokens, noted.first + segment_base(tile, placement.experts + rank)};
  }

  // The output row, on the seat's rank, that a slot fills.
  [[nodiscard]] FERRY_HD i32 row(i32 token, i32 slot, Seat seat) const {
    const i32 tile = token / kTileTokens;
    if (route.by_expert()) return segment_base(tile, seat.number) + route.places[route.slot_at(token, slot)];
    return share(tile, seat.rank).index_of(token % kTileTokens);
  }
};

// Sets `bad` if the slot's id is out of range.
FERRY_HD Seat seat_of_id(const CountStep& step, i32 token, i32 slot, bool& bad) {
  const i64 id = id_at(step.ids, step.wide_ids, token, slot);
  const bool too_large = id >= step.placement.experts - step.placement.spare;
  bad = (id < -1 && !step.any_negative_id) || (too_large && !step.route.by_ranks);
  return id < 0 || too_large ? Seat{} : step.placement.seat_for(static_cast<i32>(id), step.comm.rank, token);
}

// For a route by ranks.
FERRY_HD bool goes_to(const CountStep& step, i32 token, i32 rank) {
  return step.chosen_ranks.get<u8>(token, rank) != 0 && step.placement.masked[rank] == 0;
}

// The seat that a slot counts for.
FERRY_HD Seat seat_to_count(const CountStep& step, i32 token, i32 slot, bool& bad) {
  if (!step.second_count) return seat_of_id(step, token, slot, bad);
  const Seat seat = step.route.seats[step.route.slot_at(token, slot)];
  if (!seat.taken()) return seat;
  const CountNotes first{step.route, step.placement, moe_state(step.comm).counted};
  return first.row(token, slot, seat) < first.counted.capacities[seat.rank] ? seat : Seat{};
}

// `position` counts slots from the first token's first. In a route by ranks it is a token that has too many.
FERRY_HD void report_bad_id(const CountStep& step, i64 position, Header& header) {
  const RouteTables& route = step.route;
  header.fault = Fault::kBadInput;
  header.fault_place = static_cast<i32>(route.by_ranks ? position : position / route.topk);
  header.fault_value = route.by_ranks ? kTooManyChoices
                                      : id_at(step.ids, step.wide_ids, header.fault_place,
                                              static_cast<i32>(position % route.topk));
}

FERRY_HD Seat chosen_seat(const SlotDispatchStep& step, i32 token, i32 slot, bool& bad) {
  const RouteTables& route = step.rows.route;
  return step.plans ? seat_of_id(step.count, token, slot, bad) : route.seats[route.slot_at(token, slot)];
}

FERRY_HD float chosen_weight(const SlotDispatchStep& step, i32 token, i32 slot) {
  return step.index.weights.data == nullptr ? 1.0F : step.index.weights.get<float>(token, slot);
}

// What the route must remember about a slot, whatever the peers chose.
FERRY_HD void keep_choice(const SlotDispatchStep& step, i32 position, Seat seat, float weight) {
  if (!step.plans) return;
  step.rows.route.seats[position] = seat;
  if (step.rows.route.padded()) step.rows.route.weights[position] = weight;
}

// Turns the segments' histograms into what precedes each segment, and leaves this rank's totals in `totals`.
// The rank layout has no use for what precedes a seat's rows.
FERRY_HD void scan_segments(const ThreadGroup& threads, const CountStep& step, i32* totals) {
  constexpr i32 kBatch = 32;  // loads in flight
  const i32 columns = histogram_columns(step.placement);
  threads.for_each(columns, [&](i32 column) {
    const bool keeps = step.route.by_expert() || column >= step.placement.experts;
    const auto cell = [&](i32 segment) -> i32& {
      return step.route.segment_histograms[segment * columns + column];
    };
    i32 total = 0;
    for_range(0, step.route.segments, kBatch, [&](i32 first) {
      const i32 left = step.route.segments - first;
      i32 batch[kBatch];
      for (i32 i = 0; i < kBatch; ++i) batch[i] = i < left ? cell(first + i) : 0;
      for (i32 i = 0; i < kBatch; ++i) {
        if (keeps && i < left) cell(first + i) = total;
        total += batch[i];
      }
    });
    const bool given = step.route.by_ranks && column < step.placement.experts;
    totals[column] = given ? min(max(step.given_counts[column], 0), kMaxRows) : total;
  });
}

// Fast memory for a count step, shared by the thread group.
struct CountScratch {
  Seating seating;
  PrefixSums prefix_sums;

  // That need to exist.
  static i32 bytes(const CountStep& step) {
    return i32{sizeof(Seating)} + PrefixSums::bytes(step.placement, step.route.local_experts);
  }
};

namespace detail {

FERRY_HD void note_own_totals(const CountStep& step, const PrefixSums& prefix_sums, const i32* before) {
  const DeviceComm& comm = step.comm;
  Counted& counted = moe_state(comm).counted;
  u32 sum_of_source_begins = 0;
  u32 sum_of_token_bases = 0;
  for (i32 rank = 0; rank < comm.ranks; ++rank) {
    counted.source_begin[rank] = prefix_sums.source_begin[rank];
    counted.capacities[rank] = prefix_sums.capacities[rank];
    sum_of_source_begins += prefix_sums.source_begin[rank];
    sum_of_token_bases += before[step.placement.experts + rank];
  }
  counted.source_begin[comm.ranks] = prefix_sums.source_begin[comm.ranks];
  counted.sum_of_source_begins = sum_of_source_begins;
  counted.sum_of_token_bases = sum_of_token_bases;
  counted.rows = prefix_sums.needed[comm.rank];
  if (!step.second_count) {
    counted.needed = counted.rows;
    counted.overflow = prefix_sums.overflow;
  }
  if (step.serial != 0) {
    moe_results(*comm.control_block).arrivals = prefix_sums.source_begin[comm.ranks];
    moe_results(*comm.control_block).rows = prefix_sums.needed[comm.rank];
  }
}

}  // namespace detail

// Once every histogram is in, fills `Counted`.
FERRY_HD Outcome settle_counts(const ThreadGroup& threads, const CountStep& step, u64 number,
                               CountScratch& scratch) {
  const DeviceComm& comm = step.comm;
  const Window own = comm.window();
  PrefixSums& prefix_sums = scratch.prefix_sums;
  const Histograms histograms{comm,
                              step.route,
                              moe_signature(step.header),
                              scratch.seating,
                              &own.header(number, 0),
                              histogram_in(own, number, 0),
                              2 * kMaxHistogramColumns};
  prefix_sums.fill(threads, histograms);

  if (threads.index == threads.size - 1)
    detail::note_own_totals(step, prefix_sums, prefix_sums.before(histograms));
  for (i32 column = threads.index; column < histogram_columns(step.placement); column += threads.size) {
    moe_state(comm).counted.bases[column] = prefix_sums.before(histograms)[column];
  }
  const i32* own_totals = prefix_sums.totals() + scratch.seating.first[comm.rank];
  for (i32 expert = threads.index; expert <= step.route.local_experts; expert += threads.size) {
    moe_state(comm).counted.offsets[expert] = prefix_sums.offsets(histograms)[expert];
    if (expert == step.route.local_experts) break;
    moe_state(comm).counted.counts[expert] = own_totals[expert];
    if (step.serial != 0) moe_results(*comm.control_block).counts[expert] = own_totals[expert];
  }

  const Outcome outcome = prefix_sums.outcome;
  if (outcome != Outcome::kFine) prefix_sums.report_overflow(threads, comm);
  return outcome;
}

}  // namespace ferry
