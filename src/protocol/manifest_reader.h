#pragma once

#include "protocol/indexing.h"

// The receiving half of a dispatch through the slots: with all manifests in, every address is known.
namespace ferry {

FERRY_HD Tallies tallies_in(const Bank& bank, const Self& self, const Header* headers) {
  return {bank.manifest(0).tally, self.layout.slots.manifest_bytes / i64{sizeof(i32)}, headers};
}

class ManifestReader {
 public:
  // The ledger has been filled from the same bank.
  FERRY_HD ManifestReader(const SlotDispatchStep& step, const Seating& seating, const Ledger& ledger,
                          i32 bank, const Header* headers)
      : step_(step),
        self_(step.rows.self),
        route_(step.rows.route),
        seating_(seating),
        ledger_(ledger),
        bank_(self_.window().bank(bank)),
        headers_(headers) {}

  // What one source sent for one of its tokens.
  struct Parcel {
    i32 source;
    const Entry* entry;
    const Choice* choices;
  };

  [[nodiscard]] FERRY_HD i32 arrivals() const { return ledger_.source_begin[self_.ranks]; }

  [[nodiscard]] FERRY_HD Parcel parcel(i32 arrival) const {
    const i32 source = ledger_.source_of(arrival, self_.ranks);
    const Manifest manifest = bank_.manifest(source);
    const i32 entry = arrival - ledger_.source_begin[source];
    return {source, manifest.entries + entry, manifest.choices + route_.slot_at(entry, 0)};
  }

  // The output row that a choice fills, or -1 if it is dropped. Not for the rank layout.
  [[nodiscard]] FERRY_HD i32 row_of(i32 source, const Choice& choice) const {
    const Tallies tallies = tallies_in(bank_, self_, headers_);
    const i32 place = ledger_.earlier(step_.count, seating_, tallies, source, choice.seat) + choice.place;
    const i32 expert = choice.seat - seating_.first[self_.rank];
    return route_.padded() ? padded_row(expert, place) : ledger_.offsets[expert] + place;
  }

  // The row that one of this rank's own picks fills on its expert's rank, or -1. In the layouts with one term
  // for each (token, rank), it is the number of the arrival there.
  [[nodiscard]] FERRY_HD i32 row_of(const Pick& pick) const {
    const Seat seat = pick.seat;
    if (!route_.padded()) return ledger_.before[step_.count.placement.experts + seat.rank] + pick.entry;
    return padded_row(seat.number - seating_.first[seat.rank], ledger_.before[seat.number] + pick.place);
  }

  // The rows that pad a group in the expert layout.
  [[nodiscard]] FERRY_HD Gap gap(i32 expert) const {
    return {ledger_.offsets[expert] + ledger_.totals[seating_.first[self_.rank] + expert],
            ledger_.offsets[expert + 1]};
  }

  // Completes the route, and writes every output but the rows.
  FERRY_HD void write_route(const Team& team, u64 number) const {
    for (i32 at = team.index; at < arrivals() * route_.topk; at += team.size) {
      write_arrival_slot(at / route_.topk, at % route_.topk);
    }
    const Team homes = team.turned(2);
    for (i32 at = homes.index; at < route_.tokens * route_.topk; at += homes.size) write_term(at);
    if (route_.padded()) {
      write_padded_totals(team.turned(3));
    } else {
      const i32* counts = ledger_.totals + seating_.first[self_.rank];
      const i32 rows = ledger_.needed[self_.rank];
      write_totals(team.turned(3), step_.index, {counts, ledger_.offsets, rows, rows, 0});
    }
    if (team.turned(1).index != 0) return;
    const i32 terms = route_.padded() ? route_.tokens * route_.topk : route_.term_begin[route_.tokens];
    *route_.head = {number, terms, arrivals(), route_.padded() ? ledger_.offsets[route_.local_experts] : 0,
                    1};
  }

 private:
  [[nodiscard]] FERRY_HD i32 padded_row(i32 expert, i32 place) const {
    return place < route_.group_rows ? expert * route_.group_rows + place : -1;
  }

  // An arrival's place in the order by (token, source).
  [[nodiscard]] FERRY_HD i32 position_of(i32 source, i32 token) const {
    const i32 tile = token / kTileTokens;
    const i32 lane = token % kTileTokens;
    i32 position = 0;
    FERRY_UNROLL_8
    for (i32 each = 0; each < self_.ranks; ++each) {
      TileShare share = bank_.manifest(each).shares[tile];
      if (tile * kTileTokens >= headers_[each].panel_items) {
        share = {0, ledger_.source_begin[each + 1] - ledger_.source_begin[each]};
      }
      position += share.first + count_bits_below(share.tokens, lane) +
                  (each < source && has_bit(share.tokens, lane) ? 1 : 0);
    }
    return position;
  }

  FERRY_HD void write_arrival_slot(i32 arrival, i32 number) const {
    const Parcel from = parcel(arrival);
    const Entry entry = *from.entry;
    const Choice choice = from.choices[number];
    const i32 expert = choice.seat - seating_.first[self_.rank];
    Slot slot{-1, 0.0F};
    if (has_bit(entry.slots, number))
      slot = {route_.by_expert() ? row_of(from.source, choice) : expert, choice.weight};
    write_slot(step_.index, arrival, number, slot);
    if (route_.padded() && slot.place >= 0) {
      const i32 used_before = ledger_.offsets[expert] + slot.place - expert * route_.group_rows;
      route_.origins[used_before] = {slot.place, from.source, entry.term + number};
    }
    if (number == 0)
      route_.arrivals[position_of(from.source, entry.token)] = {arrival, from.source, entry.token,
                                                                entry.term};
  }

  FERRY_HD void write_term(i32 position) const {
    const Pick pick = bank_.picks()[position];
    if (route_.padded()) {
      const i32 row = pick.seat.taken() ? row_of(pick) : -1;
      route_.terms[position] = {row < 0 ? -1 : pick.seat.rank, row};
    } else if (pick.term >= 0) {
      route_.terms[pick.term] = {pick.seat.rank, row_of(pick)};
    }
  }

  FERRY_HD void write_padded_totals(const Team& team) const {
    const IndexStep& outputs = step_.index;
    const i32* used = ledger_.offsets;
    for (i32 expert = team.index; expert <= route_.local_experts; expert += team.size) {
      outputs.summary[summary::kCounts + route_.local_experts + expert] = expert * route_.group_rows;
      if (expert < route_.local_experts) write_count(outputs, expert, used[expert + 1] - used[expert]);
    }
    for (i32 row = team.index; row < route_.rows && outputs.out_weights != nullptr; row += team.size) {
      const i32 expert = row / route_.group_rows;
      if (row - expert * route_.group_rows >= used[expert + 1] - used[expert])
        outputs.out_weights[row] = 0.0F;
    }
    if (team.index != 0) return;
    outputs.summary[summary::kRows] = used[route_.local_experts];
    outputs.summary[summary::kNeeded] = ledger_.needed[self_.rank];
    outputs.summary[summary::kOverflow] = ledger_.overflows(self_.ranks) ? 1 : 0;
  }

  const SlotDispatchStep& step_;
  const Self& self_;
  const RouteTables& route_;
  const Seating& seating_;
  const Ledger& ledger_;
  Bank bank_;
  const Header* headers_;
};

}  // namespace ferry
