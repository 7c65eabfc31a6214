#pragma once

#include "ops/moe/plan/counting.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// A block writes this rank's metadata blocks for the padded layout. Warps count each `SlotTile` by itself, a
// thread for each of the histogram's columns adds the tiles up, and then every top-k slot knows its place.
class FastPlanner {
 public:
  static i64 shared_bytes(const SlotDispatchStep& step) {
    const i64 tiles = tiles_of(step.rows.route);
    return tiles * kWarpLanes * i64{sizeof(Chosen)} + (tiles + 1) * row_vectors(step) * i64{sizeof(uint4)};
  }

  __device__ FastPlanner(const SlotDispatchStep& step, std::byte* memory)
      : step_(step), route_(step.rows.route), chosen_(reinterpret_cast<Chosen*>(memory)) {}

  // Needs nothing from the step's context. A barrier must follow.
  __device__ void read(const ThreadGroup& threads) const {
    threads.for_each_by_lanes(tiles_of(route_), [&](i32 tile) { count_tile(tile); });
  }

  // Block. A bad id is reported in the step's header. Ends with a barrier.
  __device__ void write(const StepContext& context) const {
    const ThreadGroup block = this_block();
    block.for_each(4 * row_vectors(step_), [&](i32 column) { add_tiles(context, column); });
    __syncthreads();
    bool saw_bad_id = false;
    block.for_each(route_.tokens << route_.slot_bits, [&](i32 at) { saw_bad_id |= list_slot(context, at); });
    // From the other end of the block, whose warps have no slot in a small batch.
    ThreadGroup{block.size - 1 - block.index, block.size}.for_each_by_lanes(
        step_.rows.comm.ranks, [&](i32 rank) { send_histogram(context, rank); });
    if (__syncthreads_or(saw_bad_id) != 0) [[unlikely]]
      cold_path([*this, &header = context.own_header()] { report_first_bad_id(header); });
  }

 private:
  static constexpr std::int16_t kBadInput = -2;  // as the number of a seat that is not taken

  struct alignas(16) Chosen {
    Seat seat;
    float weight = 0.0F;
    u32 led_slots = 0;  // the first of a token's slots on a rank leads the others there
    u16 place = 0;      // these two count from the tile's start
    u16 entry = 0;
  };

  FERRY_HD static i32 tiles_of(const RouteTables& route) {
    return static_cast<i32>(((i64{route.tokens} << route.slot_bits) + kWarpLanes - 1) >> 5);
  }

  FERRY_HD static i32 row_vectors(const SlotDispatchStep& step) {
    return (histogram_columns(step.count.placement) + 3) >> 2;
  }

  // Holds the tile's lanes that count in each column, and later the counts of the tiles before it. The row
  // after the last tile's is the histogram.
  [[nodiscard]] __device__ u32* row_of(i32 tile) const {
    return reinterpret_cast<u32*>(chosen_ + tiles_of(route_) * kWarpLanes) + 4 * tile * row_vectors(step_);
  }

  [[nodiscard]] __device__ i32 column_of(i32 rank) const { return step_.count.placement.experts + rank; }
  [[nodiscard]] __device__ i32 token_at(i32 at) const { return at >> route_.slot_bits; }
  [[nodiscard]] __device__ i32 slot_at(i32 at) const { return at & ((1 << route_.slot_bits) - 1); }
  [[nodiscard]] __device__ i32 position_at(i32 at) const { return token_at(at) * route_.topk + slot_at(at); }

  [[nodiscard]] __device__ MetadataBlock metadata_for(const StepContext& context, i32 rank) const {
    return MetadataBlock::in(context.bank_of(rank), step_.rows.comm.rank);
  }

  __device__ void count_tile(i32 tile) const {
    const i32 at = tile * kWarpLanes + this_lane();
    const i32 token = token_at(at);
    const i32 slot = slot_at(at);
    u32* row = row_of(tile);
    Chosen chosen;
    bool bad = false;
    for_range(this_lane(), row_vectors(step_), kWarpLanes,
              [&](i32 i) { reinterpret_cast<uint4*>(row)[i] = {}; });
    if (token < route_.tokens && slot < route_.topk) {
      chosen.weight = chosen_weight(step_, token, slot);
      chosen.seat = seat_of_id(step_.count, token, slot, bad);
      keep_choice(step_, position_at(at), chosen.seat, chosen.weight);
    }
    __syncwarp();
    const Seat seat = chosen.seat;
    const SlotTile bits = SlotTile::of(token, route_.slot_bits);
    const u32 same_seat = __match_any_sync(kAllLanes, static_cast<i32>(seat.number));
    const u32 same_rank = __match_any_sync(kAllLanes, static_cast<i32>(seat.rank));
    const u32 slots_on_rank = (same_rank & bits.up_to_token) >> (this_lane() - slot);
    const bool leads = seat.taken() && count_bits_below(slots_on_rank, slot) == 0;
    const u32 leaders = __ballot_sync(kAllLanes, leads) & same_rank;
    if (seat.taken()) {
      row[seat.number] = same_seat;
      row[column_of(seat.rank)] = leaders;
    }
    chosen.led_slots = leads ? slots_on_rank : 0;
    chosen.place = count_bits_below(same_seat, this_lane());
    chosen.entry = __popc(leaders & bits.before_token);
    if (bad) chosen.seat.number = kBadInput;
    chosen_[at] = chosen;
  }

  __device__ void add_tiles(const StepContext& context, i32 column) const {
    const i32 rank = column - column_of(0);
    const bool has_shares = rank >= 0 && rank < step_.rows.comm.ranks && context.reaches(rank);
    TileMask* shares = metadata_for(context, has_shares ? rank : 0).shares;
    u32* cell = row_of(0) + column;
    i32 total = 0;
    for_range(0, tiles_of(route_), 1, [&](i32 tile) {
      const u32 lanes = *cell;
      *cell = total;
      if (has_shares) shares[tile] = {lanes, total};
      total += __popc(lanes);
      cell += 4 * row_vectors(step_);
    });
    *cell = total;
  }

  // True if the slot's id is bad.
  [[nodiscard]] __device__ bool list_slot(const StepContext& context, i32 at) const {
    const Chosen chosen = chosen_[at];
    const Seat seat = chosen.seat;
    if (!seat.taken()) return seat.number == kBadInput;
    const u32* earlier = row_of(at >> 5);
    const SentTopk pick{seat, static_cast<i32>(earlier[seat.number] + chosen.place),
                        static_cast<i32>(earlier[column_of(seat.rank)] + chosen.entry), -1};
    const MetadataBlock metadata = metadata_for(context, seat.rank);
    metadata.choices[pick.entry * route_.topk + slot_at(at)] = {seat.number, pick.place, chosen.weight};
    if (chosen.led_slots != 0)
      metadata.entries[pick.entry] = {token_at(at), token_at(at) * route_.topk, chosen.led_slots};
    picks_in(context.own_bank())[position_at(at)] = pick;
    return false;
  }

  // By a warp.
  __device__ void send_histogram(const StepContext& context, i32 rank) const {
    const auto* histogram = reinterpret_cast<const uint4*>(row_of(tiles_of(route_)));
    for_range(this_lane(), context.reaches(rank) ? row_vectors(step_) : 0, kWarpLanes, [&](i32 at) {
      reinterpret_cast<uint4*>(metadata_for(context, rank).histogram)[at] = histogram[at];
    });
  }

  // Block. Ends with a barrier.
  __device__ void report_first_bad_id(Header& header) const {
    if (this_thread() == 0) {
      i32 at = 0;
      while (chosen_[at].seat.number != kBadInput) ++at;
      report_bad_id(step_.count, position_at(at), header);
    }
    __syncthreads();
  }

  const SlotDispatchStep& step_;
  const RouteTables& route_;
  Chosen* chosen_;  // [tiles, lanes], and after them the rows
};

}  // namespace ferry::gpu
