#pragma once

#include "device/cuda/divisor.cuh"
#include "ops/moe/source/steps.h"
#include "ops/moe/step_context.cuh"
#include "ops/moe/token_sum.cuh"

namespace ferry::gpu {

// How a launch cuts each row into a warp's items. It changes no result.
struct RowRanges {
  Divisor count;
  i32 columns;

  // As many as leave each of `warps` one, in whole steps, but with at most `most_steps` each.
  static RowRanges of(i32 rows, i32 hidden, i32 step_columns, i32 warps, i32 most_steps) {
    const i32 steps = ceil_div(hidden, step_columns);
    const i32 steps_each = min(most_steps, ceil_div(steps, max(1, warps / max(1, rows))));
    return {Divisor::of(max(1, ceil_div(steps, steps_each))), steps_each * step_columns};
  }
};

// One block's part in a combine from the source layout. No peer waits for a sum, so they can be dealt out
// beforehand, whichever blocks are resident.
template <class Format>
class SourceCombine {
 public:
  __device__ SourceCombine(const SourceCombineStep& step, const RowRanges& ranges, const StepContext& context)
      : step_(step), sums_(step.sums), ranges_(ranges), context_(context) {}

  __device__ void run() const {
    const i32 blocks = static_cast<i32>(gridDim.x);
    const i32 items = sums_.route.tokens * ranges_.count.value;
    // The first warps meet the peers, so they are the last to be given a sum.
    i32 item = (kSourceWarps - 1 - this_warp()) * blocks + static_cast<i32>(blockIdx.x);
    pdl_wait();
    context_.open([&] { return header_of(step_); }, SourceCombineStep::kPart);
    i32 rank = lane_rank(item);
    if (!context_.has_begun() || !context_.await_turn()) [[unlikely]]
      return;
    if (blockIdx.x == 0) context_.publish();
    if (this_warp() == 0) context_.handshake();
    __syncthreads();
    if (context_.outcome() != Outcome::kFine || item >= items) return;
#pragma unroll 1
    while (item < items) {
      const i32 token = ranges_.count.quotient(item);
      const i32 begin = (item - token * ranges_.count.value) * ranges_.columns;
      const i32 term = in_rising_order(rank);
      item += kSourceWarps * blocks;
      rank = lane_rank(item);
      sum_range(token, begin, min(begin + ranges_.columns, sums_.format.hidden), term);
    }
    look_for_revocation();
  }

 private:
  // Lane k gets the rank of the token's slot k, or -1.
  [[nodiscard]] __device__ i32 lane_rank(i32 item) const {
    const RouteTables& route = sums_.route;
    const i32 token = ranges_.count.quotient(item);
    return token < route.tokens && this_lane() < route.topk
               ? route.seats[token * route.topk + this_lane()].rank
               : -1;
  }

  // Each rank once, and then -1.
  [[nodiscard]] __device__ static i32 in_rising_order(i32 rank) {
    constexpr u32 kNone = ~0U;
    auto left = static_cast<u32>(rank);
    u32 ordered = kNone;
#pragma unroll 1
    for (i32 lane = 0;; ++lane) {
      const u32 least = __reduce_min_sync(kAllLanes, left);
      if (least == kNone) return static_cast<i32>(ordered);
      if (lane == this_lane()) ordered = least;
      if (left == least) left = kNone;
    }
  }

  __device__ void sum_range(i32 token, i32 begin, i32 end, i32 rank) const {
    const std::byte* row = rank < 0 ? nullptr : step_.term_at(context_.window_of(rank), token);
    sum_in_registers<Format>(sums_, token, begin, end, {row, 1.0F, rank >= 0 && rank != sums_.comm.rank},
                             __popc(__ballot_sync(kAllLanes, rank >= 0)));
  }

  // This warp's rows have arrived by now, so one that was overwritten comes with its revocation.
  __device__ void look_for_revocation() const {
    for_range(this_lane(), sums_.comm.ranks, kWarpLanes, [&](i32 peer) {
      const u64 mark = read_relaxed(sums_.comm.window().head().done[peer]);
      if (context_.reaches(peer) && context_.step_state().is_revocation(mark))
        context_.fail(Outcome::kAborted);
    });
  }

  const SourceCombineStep& step_;
  const CombineStep& sums_;
  const RowRanges& ranges_;
  StepContext context_;
};

// By a warp. See `StagingJob`.
template <bool kCasts>
__device__ __forceinline__ void stage_results(const SourceCombineStep& step, const RowRanges& ranges,
                                              i32 first_item, i32 warps) {
  const CombineStep& sums = step.sums;
  RowFormat format = sums.format;
  format.panel_columns = ranges.columns;
  if (!step.has_open_views()) return;
  for_range(first_item, sums.route.rows * ranges.count.value, warps, [&](i32 item) {
    const i32 row = item / ranges.count.value;
    if (sums.route.arrivals[row].index < 0) return;
    const Panel piece = format.panel(item - row * ranges.count.value);
    const Addend from = Addend::of(sums.in, row, piece);
    const RowPlace to = place_of(step.buffer.at(row, 0), format, piece);
    if constexpr (kCasts) {
      cast_term(from, piece.columns, to);
    } else if (from.stride == format.element_bytes && low_bits(from.data) % 16 == 0) {
      copy_words<uint4, 8>(to.values, from.data, piece.value_bytes / 16, 16);
    } else {
      copy_elements(to.values, from.data, piece.columns, format.element_bytes, from.stride);
    }
  });
}

}  // namespace ferry::gpu
