#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "protocol/counting.h"

namespace ferry::gpu {

// A block writes this rank's manifest into every rank's bank: all the planning that one rank can do alone.
// Each thread has a top-k slot, and each warp a `SlotTile`. It lives in shared memory.
class ManifestWriter {
 public:
  // A bad id is reported in the meeting's header. Ends with a barrier.
  __device__ void write(const SlotDispatchStep& step, const Meeting& meeting) {
    const RouteTables& route = step.rows.route;
    const i32 chunk_tokens = (kSlotWarps * kWarpLanes) >> route.slot_bits;
    if (this_thread() == 0) first_bad_ = kMaxRows;
    i32 first_token = 0;
#pragma unroll 1
    do {
      write_chunk(step, meeting, first_token);
      first_token += chunk_tokens;
      __syncthreads();
      add_chunk(step, meeting, first_token >= route.tokens);
    } while (first_token < route.tokens);
    if (this_thread() == 0 && first_bad_ != kMaxRows) {
      rarely([&count = step.count, position = first_bad_, &header = meeting.own_header()] {
        report_bad_id(count, position, header);
      });
    }
    __syncthreads();
  }

 private:
  static_assert(kSlotWarps == sizeof(uint4), "a column's counts are one byte for each warp");

  __device__ static Manifest manifest(const SlotDispatchStep& step, const Meeting& meeting, i32 rank) {
    return meeting.bank_of(rank).manifest(step.rows.self.rank);
  }

  // The column after the tally's counts the (token, rank) pairs.
  __device__ static i32 pairs_column(const SlotDispatchStep& step) {
    return step.header.signature.experts + step.rows.self.ranks;
  }

  __device__ void set_count(i32 column, u32 lanes) {
    reinterpret_cast<u8*>(&counts_[column])[this_warp()] = __popc(lanes);
  }

  // What a column holds from earlier chunks, and from this one's warps below `warp`.
  [[nodiscard]] __device__ i32 before(i32 column, i32 warp) const {
    const uint4 counts = counts_[column];
    const auto ones = [&](i32 word) {
      return __funnelshift_rc(0x01010101U, 0, greater(0, 32 * (word + 1) - 8 * warp));
    };
    return __dp4a(
        counts.x, ones(0),
        __dp4a(counts.y, ones(1), __dp4a(counts.z, ones(2), __dp4a(counts.w, ones(3), tally_[column]))));
  }

  __device__ void write_chunk(const SlotDispatchStep& step, const Meeting& meeting, i32 first_token) {
    const RouteTables& route = step.rows.route;
    const i32 ranks = step.rows.self.ranks;
    const i32 experts = step.header.signature.experts;
    const i32 token = first_token + (this_thread() >> route.slot_bits);
    const i32 slot = this_thread() & ((1 << route.slot_bits) - 1);
    const i32 position = token * route.topk + slot;
    const bool exists = token < route.tokens && slot < route.topk;
    bool bad = false;
    const float weight = exists ? chosen_weight(step, token, slot) : 0.0F;
    const Seat seat = exists ? chosen_seat(step, token, slot, bad) : Seat{};
    this_block().for_each(pairs_column(step) + 1, [&](i32 column) {
      counts_[column] = {};
      if (first_token == 0) tally_[column] = 0;
    });
    this_block().for_each(ranks * kSlotWarps, [&](i32 at) { leaders_[at] = 0; });
    __syncthreads();

    // The first of a token's slots on a rank leads the others there.
    const SlotTile tile = SlotTile::of(token, route.slot_bits);
    const u32 same_seat = __match_any_sync(kAllLanes, static_cast<i32>(seat.number));
    const u32 same_rank = __match_any_sync(kAllLanes, static_cast<i32>(seat.rank));
    const u32 slots_on_rank = (same_rank & tile.up_to_token) >> (this_lane() - slot);
    const bool leads = seat.taken() && count_bits_below(slots_on_rank, slot) == 0;
    const u32 leaders = __ballot_sync(kAllLanes, leads);
    if (bad) atomicMin(&first_bad_, position);
    set_count(pairs_column(step), leaders);
    if (seat.taken()) {
      reinterpret_cast<u8*>(&counts_[seat.number])[threadIdx.x / kWarpLanes] = __popc(same_seat);
      reinterpret_cast<u8*>(&counts_[experts + seat.rank])[threadIdx.x / kWarpLanes] =
          __popc(leaders & same_rank);
      leaders_[seat.rank * kSlotWarps + threadIdx.x / kWarpLanes] = leaders & same_rank;
    }
    __syncthreads();

    const i32 warp = this_warp();
    i32 term = position - slot;
    if (!route.padded()) {
      term = before(pairs_column(step), warp) + __popc(leaders & tile.before_token);
      if (exists && slot == 0 && step.plans) route.term_begin[token] = term;
      for_range(0, route.topk, 1, [&](i32 other) {
        term += __shfl_sync(kAllLanes, leads ? seat.rank : kMaxRanks, this_lane() - slot + other) < seat.rank
                    ? 1
                    : 0;
      });
    }
    Pick pick{seat, -1, -1, leads ? term : -1};
    if (seat.taken()) {
      pick.place = before(seat.number, warp) + count_bits_below(same_seat, this_lane());
      pick.entry = before(experts + seat.rank, warp) + __popc(leaders & same_rank & tile.before_token);
      const Manifest there = manifest(step, meeting, seat.rank);
      there.choices[pick.entry * route.topk + slot] = {seat.number, pick.place, weight};
      if (leads) there.entries[pick.entry] = {token, term, slots_on_rank};
    }
    if (exists) {
      meeting.own_bank().picks()[position] = pick;
      keep_choice(step, position, seat, weight);
    }
    // From the other end of the block, whose warps have no token in a small batch.
    for_range(kSlotWarps * kWarpLanes - 1 - this_thread(), ranks * kSlotWarps, kSlotWarps * kWarpLanes,
              [&](u32 at) {
                const i32 rank = at / kSlotWarps;
                const i32 tile_token = first_token + (at % kSlotWarps * kWarpLanes >> route.slot_bits);
                if (tile_token >= route.tokens) return;
                manifest(step, meeting, rank).shares[SlotTile::of(tile_token, route.slot_bits).number] = {
                    leaders_[at], before(experts + rank, at % kSlotWarps)};
              });
  }

  __device__ void add_chunk(const SlotDispatchStep& step, const Meeting& meeting, bool last) {
    const RouteTables& route = step.rows.route;
    this_block().for_each(pairs_column(step) + 1, [&](i32 column) {
      const i32 total = tally_[column] = before(column, kSlotWarps);
      if (!last) return;
      if (column < pairs_column(step)) {
        for_range(0, step.rows.self.ranks, 1,
                  [&](i32 rank) { manifest(step, meeting, rank).tally[column] = total; });
      } else if (step.plans && !route.padded()) {
        route.term_begin[route.tokens] = total;
      }
    });
  }

  uint4 counts_[kMaxTallyColumns + 1];
  u32 tally_[kMaxTallyColumns + 1];
  u32 leaders_[kMaxRanks * kSlotWarps];
  i32 first_bad_;
};

}  // namespace ferry::gpu
