#pragma once

#include "backends/cuda/device/spread.cuh"
#include "backends/cuda/steps/ring_combine.cuh"

namespace ferry::gpu {

// How a rank goes about a combine through the slots. It depends on the rank's own load, and changes no
// result.
struct SlotCombinePlan {
  bool streams;  // sums start while rows are still being sent, token by token, so that they meet in L2
  bool by_origin;
  i32 senders;  // warps of each block
  i32 sources;  // origins or arrivals
  RowFormat pieces;

  __device__ static SlotCombinePlan of(const CombineStep& step, const RouteHead& head, const Tuning& tuning) {
    const i32 blocks = static_cast<i32>(gridDim.x);
    const i32 row_bytes = step.format.whole().value_bytes;
    const i32 rows = step.header.exposure.exposed() ? 0 : step.route.padded() ? head.origins : head.arrivals;
    const bool streams = step.part.phase == Phase::kWhole && step.gate.signals.data == nullptr &&
                         i64{rows} * row_bytes > i64{blocks} * tuning.stream_from_bytes;
    const bool by_origin = step.route.padded() && !streams;
    const i32 senders = streams ? tuning.slot_senders : kSlotWarps;
    const i32 parts = greater(ceil_div(row_bytes, tuning.piece_bytes), blocks * senders / greater(1, rows));
    return {streams, by_origin, senders, rows == 0 || by_origin ? rows : head.arrivals,
            step.format.cut(parts)};
  }
};

// One block's part in a combine through the slots.
template <class Format>
class SlotCombine {
 public:
  __device__ SlotCombine(const CombineStep& step, const Tuning& tuning, const Meeting& meeting,
                         const SlotCombinePlan& plan, CombineShared& shared)
      : step_(step),
        tuning_(tuning),
        meeting_(meeting),
        plan_(plan),
        peers_(shared.peers),
        sum_(shared.sums[this_warp()]) {}

  __device__ void run() const {
    const bool sends = step_.part.sends();
    if (sends) {
      if (!meeting_.await_bank()) return;
      if (meeting_.speaks_for_rank()) meeting_.publish();
    }
    // The first warps deal with the peers, so the senders are the last.
    const i32 sender = kSlotWarps - 1 - this_warp();
    // After a failure, a slower peer may still be writing that step's rows, until its header comes.
    const bool meets_first = !sends || plan_.streams || !meeting_.standing().follows_agreement;
    if (meets_first && !meeting_.collect_peers(step_, peers_)) return;
    if (sends && sender < plan_.senders && plan_.sources > 0 && meeting_.may_write_banks())
      send_terms(sender);
    if (!step_.part.receives() || (!meets_first && !meeting_.collect_peers(step_, peers_))) return;

    const i32 summers = plan_.streams ? kSlotWarps - plan_.senders : kSlotWarps;
    if (this_warp() < summers) sum_tokens(static_cast<i32>(gridDim.x) * summers);
  }

 private:
  static constexpr i32 kElementBytes = sizeof(typename Format::Element);

  __device__ void send_terms(i32 sender) const {
    const RowFormat& pieces = plan_.pieces;
    WarpTickets tickets(step_.self.progress(), plan_.sources * pieces.panels, static_cast<i32>(gridDim.x),
                        plan_.senders, sender);
    for (i32 item = 0; tickets.take(item);) {
      const Panel panel = pieces.panel(item % pieces.panels);
      const Origin origin = lane_origin(item / pieces.panels);
      const bool sent = origin.row >= 0 && !(origin.source == step_.self.rank && step_.sums_own_in_place) &&
                        meeting_.bank_of(origin.source).holds_term(origin.term, pieces.slot_bytes());
      const RowSlot slot = meeting_.bank_of(origin.source).term(origin.term, pieces.slot_bytes());
      const Gate& gate = step_.gate;
      if (gate.signals.data != nullptr &&
          !in_all_lanes(!sent || meeting_.await_gate(gate.signal(origin.row, step_.route.group_rows),
                                                     gate.threshold))) {
        return;
      }
      for_each_lane(sent, [&](i32 lane) {
        send_piece(__shfl_sync(kAllLanes, origin.row, lane), panel,
                   pointer_in_lane(slot.data, lane) + panel.first_column * kElementBytes);
      });
      tickets.draw_next();
      __syncwarp();
      if (sent) meeting_.raise_flag(slot.flag(panel.first_column * kElementBytes));
    }
  }

  // Each row that an origin or an arrival sends, in some lane. In the expert layout `row` is the arrival's
  // index.
  [[nodiscard]] __device__ Origin lane_origin(i32 number) const {
    const RouteTables& route = step_.route;
    if (plan_.by_origin) return this_lane() == 0 ? route.origins[number] : Origin{-1, 0, 0};
    const Arrival arrival = route.arrivals[number];
    if (!route.padded()) return {this_lane() == 0 ? arrival.index : -1, arrival.source, arrival.term};
    const i32 row =
        this_lane() < route.topk ? route.slots[route.slot_at(arrival.index, this_lane())].place : -1;
    return {row, arrival.source, arrival.term + this_lane()};
  }

  __device__ void send_piece(i32 row, const Panel& panel, std::byte* to) const {
    const SumPolicies policies{CachePolicy::of(tuning_.inputs), CachePolicy::of(tuning_.ring)};
    if (step_.route.layout == Layout::kExpert)
      return sum_own_rows<Format>(step_, row, panel, sum_, to, policies);
    spread_values(Addend::of(step_.in, row, panel), panel.columns, kElementBytes,
                  this_lane() == 0 ? to : nullptr, policies.loads, policies.stores);
  }

  // No peer waits for a sum, so they can be dealt out beforehand, whichever blocks are resident.
  __device__ void sum_tokens(i32 warps) const {
    constexpr i32 kVectorColumns = 16 * kWarpLanes / kElementBytes;
    const i32 tokens = step_.route.tokens;
    const i32 hidden = step_.format.hidden;
    const i32 share = ceil_div(hidden, greater(1, warps / greater(1, tokens)));
    const i32 columns = round_up(lesser(share, tuning_.sum_bytes / kElementBytes), kVectorColumns);
    const i32 ranges = ceil_div(hidden, columns);
    for (i32 item = grid_warp(); item < tokens * ranges; item += warps) {
      const i32 first = item % ranges * columns;
      if (!sum_range(item / ranges, {first, lesser(columns, hidden - first)})) return;
    }
  }

  // Lane i deals with the token's term i.
  __device__ bool sum_range(i32 token, const Panel& range) const {
    const RouteTables& route = step_.route;
    const i32 number = (route.padded() ? token * route.topk : route.term_begin[token]) + this_lane();
    const bool listed = route.padded() ? this_lane() < route.topk : number < route.term_begin[token + 1];
    const Term term = listed ? route.terms[number] : Term{-1, 0};
    const float weight = listed && route.padded() && step_.weighted ? route.weights[number] : 1.0F;
    const u32 present = __ballot_sync(kAllLanes, term.rank >= 0);

    bool arrived = true;
    std::byte* staged = nullptr;
    if (term.rank >= 0) {
      const PeerView& peer = peers_[term.rank];
      Addend& addend = sum_.addends[step_.num_biases + count_bits_below(present, this_lane())];
      if (peer.direct) {
        addend = Addend::of(peer.rows, term.index, range, weight);
      } else {
        const RowSlot slot = meeting_.bank_of(step_.self.rank).term(number, step_.format.slot_bytes());
        staged = slot.data + range.first_column * kElementBytes;
        addend = {staged, kElementBytes, weight};
        arrived = await_pieces(slot, range, peer.piece_columns);
      }
    }
    if (this_lane() < step_.num_biases)
      sum_.addends[this_lane()] = Addend::of(step_.biases[this_lane()], token, range);
    if (this_lane() == 0) {
      sum_.out = step_.out.at(token, range.first_column);
      sum_.count = step_.num_biases + __popc(present);
      sum_.columns = range.columns;
    }
    if (!in_all_lanes(arrived)) return false;
    sum_rows<Format>({this_lane(), kWarpLanes}, sum_,
                     {CachePolicy::of(tuning_.slot_sums), CachePolicy::of(tuning_.slot_outputs)});
    __syncwarp();
    if (plan_.streams && tuning_.discards) {
      for_each_lane(staged != nullptr, [&](i32 lane) {
        discard_lines(pointer_in_lane(staged, lane), range.columns * kElementBytes);
      });
    }
    return true;
  }

  __device__ bool await_pieces(const RowSlot& slot, const Panel& range, i32 piece_columns) const {
    for (i32 column = range.first_column / piece_columns * piece_columns;
         column < range.first_column + range.columns; column += piece_columns) {
      if (!meeting_.await_flag(slot.flag(column * kElementBytes))) return false;
    }
    return true;
  }

  const CombineStep& step_;
  const Tuning& tuning_;
  const Meeting& meeting_;
  const SlotCombinePlan& plan_;
  PeerView* peers_;
  RowSum& sum_;
};

}  // namespace ferry::gpu
