#pragma once

#include "protocol/steps.h"

namespace ferry {

FERRY_HD i32 tally_columns(const Placement& placement) { return placement.experts + placement.ranks; }

// Every rank's tally and header for one step, as they lie in this rank's window.
struct Tallies {
  const i32* first;
  i64 stride;
  const Header* headers;

  [[nodiscard]] FERRY_HD i32 at(i32 source, i32 column) const { return first[source * stride + column]; }
};

// Each rank's first seat, copied to fast memory before it is needed.
struct Seating {
  i32 first[kMaxRanks + 1];

  FERRY_HD void load(const Team& team, const Placement& placement) {
    for (i32 rank = team.index; rank <= placement.ranks; rank += team.size)
      first[rank] = placement.first_seat(rank);
  }
};

// The sums over all ranks' tallies, from which every row's address follows. All ranks see the same numbers,
// so all reach the same outcome. It lives in fast memory, shared by the team that fills it.
class Ledger {
 public:
  i32 totals[kMaxTallyColumns];
  i32 before[kMaxTallyColumns];  // from lower ranks; in the expert layout, counted from the output's start
  i32 offsets[kMaxExperts + 1];  // rows before each local expert's; in the padded layout, only those in use
  i32 needed[kMaxRanks];         // in the padded layout, by the fullest expert
  i32 capacities[kMaxRanks];
  i32 source_begin[kMaxRanks + 1];  // the first arrival from each rank

  // Ends with a barrier.
  FERRY_HD void fill(const Team& team, const CountStep& step, const Seating& seating,
                     const Tallies& tallies) {
    add_tallies(team, step, seating, tallies);
    Team::sync();
    for (i32 rank = team.index; rank < step.self.ranks; rank += team.size)
      lay_out_groups(step, seating, rank);
    Team::sync();
  }

  [[nodiscard]] FERRY_HD bool overflows(i32 ranks) const {
    bool overflow = false;
    for (i32 rank = 0; rank < ranks; ++rank) overflow |= needed[rank] > capacities[rank];
    return overflow;
  }

  [[nodiscard]] FERRY_HD Outcome outcome(const CountStep& step) const {
    bool fits = true;
    for (i32 rank = 0; rank < step.self.ranks; ++rank) {
      fits &= needed[rank] <= (step.header.signature.drops != 0 ? kMaxRows : capacities[rank]);
    }
    return fits ? Outcome::kFine : Outcome::kOverflowed;
  }

  // Leaves what the error and the spoilt outputs will say.
  FERRY_HD void report_overflow(const Team& team, const Self& self) const {
    for (i32 rank = team.index; rank < self.ranks; rank += team.size) self.board->needed[rank] = needed[rank];
    if (team.index != 0) return;
    self.counted().needed = needed[self.rank];
    self.counted().overflow = 1;
  }

  [[nodiscard]] FERRY_HD i32 source_of(i32 arrival, i32 ranks) const {
    i32 source = 0;
    for (i32 span = ranks; span > 1; span -= span / 2) {
      if (source_begin[source + span / 2] <= arrival) source += span / 2;
    }
    return source;
  }

  // The rows that one of this rank's seats gets from ranks below `source`.
  [[nodiscard]] FERRY_HD i32 earlier(const CountStep& step, const Seating& seating, const Tallies& tallies,
                                     i32 source, i32 seat) const {
    if (keeps_earlier(step))
      return earlier_[source * step.route.local_experts + seat - seating.first[step.self.rank]];
    i32 rows = 0;
    for (i32 lower = 0; lower < source; ++lower) rows += tallies.at(lower, seat);
    return rows;
  }

 private:
  // Sums past the limit stop there, so that they are refused and not wrapped round.
  FERRY_HD static i32 saturate(i64 count) { return static_cast<i32>(lesser<i64>(count, i64{kMaxRows} + 1)); }

  // False only if this rank owns far more than its share of the experts.
  FERRY_HD static bool keeps_earlier(const CountStep& step) {
    return step.route.local_experts * step.self.ranks <= kMaxTallyColumns;
  }

  FERRY_HD void add_tallies(const Team& team, const CountStep& step, const Seating& seating,
                            const Tallies& tallies) {
    const Self& self = step.self;
    const i32 local_experts = step.route.local_experts;
    for (i32 column = team.index; column < tally_columns(step.placement); column += team.size) {
      const i32 local = column - seating.first[self.rank];
      const bool own_seat = local >= 0 && local < local_experts && keeps_earlier(step);
      const bool own_rank = column == step.placement.experts + self.rank;
      i32* running = own_rank ? source_begin : own_seat ? earlier_ + local : nullptr;
      add_column(self, tallies, column, running, own_rank ? 1 : local_experts);
      if (own_rank) source_begin[self.ranks] = totals[column];
    }
    for (i32 rank = team.size - 1 - team.index; rank < self.ranks; rank += team.size) {
      capacities[rank] = tallies.headers[rank].capacity;
    }
  }

  // Leaves what precedes each source in `running`, `stride` words apart, unless that is null.
  FERRY_HD void add_column(const Self& self, const Tallies& tallies, i32 column, i32* running, i64 stride) {
    constexpr i32 kBatch = 8;  // loads in flight
    i32 total = 0;
    for (i32 first = 0; first < self.ranks; first += kBatch) {
      i32 batch[kBatch];
      for (i32 i = 0; i < kBatch; ++i) batch[i] = first + i < self.ranks ? tallies.at(first + i, column) : 0;
      for (i32 i = 0; i < kBatch; ++i) {
        if (first + i == self.rank) before[column] = total;
        if (running != nullptr && first + i < self.ranks) running[(first + i) * stride] = total;
        total = lesser(total + batch[i], kMaxRows + 1);
      }
    }
    totals[column] = total;
  }

  FERRY_HD void lay_out_groups(const CountStep& step, const Seating& seating, i32 rank) {
    const RouteTables& route = step.route;
    const i32 first = seating.first[rank];
    const i32 experts = seating.first[rank + 1] - first;
    const u32 align = step.header.signature.align;
    const bool own = rank == step.self.rank;
    i32 start = 0;
    i32 fullest = 0;
    for (i32 expert = 0; expert < experts; ++expert) {
      if (own) offsets[expert] = start;
      const i32 total = totals[first + expert];
      fullest = greater(fullest, total);
      if (route.padded()) {
        start += lesser(total, route.group_rows);
        continue;
      }
      before[first + expert] = saturate(i64{before[first + expert]} + start);
      start = saturate(i64{start} + (align == 1 ? total : round_up<u32>(total, align)));
    }
    if (own) offsets[experts] = start;
    needed[rank] = route.padded()      ? fullest
                   : route.by_expert() ? start
                                       : totals[step.placement.experts + rank];
  }

  i32 earlier_[kMaxTallyColumns];  // [source, local expert]
};

}  // namespace ferry
