#pragma once

#include "device/cuda/bulk_buffer.cuh"
#include "device/cuda/divisor.cuh"
#include "device/cuda/lane_sum.cuh"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// How a launch goes about it. It changes no result.
struct FastCombineShape {
  static constexpr i32 kStepBytes = sizeof(uint4) * kWarpLanes;  // that a warp sums at once

  i32 summers;       // the block's first warps
  i32 senders;       // the rest
  i32 buffer_bytes;  // for each of those
  ChunkShift pieces;
  Divisor ranges;  // of each token's sum
  i32 range_bytes;
  bool discards;  // slots leave L2 once they are summed, and are not written back

  // The rows are cut to give every sending warp a piece.
  [[nodiscard]] __device__ i32 piece_bits(i32 arrivals) const {
    return pieces.for_warps(arrivals, static_cast<i32>(gridDim.x) * senders);
  }
};

struct FastCombineShared {
  StepShared context;
  Mbarrier mbarrier[kFastCombineWarps];
  i32 arrivals;
  i32 piece_bits;
};

// One block's part in a combine of bfloat16 rows from the padded layout. Rows are sent in the order of their
// tokens, so that the sums find them still in L2.
class FastCombine {
 public:
  __device__ FastCombine(const CombineStep& step, const FastCombineShape& shape, const Tuning& tuning,
                         const StepContext& context, FastCombineShared& shared)
      : step_(step), route_(step.route), shape_(shape), tuning_(tuning), context_(context), shared_(shared) {}

  __device__ void run(std::byte* buffers) const {
    const i32 warp = this_warp();
    const i32 sender = warp - shape_.summers;
    pdl_wait();
    WarpWorkCounter work(step_.comm.progress(), sender, shape_.senders, sender >= 0);
    context_.open([&] { return make_header(); }, step_.part);
    if (!context_.has_begun() || (step_.part.sends() && !context_.await_bank())) [[unlikely]]
      return;
    if (sender >= 0) {
      send_terms(work, BulkBuffer(buffers + sender * shape_.buffer_bytes, &shared_.mbarrier[sender]));
      return;
    }
    if (step_.part.sends() && blockIdx.x == 0) context_.publish();
    if (step_.part.receives()) sum_tokens(warp);
  }

 private:
  static constexpr i32 kElementBytes = sizeof(BFloat16::Element);
  static constexpr i32 kHeadersJudged = 1;  // a barrier

  [[nodiscard]] __device__ Header make_header() const {
    const RouteHead head = *route_.head;
    shared_.arrivals = head.arrivals;
    shared_.piece_bits = shape_.piece_bits(head.arrivals);
    return header_of(step_, head, step_.format.halved(shared_.piece_bits).panel_columns);
  }

  // Lane k sends the row of an arrival's top-k slot k. Its flag is raised while the next is being loaded.
  __device__ void send_terms(WarpWorkCounter& work, BulkBuffer buffer) const {
    if (context_.step_state().awaits_headers_before_writing() &&
        !cold_path([context = context_] { return context.handshake(); })) [[unlikely]]
      return;
    const i32 bits = shared_.piece_bits;
    const i32 items = context_.may_write_banks() ? shared_.arrivals << bits : 0;
    const i32 piece_bytes = context_.own_header().piece_columns * kElementBytes;
    u64* unraised = nullptr;
    for (i32 item = 0; work.take(items, item);) {
      const Arrival arrival = route_.arrivals[item >> bits];
      work.draw_next();
      const i32 row =
          this_lane() < route_.topk ? route_.slots[arrival.index * route_.topk + this_lane()].place : -1;
      const i32 offset = (item & ((1 << bits) - 1)) * piece_bytes;
      const i32 bytes = min(piece_bytes, step_.format.whole().value_bytes - offset);
      const Bank bank = context_.bank_of(arrival.source);
      const i32 term = arrival.token * route_.topk + this_lane();
      const RowSlot slot = bank.row(term, step_.format.slot_bytes);
      const bool sent = row >= 0 && bytes > 0 && context_.reaches(arrival.source) &&
                        !(arrival.source == step_.comm.rank && step_.sums_own_in_place) &&
                        bank.holds_row(term, step_.format.slot_bytes);
      for_each_lane(sent, [&](i32 lane) {
        buffer.load(step_.in.data + __shfl_sync(kAllLanes, row, lane) * step_.in.row_stride + offset, bytes,
                    CachePolicy::of(tuning_.inputs));
        raise(unraised);
        buffer.store_each(lane == this_lane() ? slot.data + offset : nullptr, bytes,
                          CachePolicy::of(tuning_.staged));
      });
      if (sent) unraised = &slot.flag(offset);
    }
    raise(unraised);
  }

  __device__ void raise(u64*& flag) const {
    if (flag == nullptr) return;
    BulkBuffer::flush();
    context_.raise_flag(*flag);
    flag = nullptr;
  }

  // Lane k has a token's term k.
  struct LaneTerm {
    Term term{-1, 0};
    float weight = 0.0F;
  };

  [[nodiscard]] __device__ LaneTerm lane_term(i32 token) const {
    if (token >= route_.tokens || this_lane() >= route_.topk) return {};
    LaneTerm listed{route_.terms[token * route_.topk + this_lane()], step_.weight(token, this_lane())};
    if (step_.leaves_out(token, this_lane())) listed.term.rank = -1;
    return listed;
  }

  // No peer waits for a sum, so they can be dealt out beforehand, whichever blocks are resident.
  __device__ void sum_tokens(i32 warp) const {
    const i32 summers = shape_.summers;
    const i32 blocks = static_cast<i32>(gridDim.x);
    // The first warp meets the peers, so it is the last to be given a sum.
    i32 item = (summers - 1 - warp) * blocks + static_cast<i32>(blockIdx.x);
    if (warp == 0) context_.handshake();
    LaneTerm next = lane_term(shape_.ranges.quotient(item));
    sync_warps(kHeadersJudged, summers);
    if (context_.outcome() != Outcome::kFine) [[unlikely]]
      return;
#pragma unroll 1
    while (item < route_.tokens * shape_.ranges.value) {
      const i32 token = shape_.ranges.quotient(item);
      const i32 begin = (item - token * shape_.ranges.value) * shape_.range_bytes;
      const LaneTerm listed = next;
      item += summers * blocks;
      next = lane_term(shape_.ranges.quotient(item));
      if (!sum_range(token, begin, min(begin + shape_.range_bytes, step_.format.whole().value_bytes), listed))
        return;
    }
  }

  __device__ bool sum_range(i32 token, i32 begin, i32 end, const LaneTerm& listed) const {
    const Term term = listed.term;
    const std::byte* row = nullptr;
    bool is_staged = false;
    bool arrived = true;
    if (term.rank >= 0 && context_.reaches(term.rank)) {
      if (term.rank == step_.comm.rank && step_.sums_own_in_place) {
        row = step_.in.data + term.index * step_.in.row_stride;
      } else if (context_.exposes(term.rank)) {
        row = context_.window_of(term.rank)
                  .exposed_rows(context_.headers()[term.rank].exposure, kElementBytes)
                  .row(term.index);
      } else {
        const RowSlot slot =
            context_.own_bank().row(token * route_.topk + this_lane(), step_.format.slot_bytes);
        row = slot.data;
        is_staged = true;
        arrived = context_.await_pieces(slot, begin, end, context_.piece_columns(term.rank) * kElementBytes);
      }
    }
    if (!in_all_lanes(arrived)) [[unlikely]]
      return false;
    std::byte* out = step_.out.data + token * step_.out.row_stride;
    for_range(begin, end, FastCombineShape::kStepBytes, [&](i32 first) {
      const i32 at = first + 16 * this_lane();
      Values<BFloat16> total;
      add_lane_rows(total, row, listed.weight, route_.topk, min(at, end - 16),
                    CachePolicy::of(tuning_.summed));
      link_model::round_trip(row != nullptr && !is_staged && term.rank != step_.comm.rank);
      if (at < end) store_vector(out + at, total.packed(), CachePolicy::of(tuning_.outputs));
    });
    if (shape_.discards) {
      __syncwarp();
      // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): `begin` is not negative
      for_range(begin, is_staged ? end : 0, kLineBytes, [&](i32 at) { discard_line(row + at); });
    }
    return true;
  }

  const CombineStep& step_;
  const RouteTables& route_;
  const FastCombineShape& shape_;
  const Tuning& tuning_;
  StepContext context_;
  FastCombineShared& shared_;
};

}  // namespace ferry::gpu
