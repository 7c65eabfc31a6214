#pragma once

#include "ops/moe/plan/indexing.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// A block's sums over all ranks' histograms in the padded layout, and the route that follows from them. It
// gives what `PrefixSums` and `MetadataReader` would, with a lane for each rank.
class FastOffsets {
 public:
  struct Shared {
    Seating seating;
    i32 source_begin[kWarpLanes + 1];  // the first arrival from each rank
    i32 fullest;                       // the most rows for one of this rank's experts
    bool overflows;                    // on any rank
  };

  static i32 shared_bytes(const SlotDispatchStep& step) {
    const i32 words =
        (step.rows.comm.ranks + 1) * step.count.placement.experts + step.rows.route.local_experts + 1;
    return round_up(words * i32{sizeof(i32)}, 128);
  }

  __device__ FastOffsets(const SlotDispatchStep& step, const StepContext& context, Shared& shared,
                         std::byte* memory)
      : step_(step),
        comm_(step.rows.comm),
        route_(step.rows.route),
        context_(context),
        shared_(shared),
        earlier_(reinterpret_cast<i32*>(memory)),
        offsets_(earlier_ + (comm_.ranks + 1) * seats()) {}

  // By a warp. A barrier must follow.
  __device__ void open() const {
    shared_.overflows = false;
    shared_.seating.load({this_lane(), kWarpLanes}, step_.count.placement);
  }

  // These two fill the offsets side by side, once the headers are in. A barrier must follow.
  __device__ void add_seats(const ThreadGroup& threads) const {
    threads.for_each(seats(), [&](i32 seat) {
      i32* earlier = earlier_ + seat;
      const i32 total = add_column(seat, [&, stride = seats()](i32 rows) {
        *earlier = rows;
        earlier += stride;
      });
      *earlier = total;
      if (total > route_.group_rows) shared_.overflows = true;
    });
  }

  // By a warp.
  __device__ void add_own() const {
    const i32 tokens =
        this_lane() < comm_.ranks ? metadata_of(this_lane()).histogram[seats() + comm_.rank] : 0;
    u32 rows = 0;
    i32 fullest = 0;
    for_range(0, route_.local_experts, kWarpLanes, [&](i32 done) {
      const i32 expert = min(done + this_lane(), route_.local_experts - 1);
      const i32 total = add_column(first_seat() + expert, [](i32) {});
      const bool exists = expert == done + this_lane();
      const u32 start = Lanes::scan(exists ? min(total, route_.group_rows) : 0, rows, kMaxRows);
      if (exists) offsets_[expert] = static_cast<i32>(start);
      fullest = max(fullest, total);
    });
    u32 arrivals = 0;
    shared_.source_begin[this_lane()] = static_cast<i32>(Lanes::scan(tokens, arrivals, kMaxRows));
    shared_.source_begin[kWarpLanes] = static_cast<i32>(arrivals);
    offsets_[route_.local_experts] = static_cast<i32>(rows);
    shared_.fullest = Lanes::largest(fullest);
  }

  [[nodiscard]] __device__ bool lacks_room() const {
    return shared_.overflows && moe_signature(step_.header).leaves_out == 0;
  }

  [[nodiscard]] __device__ i32 arrivals() const { return shared_.source_begin[kWarpLanes]; }

  // One arrival, as a warp sees it. Lane k has top-k slot k.
  struct Listed {
    i32 index;
    i32 source;
    TokenMeta entry;
    TopkMeta choice;
  };

  [[nodiscard]] __device__ Listed listed(i32 arrival) const {
    const i32 source = __popc(__ballot_sync(kAllLanes, shared_.source_begin[this_lane() + 1] <= arrival));
    const MetadataBlock metadata = metadata_of(source);
    const i32 entry = arrival - shared_.source_begin[source];
    return {arrival, source, metadata.entries[entry],
            metadata.choices[entry * route_.topk + min(this_lane(), route_.topk - 1)]};
  }

  // A row of the output. There is none if `place` is past the group's end.
  struct Place {
    i32 expert;
    i32 place;
  };

  [[nodiscard]] __device__ Place place_of(const Listed& listed) const {
    if (!has_bit(listed.entry.slots, this_lane())) return {0, route_.group_rows};
    const TopkMeta& choice = listed.choice;
    return {choice.seat - first_seat(), earlier_[listed.source * seats() + choice.seat] + choice.place};
  }

  [[nodiscard]] __device__ i32 row_at(const Place& at) const {
    return at.place < route_.group_rows ? at.expert * route_.group_rows + at.place : -1;
  }

  // The row that one of this rank's own top-k slots fills on its expert's rank, or -1.
  [[nodiscard]] __device__ i32 row_of(Seat seat, i32 position) const {
    if (!seat.taken()) return -1;
    return row_at(
        {seat.number - shared_.seating.first[seat.rank],
         earlier_[comm_.rank * seats() + seat.number] + picks_in(context_.own_bank())[position].place});
  }

  // By a warp.
  __device__ void write_arrival(const Listed& listed, const Place& at) const {
    const TokenMeta& entry = listed.entry;
    const i32 earlier =
        this_lane() < comm_.ranks ? arrivals_before(entry.token, listed.source, this_lane()) : 0;
    const i32 row = row_at(at);
    if (this_lane() < route_.topk) {
      write_slot(route_, step_.index, listed.index, entry.token, this_lane(),
                 {row, has_bit(entry.slots, this_lane()) ? listed.choice.weight : 0.0F});
    }
    if (row >= 0)
      route_.origins[offsets_[at.expert] + at.place] = {row, listed.source, entry.term + this_lane()};
    const i32 position = __reduce_add_sync(kAllLanes, earlier);
    if (this_lane() == 0) route_.arrivals[position] = {listed.index, listed.source, entry.token, entry.term};
  }

  __device__ void write_terms(const ThreadGroup& threads) const {
    threads.for_each(route_.tokens * route_.topk, [&](i32 position) {
      const Seat seat = route_.seats[position];
      const i32 row = row_of(seat, position);
      route_.terms[position] = {row < 0 ? -1 : seat.rank, row};
      copy_id(step_.index, position, seat);
    });
  }

  // By one warp of the grid.
  __device__ void write_summary() const {
    i32* starts = step_.index.summary + summary::kCounts + route_.local_experts;
    for_range(this_lane(), route_.local_experts, kWarpLanes, [&](i32 expert) {
      write_count(step_.index, expert, count_of(expert));
      starts[expert] = expert * route_.group_rows;
    });
    if (this_lane() != 0) return;
    const i32 rows = offsets_[route_.local_experts];
    *route_.head = {context_.number(), route_.tokens * route_.topk, arrivals(), rows, 1, step_.rows.comm.tag};
    starts[route_.local_experts] = route_.rows;
    write_room(step_.index, rows, shared_.fullest, shared_.overflows ? 1 : 0);
  }

  __device__ void write_source_runs(const ThreadGroup& threads) const {
    i64* runs = step_.index.provenance.source_runs;
    threads.for_each_by_lanes(runs == nullptr ? 0 : route_.local_experts, [&](i32 expert) {
      if (this_lane() >= comm_.ranks) return;
      const i32* rows = earlier_ + this_lane() * seats() + first_seat() + expert;
      runs[expert * comm_.ranks + this_lane()] = source_run(rows[0], rows[seats()], route_.group_rows);
    });
  }

  __device__ void zero_unused_weights(const ThreadGroup& threads) const {
    threads.for_each_by_lanes(route_.local_experts, [&](i32 expert) {
      const i32 start = expert * route_.group_rows;
      zero_weights(threads, step_.index, {start + count_of(expert), start + route_.group_rows});
    });
  }

  // Block. Leaves what the error and the poisoned outputs will say.
  __device__ void report_overflow() const {
    this_block().for_each(comm_.ranks, [&](i32 rank) {
      i32 needed = 0;
      for_range(shared_.seating.first[rank], shared_.seating.first[rank + 1], 1,
                [&](i32 seat) { needed = max(needed, earlier_[comm_.ranks * seats() + seat]); });
      moe_results(*comm_.control_block).needed[rank] = needed;
    });
    if (this_thread() == 0) moe_state(comm_).counted.needed = shared_.fullest;
  }

 private:
  [[nodiscard]] __device__ i32 seats() const { return step_.count.placement.experts; }
  [[nodiscard]] __device__ i32 first_seat() const { return shared_.seating.first[comm_.rank]; }
  [[nodiscard]] __device__ i32 count_of(i32 expert) const { return offsets_[expert + 1] - offsets_[expert]; }
  [[nodiscard]] __device__ MetadataBlock metadata_of(i32 source) const {
    return MetadataBlock::in(context_.own_bank(), source);
  }

  // Calls `note(what the lower sources add up to)` for each source in turn.
  template <class Note>
  __device__ i32 add_column(i32 column, Note note) const {
    constexpr i32 kBatch = 8;  // loads in flight
    const auto* cell = reinterpret_cast<const std::byte*>(metadata_of(0).histogram + column);
    i32 total = 0;
    for_range(-comm_.ranks, 0, kBatch, [&](i32 from_end) {
      i32 batch[kBatch] = {};
#pragma unroll
      for (i32 i = 0; i < kBatch; ++i, cell += comm_.layout.slots.metadata_bytes) {
        if (from_end < -i) batch[i] = *reinterpret_cast<const i32*>(cell);
      }
#pragma unroll
      for (i32 i = 0; i < kBatch; ++i) {
        if (from_end < -i) note(total);
        total += batch[i];
      }
    });
    return total;
  }

  // The arrivals from `other` that come before one from `source`, in the order by (token, source).
  [[nodiscard]] __device__ i32 arrivals_before(i32 token, i32 source, i32 other) const {
    const SlotTile tile = SlotTile::of(token, route_.slot_bits);
    const i32 earlier = tile.arrivals_before(metadata_of(other).shares[tile.number], other < source);
    const i32 all = shared_.source_begin[other + 1] - shared_.source_begin[other];
    return token < context_.headers()[other].panel_items ? earlier : all;
  }

  const SlotDispatchStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  StepContext context_;
  Shared& shared_;
  i32* earlier_;  // [ranks + 1, seats]: the rows from lower ranks
  i32* offsets_;  // [local experts + 1]: the rows in use before each group
};

}  // namespace ferry::gpu
