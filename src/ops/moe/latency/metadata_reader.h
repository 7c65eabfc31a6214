#pragma once

#include "ops/moe/plan/indexing.h"

// The receiving half of a dispatch through the slots: with all metadata blocks in, every address is known.
namespace ferry {

class MetadataReader {
 public:
  // What one source sent for one of its tokens.
  struct Listed {
    i32 source;
    const TokenMeta* entry;
    const TopkMeta* choices;
  };

  FERRY_HD MetadataReader(const SlotDispatchStep& step, const Seating& seating, PrefixSums& prefix_sums,
                          i32 bank, const Header* headers)
      : step_(step),
        comm_(step.rows.comm),
        route_(step.rows.route),
        prefix_sums_(prefix_sums),
        bank_(comm_.window().bank(bank)),
        histograms_{comm_,
                    route_,
                    moe_signature(step.header),
                    seating,
                    headers,
                    MetadataBlock::in(bank_, 0).histogram,
                    static_cast<i32>(comm_.layout.slots.metadata_bytes / sizeof(i32))} {}

  // Comes before all the rest.
  FERRY_HD void add_histograms(const ThreadGroup& threads) const { prefix_sums_.fill(threads, histograms_); }

  [[nodiscard]] FERRY_HD i32 arrivals() const { return prefix_sums_.source_begin[comm_.ranks]; }

  [[nodiscard]] FERRY_HD Listed listed(i32 arrival) const {
    const i32 source = prefix_sums_.source_of(arrival, comm_.ranks);
    const MetadataBlock metadata = MetadataBlock::in(bank_, source);
    const i32 entry = arrival - prefix_sums_.source_begin[source];
    return {source, metadata.entries + entry, metadata.choices + route_.slot_at(entry, 0)};
  }

  // The output row that a choice fills, or -1 if it is dropped. Not for the rank layout.
  [[nodiscard]] FERRY_HD i32 row_of(i32 source, const TopkMeta& choice) const {
    const i32 place = prefix_sums_.earlier(histograms_, source, choice.seat) + choice.place;
    const i32 expert = histograms_.local_expert(choice.seat);
    return route_.padded() ? padded_row(expert, place) : prefix_sums_.offsets(histograms_)[expert] + place;
  }

  // The row that one of this rank's own picks fills on its expert's rank, or -1. In the layouts with one term
  // for each (token, rank), it is the number of the arrival there.
  [[nodiscard]] FERRY_HD i32 row_of(const SentTopk& pick) const {
    const Seat seat = pick.seat;
    if (!route_.padded())
      return prefix_sums_.before(histograms_)[histograms_.signature.experts + seat.rank] + pick.entry;
    return padded_row(seat.number - histograms_.seating.first[seat.rank],
                      prefix_sums_.before(histograms_)[seat.number] + pick.place);
  }

  // The rows that pad a group in the expert layout.
  [[nodiscard]] FERRY_HD Gap gap(i32 expert) const {
    return {prefix_sums_.offsets(histograms_)[expert] + own_counts()[expert],
            prefix_sums_.offsets(histograms_)[expert + 1]};
  }

  // These four complete the route and write every output but the rows. They may run side by side.
  FERRY_HD void write_slots(const ThreadGroup& threads) const {
    threads.for_each(arrivals() << route_.slot_bits, [&](i32 at) {
      const i32 number = at & ((1 << route_.slot_bits) - 1);
      if (number < route_.topk) write_arrival_slot(at >> route_.slot_bits, number);
    });
  }

  FERRY_HD void write_arrivals(const ThreadGroup& threads) const {
    threads.for_each(arrivals(), [&](i32 arrival) {
      const Listed from = listed(arrival);
      const TokenMeta entry = *from.entry;
      write_arrival(step_.index, route_, position_of(from.source, entry.token),
                    {arrival, from.source, entry.token, entry.term}, entry.slots);
    });
  }

  FERRY_HD void write_terms(const ThreadGroup& threads, u64 number) const {
    const i32 slots = route_.tokens * route_.topk;
    if (threads.index == threads.size - 1) {
      *route_.head = {
          number,     route_.padded() ? slots : route_.term_begin[route_.tokens],
          arrivals(), route_.padded() ? prefix_sums_.offsets(histograms_)[route_.local_experts] : 0,
          1,          comm_.tag};
    }
    threads.for_each(slots, [&](i32 position) {
      const SentTopk pick = picks_in(bank_)[position];
      const i32 row = pick.seat.taken() ? row_of(pick) : -1;
      const i32 term = route_.padded() ? position : pick.term;
      copy_id(step_.index, position, pick.seat);
      if (term >= 0) route_.terms[term] = {row < 0 ? -1 : pick.seat.rank, row};
    });
  }

  FERRY_HD void write_summary(const ThreadGroup& threads) const {
    if (step_.index.tells_provenance) write_sources(threads);
    if (route_.padded()) return write_padded_totals(threads);
    const i32 rows = prefix_sums_.needed[comm_.rank];
    write_totals(threads, step_.index, {own_counts(), prefix_sums_.offsets(histograms_), rows, rows, 0});
  }

 private:
  [[nodiscard]] FERRY_HD const i32* own_counts() const {
    return prefix_sums_.totals() + histograms_.seating.first[comm_.rank];
  }

  [[nodiscard]] FERRY_HD i32 padded_row(i32 expert, i32 place) const {
    return place < route_.group_rows ? expert * route_.group_rows + place : -1;
  }

  // An arrival's place in the order by (token, source).
  [[nodiscard]] FERRY_HD i32 position_of(i32 source, i32 token) const {
    constexpr i32 kBatch = 4;  // loads in flight
    const SlotTile tile = SlotTile::of(token, route_.slot_bits);
    i32 position = 0;
    for_range(0, comm_.ranks, kBatch, [&](i32 first) {
      for (i32 i = 0; i < kBatch; ++i) {
        const i32 each = min(first + i, comm_.ranks - 1);
        const TileMask share = MetadataBlock::in(bank_, each).shares[tile.number];
        const bool has_token = token < histograms_.headers[each].panel_items;
        const i32 earlier = tile.arrivals_before(share, each < source);
        const i32 all = prefix_sums_.source_begin[each + 1] - prefix_sums_.source_begin[each];
        position += first + i >= comm_.ranks ? 0 : has_token ? earlier : all;
      }
    });
    return position;
  }

  FERRY_HD void write_arrival_slot(i32 arrival, i32 number) const {
    const Listed from = listed(arrival);
    const TokenMeta entry = *from.entry;
    const TopkMeta choice = from.choices[number];
    const i32 expert = histograms_.local_expert(choice.seat);
    Slot slot{-1, step_.index.all_weights ? choice.weight : 0.0F};
    if (has_bit(entry.slots, number))
      slot = {route_.by_expert() ? row_of(from.source, choice) : expert, choice.weight};
    write_slot(route_, step_.index, arrival, entry.token, number, slot);
    if (!route_.padded() || slot.place < 0) return;
    route_.origins[prefix_sums_.offsets(histograms_)[expert] + slot.place - expert * route_.group_rows] = {
        slot.place, from.source, entry.term + number};
  }

  FERRY_HD void write_sources(const ThreadGroup& threads) const {
    const ProvenanceTables& wanted = step_.index.provenance;
    wanted.note_sources(threads, route_, prefix_sums_.source_begin, comm_.ranks);
    if (wanted.source_runs == nullptr) return;
    threads.for_each(route_.local_experts * comm_.ranks, [&](u32 at) {
      const auto source = static_cast<i32>(at % comm_.ranks);
      const i32 seat = histograms_.seating.first[comm_.rank] + static_cast<i32>(at / comm_.ranks);
      const i32 first = prefix_sums_.earlier(histograms_, source, seat);
      const i32 end = source + 1 < comm_.ranks ? prefix_sums_.earlier(histograms_, source + 1, seat)
                                               : prefix_sums_.totals()[seat];
      wanted.source_runs[at] = source_run(first, end, route_.group_rows);
    });
  }

  FERRY_HD void write_padded_totals(const ThreadGroup& threads) const {
    const IndexStep& outputs = step_.index;
    const i32* used = prefix_sums_.offsets(histograms_);
    i32* starts = outputs.summary + summary::kCounts + route_.local_experts;
    threads.for_each_by_lanes(route_.local_experts, [&](i32 expert) {
      const i32 count = used[expert + 1] - used[expert];
      const i32 start = expert * route_.group_rows;
      if (threads.lane() == 0) {
        write_count(outputs, expert, count);
        starts[expert] = start;
      }
      zero_weights(threads, outputs, {start + count, start + route_.group_rows});
    });
    if (threads.index != threads.size - 1) return;
    starts[route_.local_experts] = route_.rows;
    write_room(outputs, used[route_.local_experts], prefix_sums_.needed[comm_.rank], prefix_sums_.overflow);
  }

  const SlotDispatchStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  PrefixSums& prefix_sums_;
  Bank bank_;
  Histograms histograms_;
};

}  // namespace ferry
