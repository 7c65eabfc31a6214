#pragma once

#include "protocol/indexing.h"

// The receiving half of a dispatch through the slots: with all manifests in, every address is known.
namespace ferry {

class ManifestReader {
 public:
  // What one source sent for one of its tokens.
  struct Listed {
    i32 source;
    const Entry* entry;
    const Choice* choices;
  };

  FERRY_HD ManifestReader(const SlotDispatchStep& step, const Seating& seating, Ledger& ledger, i32 bank,
                          const Header* headers)
      : step_(step),
        self_(step.rows.self),
        route_(step.rows.route),
        ledger_(ledger),
        bank_(self_.window().bank(bank)),
        tallies_{self_,
                 route_,
                 step.header.signature,
                 seating,
                 headers,
                 bank_.manifest(0).tally,
                 static_cast<i32>(self_.layout.slots.manifest_bytes / sizeof(i32))} {}

  // Comes before all the rest.
  FERRY_HD void add_tallies(const Team& team) const { ledger_.fill(team, tallies_); }

  [[nodiscard]] FERRY_HD i32 arrivals() const { return ledger_.source_begin[self_.ranks]; }

  [[nodiscard]] FERRY_HD Listed listed(i32 arrival) const {
    const i32 source = ledger_.source_of(arrival, self_.ranks);
    const Manifest manifest = bank_.manifest(source);
    const i32 entry = arrival - ledger_.source_begin[source];
    return {source, manifest.entries + entry, manifest.choices + route_.slot_at(entry, 0)};
  }

  // The output row that a choice fills, or -1 if it is dropped. Not for the rank layout.
  [[nodiscard]] FERRY_HD i32 row_of(i32 source, const Choice& choice) const {
    const i32 place = ledger_.earlier(tallies_, source, choice.seat) + choice.place;
    const i32 expert = tallies_.local_expert(choice.seat);
    return route_.padded() ? padded_row(expert, place) : ledger_.offsets(tallies_)[expert] + place;
  }

  // The row that one of this rank's own picks fills on its expert's rank, or -1. In the layouts with one term
  // for each (token, rank), it is the number of the arrival there.
  [[nodiscard]] FERRY_HD i32 row_of(const Pick& pick) const {
    const Seat seat = pick.seat;
    if (!route_.padded())
      return ledger_.before(tallies_)[tallies_.signature.experts + seat.rank] + pick.entry;
    return padded_row(seat.number - tallies_.seating.first[seat.rank],
                      ledger_.before(tallies_)[seat.number] + pick.place);
  }

  // The rows that pad a group in the expert layout.
  [[nodiscard]] FERRY_HD Gap gap(i32 expert) const {
    return {ledger_.offsets(tallies_)[expert] + own_counts()[expert], ledger_.offsets(tallies_)[expert + 1]};
  }

  // These four complete the route and write every output but the rows. They may run side by side.
  FERRY_HD void write_slots(const Team& team) const {
    team.for_each(arrivals() << route_.slot_bits, [&](i32 at) {
      const i32 number = at & ((1 << route_.slot_bits) - 1);
      if (number < route_.topk) write_arrival_slot(at >> route_.slot_bits, number);
    });
  }

  FERRY_HD void write_arrivals(const Team& team) const {
    team.for_each(arrivals(), [&](i32 arrival) {
      const Listed from = listed(arrival);
      const Entry entry = *from.entry;
      write_arrival(step_.index, route_, position_of(from.source, entry.token),
                    {arrival, from.source, entry.token, entry.term}, entry.slots);
    });
  }

  FERRY_HD void write_terms(const Team& team, u64 number) const {
    const i32 slots = route_.tokens * route_.topk;
    if (team.index == team.size - 1) {
      *route_.head = {number,     route_.padded() ? slots : route_.term_begin[route_.tokens],
                      arrivals(), route_.padded() ? ledger_.offsets(tallies_)[route_.local_experts] : 0,
                      1,          self_.tag};
    }
    team.for_each(slots, [&](i32 position) {
      const Pick pick = bank_.picks()[position];
      const i32 row = pick.seat.taken() ? row_of(pick) : -1;
      const i32 term = route_.padded() ? position : pick.term;
      copy_id(step_.index, position, pick.seat);
      if (term >= 0) route_.terms[term] = {row < 0 ? -1 : pick.seat.rank, row};
    });
  }

  FERRY_HD void write_summary(const Team& team) const {
    if (step_.index.tells_provenance) write_sources(team);
    if (route_.padded()) return write_padded_totals(team);
    const i32 rows = ledger_.needed[self_.rank];
    write_totals(team, step_.index, {own_counts(), ledger_.offsets(tallies_), rows, rows, 0});
  }

 private:
  [[nodiscard]] FERRY_HD const i32* own_counts() const {
    return ledger_.totals() + tallies_.seating.first[self_.rank];
  }

  [[nodiscard]] FERRY_HD i32 padded_row(i32 expert, i32 place) const {
    return place < route_.group_rows ? expert * route_.group_rows + place : -1;
  }

  // An arrival's place in the order by (token, source).
  [[nodiscard]] FERRY_HD i32 position_of(i32 source, i32 token) const {
    constexpr i32 kBatch = 4;  // loads in flight
    const SlotTile tile = SlotTile::of(token, route_.slot_bits);
    i32 position = 0;
    for_range(0, self_.ranks, kBatch, [&](i32 first) {
      for (i32 i = 0; i < kBatch; ++i) {
        const i32 each = lesser(first + i, self_.ranks - 1);
        const TileShare share = bank_.manifest(each).shares[tile.number];
        const bool has_token = token < tallies_.headers[each].panel_items;
        const i32 earlier = tile.arrivals_before(share, each < source);
        const i32 all = ledger_.source_begin[each + 1] - ledger_.source_begin[each];
        position += first + i >= self_.ranks ? 0 : has_token ? earlier : all;
      }
    });
    return position;
  }

  FERRY_HD void write_arrival_slot(i32 arrival, i32 number) const {
    const Listed from = listed(arrival);
    const Entry entry = *from.entry;
    const Choice choice = from.choices[number];
    const i32 expert = tallies_.local_expert(choice.seat);
    Slot slot{-1, step_.index.all_weights ? choice.weight : 0.0F};
    if (has_bit(entry.slots, number))
      slot = {route_.by_expert() ? row_of(from.source, choice) : expert, choice.weight};
    write_slot(route_, step_.index, arrival, entry.token, number, slot);
    if (!route_.padded() || slot.place < 0) return;
    route_.origins[ledger_.offsets(tallies_)[expert] + slot.place - expert * route_.group_rows] = {
        slot.place, from.source, entry.term + number};
  }

  FERRY_HD void write_sources(const Team& team) const {
    const ProvenanceTables& wanted = step_.index.provenance;
    wanted.note_sources(team, route_, ledger_.source_begin, self_.ranks);
    if (wanted.source_runs == nullptr) return;
    team.for_each(route_.local_experts * self_.ranks, [&](u32 at) {
      const auto source = static_cast<i32>(at % self_.ranks);
      const i32 seat = tallies_.seating.first[self_.rank] + static_cast<i32>(at / self_.ranks);
      const i32 first = ledger_.earlier(tallies_, source, seat);
      const i32 end =
          source + 1 < self_.ranks ? ledger_.earlier(tallies_, source + 1, seat) : ledger_.totals()[seat];
      wanted.source_runs[at] = source_run(first, end, route_.group_rows);
    });
  }

  FERRY_HD void write_padded_totals(const Team& team) const {
    const IndexStep& outputs = step_.index;
    const i32* used = ledger_.offsets(tallies_);
    i32* starts = outputs.summary + summary::kCounts + route_.local_experts;
    team.for_each_by_lanes(route_.local_experts, [&](i32 expert) {
      const i32 count = used[expert + 1] - used[expert];
      const i32 start = expert * route_.group_rows;
      if (team.lane() == 0) {
        write_count(outputs, expert, count);
        starts[expert] = start;
      }
      zero_weights(team, outputs, {start + count, start + route_.group_rows});
    });
    if (team.index != team.size - 1) return;
    starts[route_.local_experts] = route_.rows;
    write_room(outputs, used[route_.local_experts], ledger_.needed[self_.rank], ledger_.overflow);
  }

  const SlotDispatchStep& step_;
  const Self& self_;
  const RouteTables& route_;
  Ledger& ledger_;
  Bank bank_;
  Tallies tallies_;
};

}  // namespace ferry
