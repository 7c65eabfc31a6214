#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "protocol/counting.h"

namespace ferry::gpu {

// A block writes this rank's manifests for the padded layout. Each warp takes a rank, and goes through all
// the top-k slots in order, so that the warps need nothing from one another.
class ExpressPlanner {
 public:
  static i32 shared_bytes(const SlotDispatchStep& step) {
    return tally_bytes(step) + (step.rows.route.tokens << step.rows.route.slot_bits) * i32{sizeof(Chosen)};
  }

  __device__ ExpressPlanner(const SlotDispatchStep& step, std::byte* memory)
      : step_(step),
        route_(step.rows.route),
        tally_(reinterpret_cast<i32*>(memory)),
        chosen_(reinterpret_cast<Chosen*>(memory + tally_bytes(step))) {}

  // Needs nothing from the meeting. A barrier must follow.
  __device__ void read(const Team& team) const {
    team.for_each(route_.tokens << route_.slot_bits, [&](i32 at) {
      const i32 token = at >> route_.slot_bits;
      const i32 slot = at - (token << route_.slot_bits);
      Chosen chosen;
      if (slot < route_.topk) {
        bool bad = false;
        chosen.weight = chosen_weight(step_, token, slot);
        chosen.seat = seat_of_id(step_.count, token, slot, bad);
        keep_choice(step_, token * route_.topk + slot, chosen.seat, chosen.weight);
        if (bad) chosen.seat.number = kBadId;
      }
      chosen_[at] = chosen;
    });
    team.for_each(tally_bytes(step_) / 16, [&](i32 at) { reinterpret_cast<uint4*>(tally_)[at] = {}; });
  }

  // Block. A bad id is reported in the meeting's header. Ends with a barrier.
  __device__ void write(const Meeting& meeting, i32 rank) const {
    const bool has_rank = rank < step_.rows.self.ranks && meeting.reaches(rank);
    const Manifest manifest = meeting.bank_of(has_rank ? rank : 0).manifest(step_.rows.self.rank);
    if (has_rank) list_tokens(meeting, rank, manifest);
    __syncthreads();
    for_range(this_lane(), has_rank ? tally_bytes(step_) / 16 : 0, kWarpLanes, [&](i32 at) {
      reinterpret_cast<uint4*>(manifest.tally)[at] = reinterpret_cast<const uint4*>(tally_)[at];
    });
    __syncthreads();
  }

 private:
  static constexpr std::int16_t kBadId = -2;  // as the number of a seat that is not taken

  struct alignas(8) Chosen {
    Seat seat;
    float weight = 0.0F;
  };

  FERRY_HD static i32 tally_bytes(const SlotDispatchStep& step) {
    return (tally_columns(step.count.placement) * i32{sizeof(i32)} + 15) & ~15;
  }

  __device__ void list_tokens(const Meeting& meeting, i32 rank, const Manifest& manifest) const {
    const i32 slots = route_.tokens << route_.slot_bits;
    const i32 slot = this_lane() & ((1 << route_.slot_bits) - 1);
    const SlotTile tile = SlotTile::of(this_lane() >> route_.slot_bits, route_.slot_bits);
    Pick* picks = meeting.own_bank().picks();
    i32 entries = 0;
    i32 first_bad = kMaxRows;
    for_range(0, slots, kWarpLanes, [&](i32 first) {
      const i32 at = first + this_lane();
      const i32 token = at >> route_.slot_bits;
      const Chosen chosen = at < slots ? chosen_[at] : Chosen{};
      const Seat seat = chosen.seat;
      const bool here = seat.rank == rank;
      // The first of a token's slots on the rank leads the others there.
      const u32 slots_here = (__ballot_sync(kAllLanes, here) & tile.up_to_token) >> (this_lane() - slot);
      const bool leads = here && count_bits_below(slots_here, slot) == 0;
      const u32 leaders = __ballot_sync(kAllLanes, leads);
      const u32 same_seat = __match_any_sync(kAllLanes, here ? seat.number : -1);
      const i32 earlier = here ? tally_[seat.number] : 0;
      const Pick pick{seat, earlier + count_bits_below(same_seat, this_lane()),
                      entries + __popc(leaders & tile.before_token), -1};
      const i32 position = token * route_.topk + slot;
      __syncwarp();
      if (here) {
        tally_[seat.number] = earlier + __popc(same_seat);
        manifest.choices[pick.entry * route_.topk + slot] = {seat.number, pick.place, chosen.weight};
        picks[position] = pick;
      }
      if (leads) manifest.entries[pick.entry] = {token, position - slot, slots_here};
      if (this_lane() == 0) manifest.shares[first / kWarpLanes] = {leaders, entries};
      entries += __popc(leaders);
      first_bad = seat.number == kBadId ? lesser(first_bad, position) : first_bad;
      __syncwarp();
    });
    tally_[step_.count.placement.experts + rank] = entries;
    first_bad = __reduce_min_sync(kAllLanes, first_bad);
    if (first_bad != kMaxRows && rank == step_.rows.self.rank && this_lane() == 0) [[unlikely]] {
      rarely([&count = step_.count, first_bad, &header = meeting.own_header()] {
        report_bad_id(count, first_bad, header);
      });
    }
  }

  const SlotDispatchStep& step_;
  const RouteTables& route_;
  i32* tally_;
  Chosen* chosen_;  // [tokens, 1 << slot_bits]
};

}  // namespace ferry::gpu
