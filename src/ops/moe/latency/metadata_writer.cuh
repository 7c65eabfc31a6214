#pragma once

#include "ops/moe/plan/counting.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// A block writes this rank's metadata block into every rank's bank: all the planning that one rank can do
// alone. Each thread of the first warps has a top-k slot, and each of those warps a `SlotTile`.
class MetadataWriter {
 public:
  // What one thread's slot holds.
  struct Choosing {
    Seat seat;
    float weight = 0.0F;
    bool exists = false;
    bool bad = false;
  };

  static i32 shared_bytes(const SlotDispatchStep& step) {
    return static_cast<i32>((pairs_column(step) + 1) * (sizeof(uint4) + sizeof(u32)) +
                            (step.rows.comm.ranks * kPlannerWarps + 1) * sizeof(u32));
  }

  __device__ MetadataWriter(const SlotDispatchStep& step, std::byte* shared)
      : counts_(reinterpret_cast<uint4*>(shared)),
        histogram_(reinterpret_cast<u32*>(counts_ + pairs_column(step) + 1)),
        first_bad_(reinterpret_cast<i32&>(histogram_[pairs_column(step) + 1])),
        leaders_(histogram_ + pairs_column(step) + 2) {}

  // Needs nothing from the step's context, so the first chunk can be read while that begins.
  __device__ static Choosing read(const SlotDispatchStep& step, i32 first_token) {
    const RouteTables& route = step.rows.route;
    const i32 token = first_token + (this_thread() >> route.slot_bits);
    const i32 slot = this_thread() & ((1 << route.slot_bits) - 1);
    if (this_thread() >= kChunkSlots || token >= route.tokens || slot >= route.topk) return {};
    Choosing choosing{.weight = chosen_weight(step, token, slot), .exists = true};
    choosing.seat = chosen_seat(step, token, slot, choosing.bad);
    return choosing;
  }

  // `next` is the first chunk's. A bad id is reported in the step's header. Ends with a barrier.
  __device__ void write(const SlotDispatchStep& step, const StepContext& context, Choosing next) {
    const RouteTables& route = step.rows.route;
    const i32 chunk_tokens = kChunkSlots >> route.slot_bits;
    if (this_thread() == 0) first_bad_ = kMaxRows;
#pragma unroll 1
    for (i32 first_token = 0;;) {
      write_chunk(step, context, first_token, next);
      first_token += chunk_tokens;
      if (first_token < route.tokens) next = read(step, first_token);
      __syncthreads();
      if (first_token >= route.tokens) break;
      add_chunk(step);
    }
    send_histogram(step, context);
    if (context.nodes().are_several()) send_staged(step, context);
    if (this_thread() == 0 && first_bad_ != kMaxRows) {
      cold_path([&count = step.count, position = first_bad_, &header = context.own_header()] {
        report_bad_id(count, position, header);
      });
    }
    __syncthreads();
  }

 private:
  static constexpr i32 kChunkSlots = kPlannerWarps * kWarpLanes;
  static_assert(kPlannerWarps == sizeof(uint4), "a column's counts are one byte for each warp");

  __device__ static MetadataBlock metadata(const SlotDispatchStep& step, const StepContext& context,
                                           i32 rank) {
    if (context.is_remote(rank))
      return MetadataBlock::at(context.nodes().fifo().staged_metadata(context.step_state().bank(), rank,
                                                                      step.rows.comm.layout.slots),
                               step.rows.comm.layout.slots);
    return MetadataBlock::in(context.bank_of(rank), step.rows.comm.rank);
  }

  // The column after the histogram's counts the (token, rank) pairs.
  FERRY_HD static i32 pairs_column(const SlotDispatchStep& step) {
    return moe_signature(step.header).experts + step.rows.comm.ranks;
  }

  __device__ void set_count(i32 column, u32 lanes) {
    reinterpret_cast<u8*>(&counts_[column])[threadIdx.x / kWarpLanes] = __popc(lanes);
  }

  // What a column holds from earlier chunks, and from this one's warps below `warp`.
  [[nodiscard]] __device__ i32 before(i32 column, i32 warp) const {
    const uint4 counts = counts_[column];
    const auto ones = [&](i32 word) {
      return __funnelshift_rc(0x01010101U, 0, max(0, 32 * (word + 1) - 8 * warp));
    };
    return __dp4a(
        counts.x, ones(0),
        __dp4a(counts.y, ones(1), __dp4a(counts.z, ones(2), __dp4a(counts.w, ones(3), histogram_[column]))));
  }

  __device__ void write_chunk(const SlotDispatchStep& step, const StepContext& context, i32 first_token,
                              const Choosing& choosing) {
    const RouteTables& route = step.rows.route;
    const i32 ranks = step.rows.comm.ranks;
    const i32 experts = moe_signature(step.header).experts;
    const i32 token = first_token + (this_thread() >> route.slot_bits);
    const i32 slot = this_thread() & ((1 << route.slot_bits) - 1);
    const i32 position = token * route.topk + slot;
    const Seat seat = choosing.seat;
    const float weight = choosing.weight;
    const bool exists = choosing.exists;
    this_block().for_each(pairs_column(step) + 1, [&](i32 column) {
      counts_[column] = {};
      if (first_token == 0) histogram_[column] = 0;
    });
    this_block().for_each(ranks * kPlannerWarps, [&](i32 at) { leaders_[at] = 0; });
    __syncthreads();

    // The first of a token's slots on a rank leads the others there.
    const SlotTile tile = SlotTile::of(token, route.slot_bits);
    const u32 same_seat = __match_any_sync(kAllLanes, static_cast<i32>(seat.number));
    const u32 same_rank = __match_any_sync(kAllLanes, static_cast<i32>(seat.rank));
    const u32 slots_on_rank = (same_rank & tile.up_to_token) >> (this_lane() - slot);
    const bool leads = seat.taken() && count_bits_below(slots_on_rank, slot) == 0;
    const u32 leaders = __ballot_sync(kAllLanes, leads);
    if (choosing.bad) atomicMin(&first_bad_, position);
    if (this_thread() < kChunkSlots) set_count(pairs_column(step), leaders);
    if (seat.taken()) {
      set_count(seat.number, same_seat);
      set_count(experts + seat.rank, leaders & same_rank);
      leaders_[seat.rank * kPlannerWarps + threadIdx.x / kWarpLanes] = leaders & same_rank;
    }
    __syncthreads();

    const i32 warp = this_warp();
    i32 term = position - slot;
    if (!route.padded()) {
      term = before(pairs_column(step), warp) + __popc(leaders & tile.before_token);
      if (exists && slot == 0 && step.plans) route.term_begin[token] = term;
      const i32 order = step.index.by_last_slot ? last_bit(slots_on_rank) : seat.rank;
      for_range(0, route.topk, 1, [&](i32 other) {
        term += __shfl_sync(kAllLanes, leads ? order : kMaxRanks, this_lane() - slot + other) < order ? 1 : 0;
      });
    }
    SentTopk pick{seat, -1, -1, leads ? term : -1};
    if (seat.taken()) {
      pick.place = before(seat.number, warp) + count_bits_below(same_seat, this_lane());
      pick.entry = before(experts + seat.rank, warp) + __popc(leaders & same_rank & tile.before_token);
      const MetadataBlock there = metadata(step, context, seat.rank);
      there.choices[pick.entry * route.topk + slot] = {seat.number, pick.place, weight};
      if (leads) there.entries[pick.entry] = {token, term, slots_on_rank};
    }
    if (step.index.all_weights) {
      cold_path([&step, context, slot, seat, weight, exists, entry = leads ? pick.entry : -1] {
        const RouteTables& tables = step.rows.route;
        for_range(this_lane() - slot, this_lane() - slot + tables.topk, 1, [&](i32 lane) {
          const i32 rank = __shfl_sync(kAllLanes, static_cast<i32>(seat.rank), lane);
          const i32 led = __shfl_sync(kAllLanes, entry, lane);
          if (exists && led >= 0 && rank != seat.rank)
            metadata(step, context, rank).choices[led * tables.topk + slot].weight = weight;
        });
      });
    }
    if (exists) {
      picks_in(context.own_bank())[position] = pick;
      keep_choice(step, position, seat, weight);
    }
    // From the other end of the block, whose warps have no token in a small batch.
    for_range(this_block().size - 1 - this_thread(), ranks * kPlannerWarps, this_block().size, [&](u32 at) {
      const i32 rank = at / kPlannerWarps;
      const i32 tile_token = first_token + (at % kPlannerWarps * kWarpLanes >> route.slot_bits);
      if (tile_token >= route.tokens || !context.reaches(rank)) return;
      metadata(step, context, rank).shares[SlotTile::of(tile_token, route.slot_bits).number] = {
          leaders_[at], before(experts + rank, at % kPlannerWarps)};
    });
  }

  __device__ void add_chunk(const SlotDispatchStep& step) {
    this_block().for_each(pairs_column(step) + 1,
                          [&](i32 column) { histogram_[column] = before(column, kPlannerWarps); });
  }

  // Peers wait for this, so several threads share each column's ranks.
  __device__ void send_histogram(const SlotDispatchStep& step, const StepContext& context) const {
    constexpr i32 kSharers = 4;
    const RouteTables& route = step.rows.route;
    this_block().for_each((pairs_column(step) + 1) * kSharers, [&](u32 at) {
      const i32 column = at / kSharers;
      const i32 total = before(column, kPlannerWarps);
      if (column < pairs_column(step)) {
        for_range<i32>(at % kSharers, step.rows.comm.ranks, kSharers, [&](i32 rank) {
          if (context.reaches(rank)) metadata(step, context, rank).histogram[column] = total;
        });
      } else if (at % kSharers == 0 && step.plans && !route.padded()) {
        route.term_begin[route.tokens] = total;
      }
    });
  }

  __device__ void send_staged(const SlotDispatchStep& step, const StepContext& context) const {
    __syncthreads();
    if (this_warp() != 0) return;
    post_metadata(step.rows.comm, context.own_header(), context.step_state().bank(),
                  [&](i32 rank) { return before(moe_signature(step.header).experts + rank, kPlannerWarps); });
  }

  uint4* counts_;  // for each column
  u32* histogram_;
  i32& first_bad_;
  u32* leaders_;  // [rank, warp]
};

}  // namespace ferry::gpu
