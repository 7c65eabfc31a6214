#pragma once

#include "ops/moe/steps.h"

namespace ferry {

FERRY_HD i32 histogram_columns(const Placement& placement) { return placement.experts + placement.ranks; }

// Each rank's first seat, copied to fast memory before it is needed.
struct Seating {
  i32 first[kMaxRanks + 1];

  FERRY_HD void load(const ThreadGroup& threads, const Placement& placement) {
    threads.for_each(placement.ranks + 1, [&](i32 rank) { first[rank] = placement.first_seat(rank); });
  }
};

// Every rank's histogram and header for one step, as they lie in this rank's window, and what they are about.
struct Histograms {
  const DeviceComm& comm;
  const RouteTables& route;
  const MoeSignature& signature;
  const Seating& seating;
  const Header* headers;
  const i32* first;
  i32 stride;

  [[nodiscard]] FERRY_HD i32 columns() const { return signature.experts + comm.ranks; }
  [[nodiscard]] FERRY_HD i32 at(i32 source, i32 column) const { return first[source * stride + column]; }
  [[nodiscard]] FERRY_HD i32 local_expert(i32 seat) const { return seat - seating.first[comm.rank]; }
};

// The sums over all ranks' histograms, from which every row's address follows. All ranks see the same
// numbers, so all reach the same outcome. It lives in fast memory, shared by the thread group that fills it,
// where only its first `bytes` need to exist.
class PrefixSums {
 public:
  i32 needed[kMaxRanks];  // in the padded layout, by the fullest expert
  i32 capacities[kMaxRanks];
  i32 source_begin[kMaxRanks + 1];  // the first arrival from each rank
  i32 overflow;                     // 1 if any rank has too little room
  Outcome outcome;

  static i32 bytes(const Placement& placement, i32 local_experts) {
    const i32 kept = local_experts * placement.ranks <= kKept ? local_experts * placement.ranks : 0;
    const i32 cells = 2 * histogram_columns(placement) + local_experts + 1 + kept;
    return static_cast<i32>(sizeof(PrefixSums) - sizeof(cells_) + cells * sizeof(i32));
  }

  // For each column.
  [[nodiscard]] FERRY_HD i32* totals() { return &cells_[0]; }
  // For each column, from lower ranks; in the expert layout, counted from the output's start.
  [[nodiscard]] FERRY_HD i32* before(const Histograms& histograms) { return totals() + histograms.columns(); }
  // The rows before each local expert's; in the padded layout, only those in use.
  [[nodiscard]] FERRY_HD i32* offsets(const Histograms& histograms) {
    return totals() + i64{2} * histograms.columns();
  }

  // Ends with a barrier. Whatever the histograms hold, it touches nothing else.
  FERRY_HD void fill(const ThreadGroup& threads, const Histograms& histograms) {
    const i32 ranks = histograms.comm.ranks;
    threads.for_each(histograms.columns(), [&](i32 column) { add_column(histograms, column); });
    if (const i32 from_end = threads.size - 1 - threads.index; from_end < ranks) {
      for_range(from_end, ranks, threads.size,
                [&](i32 rank) { capacities[rank] = histograms.headers[rank].capacity; });
      overflow = 0;
      outcome = Outcome::kFine;
    }
    ThreadGroup::sync();
    threads.for_each_by_lanes(ranks, [&](i32 rank) { lay_out_groups(histograms, rank, threads.lane()); });
    ThreadGroup::sync();
  }

  // Leaves what the error and the poisoned outputs will say.
  FERRY_HD void report_overflow(const ThreadGroup& threads, const DeviceComm& comm) const {
    threads.for_each(comm.ranks,
                     [&](i32 rank) { moe_results(*comm.control_block).needed[rank] = needed[rank]; });
    if (threads.index != 0) return;
    moe_state(comm).counted.needed = needed[comm.rank];
  }

  [[nodiscard]] FERRY_HD i32 source_of(i32 arrival, i32 ranks) const {
    i32 source = 0;
    for (u32 span = ranks; span > 1; span -= span / 2) {
      if (source_begin[source + span / 2] <= arrival) source += static_cast<i32>(span / 2);
    }
    return source;
  }

  // The rows that one of this rank's seats gets from ranks below `source`.
  [[nodiscard]] FERRY_HD i32 earlier(const Histograms& histograms, i32 source, i32 seat) {
    if (keeps_earlier(histograms))
      return kept_earlier(
          histograms)[source * histograms.route.local_experts + histograms.local_expert(seat)];
    i32 rows = 0;
    for_range(0, source, 1, [&](i32 lower) { rows += histograms.at(lower, seat); });
    return rows;
  }

 private:
  static constexpr i32 kKept = 2048;

  // Sums past the limit stop here, so that they are refused and not wrapped round.
  static constexpr i32 kTooMany = kMaxRows + 1;

  FERRY_HD static bool keeps_earlier(const Histograms& histograms) {
    return histograms.route.local_experts * histograms.comm.ranks <= kKept;
  }

  // [source, local expert]
  [[nodiscard]] FERRY_HD i32* kept_earlier(const Histograms& histograms) {
    return offsets(histograms) + histograms.route.local_experts + 1;
  }

  FERRY_HD void add_column(const Histograms& histograms, i32 column) {
    constexpr i32 kBatch = 8;  // loads in flight
    const DeviceComm& comm = histograms.comm;
    const i32 local = histograms.local_expert(column);
    const bool own_seat = local >= 0 && local < histograms.route.local_experts && keeps_earlier(histograms);
    const bool own_rank = column == histograms.signature.experts + comm.rank;
    // This rank's own columns also keep what precedes each source.
    i32* running = own_rank ? source_begin : kept_earlier(histograms) + (own_seat ? local : 0);
    const i32 stride = own_rank ? 1 : histograms.route.local_experts;
    i32 total = 0;
    i32 lower = 0;
    for_range(0, comm.ranks, kBatch, [&](i32 first) {
      i32 batch[kBatch];
      for (i32 i = 0; i < kBatch; ++i) batch[i] = histograms.at(min(first + i, comm.ranks - 1), column);
      for (i32 i = 0; i < kBatch; ++i) {
        const bool counts = first + i < comm.ranks;
        const i32 at = (first + i) * stride;
        if (counts && (own_rank || own_seat)) running[at] = total;
        lower = first + i == comm.rank ? total : lower;
        total = min(total + (counts ? batch[i] : 0), kTooMany);
      }
    });
    totals()[column] = total;
    before(histograms)[column] = lower;
    if (own_rank) source_begin[comm.ranks] = total;
  }

  FERRY_HD void lay_out_groups(const Histograms& histograms, i32 rank, i32 lane) {
    const RouteTables& route = histograms.route;
    const i32 first = histograms.seating.first[rank];
    const i32 experts = histograms.seating.first[rank + 1] - first;
    const u32 align = histograms.signature.align;
    const bool own = rank == histograms.comm.rank;
    u32 rows = 0;
    i32 fullest = 0;
    for_range(0, experts, Lanes::kCount, [&](i32 done) {
      const i32 expert = done + lane;
      const i32 total = expert < experts ? totals()[first + expert] : 0;
      fullest = max(fullest, total);
      const u32 size = route.padded() ? min(total, route.group_rows)
                       : align == 1   ? total
                                      : round_up<u32>(total, align);
      const u32 start = Lanes::scan(size, rows, kTooMany);
      if (expert >= experts) return;
      if (own) offsets(histograms)[expert] = static_cast<i32>(start);
      if (!route.padded())
        before(histograms)[first + expert] =
            static_cast<i32>(min<u32>(before(histograms)[first + expert] + start, kTooMany));
    });
    fullest = Lanes::largest(fullest);
    if (lane != 0) return;
    if (own) offsets(histograms)[experts] = static_cast<i32>(rows);
    const i32 need = route.padded()      ? fullest
                     : route.by_expert() ? static_cast<i32>(rows)
                                         : totals()[histograms.signature.experts + rank];
    needed[rank] = need;
    if (need <= capacities[rank]) return;
    overflow = 1;
    if (histograms.signature.leaves_out == 0 || need > kMaxRows) outcome = Outcome::kOverflowed;
  }

  i32 cells_[2 * kMaxHistogramColumns + kMaxExperts + 1 + kKept];
};

}  // namespace ferry
