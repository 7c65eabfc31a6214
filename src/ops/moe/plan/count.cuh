#pragma once

#include "ops/moe/plan/counting.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// One warp's running histogram of its segment, in shared memory.
class SegmentCounter {
 public:
  __host__ __device__ static i32 words(const Placement& placement) {
    return histogram_columns(placement) + placement.ranks;
  }

  __device__ SegmentCounter(const CountStep& step, i32* memory)
      : step_(step),
        route_(step.route),
        histogram_(memory),
        bound_(reinterpret_cast<u32*>(memory + histogram_columns(step.placement))) {}

  __device__ void count(i32 segment) const {
    const i32 columns = histogram_columns(step_.placement);
    if (step_.placement.table != nullptr)
      prefetch_nearby(step_.placement.table->seat_of, step_.placement.experts * i32{sizeof(Seat)});
    for_range(this_lane(), words(step_.placement), kWarpLanes, [&](i32 at) { histogram_[at] = 0; });
    __syncwarp();
    const i32 end = min(route_.tiles, (segment + 1) * route_.segment_tiles);
    for_range(segment * route_.segment_tiles, end, 1, [&](i32 tile) { count_tile(tile); });
    for_range(this_lane(), columns, kWarpLanes, [&](i32 column) {
      route_.segment_histograms[i64{segment} * columns + column] = histogram_[column];
    });
    __syncwarp();
  }

 private:
  __device__ void count_tile(i32 tile) const {
    const i32 first_token = tile * kTileTokens;
    prefetch_rows(step_.ids, first_token, route_.tokens_in(tile), route_.topk);
    prefetch_rows(step_.chosen_ranks, first_token, route_.tokens_in(tile), step_.comm.ranks);
    for_range(this_lane(), kTileTokens << route_.slot_bits, kWarpLanes, [&](i32 at) {
      const i32 token = first_token + (at >> route_.slot_bits);
      const i32 slot = at & ((1 << route_.slot_bits) - 1);
      const i64 position = route_.slot_at(token, slot);
      Seat seat;
      if (token < route_.tokens && slot < route_.topk) {
        bool bad = false;
        seat = route_.seats[position] = seat_to_count(step_, token, slot, bad);
        if (bad) note_bad(position);
      }
      count_slot(token, position, seat);
    });
    __syncwarp();
    if (route_.by_ranks) bind_to_chosen_ranks(tile);
    for_range(this_lane(), step_.comm.ranks, kWarpLanes, [&](i32 rank) {
      i32& tokens = histogram_[step_.placement.experts + rank];
      route_.shares[i64{tile} * step_.comm.ranks + rank] = {bound_[rank], tokens};
      tokens += __popc(bound_[rank]);
      bound_[rank] = 0;
    });
    __syncwarp();
  }

  __device__ void note_bad(i64 position) const {
    atomicMax(reinterpret_cast<unsigned long long*>(&step_.comm.progress().bad_input),
              ~static_cast<u64>(position));
  }

  // Each lane has one token.
  __device__ void bind_to_chosen_ranks(i32 tile) const {
    const i32 token = tile * kTileTokens + this_lane();
    i32 chosen = 0;
    for_range(0, step_.comm.ranks, 1, [&](i32 rank) {
      const bool goes = token < route_.tokens && goes_to(step_, token, rank);
      const u32 tokens = __ballot_sync(kAllLanes, goes);
      if (this_lane() == 0) bound_[rank] = tokens;
      chosen += goes ? 1 : 0;
    });
    if (chosen > kMaxTopk) note_bad(token);
    __syncwarp();
  }

  // Each lane has one slot, in (token, slot) order. Lanes with the same seat take places in lane order.
  __device__ void count_slot(i32 token, i64 position, Seat seat) const {
    if (seat.taken() && !route_.by_ranks) atomicOr(&bound_[seat.rank], 1U << (token % kTileTokens));
    if (route_.by_expert()) {
      __syncwarp();
      const u32 alike = __match_any_sync(kAllLanes, static_cast<i32>(seat.number));
      if (seat.taken())
        route_.places[position] = histogram_[seat.number] + count_bits_below(alike, this_lane());
      __syncwarp();
    }
    if (seat.taken()) atomicAdd(&histogram_[seat.number], 1);
  }

  const CountStep& step_;
  const RouteTables& route_;
  i32* histogram_;
  u32* bound_;  // for each rank, the tile's tokens that go there
};

// The prefix sums takes the place of the warps' histograms, and is larger than any one of them.
inline i32 counting_warps(const CountStep& step, i32 shared_bytes) {
  require_shared_memory(CountScratch::bytes(step), shared_bytes);
  return min(kPlannerWarps, shared_bytes / (4 * SegmentCounter::words(step.placement)));
}

// The rank's own totals are in the prefix sums.
__device__ inline void swap_and_settle(const CountStep& step, const StepContext& context,
                                       CountScratch& scratch) {
  const ThreadGroup block = this_block();
  if (!context.await_turn()) return;
  block.for_each_by_lanes(step.comm.ranks, [&](i32 peer) {
    if (!context.is_local(peer)) return;
    i32* histogram = histogram_in(context.window_of(peer), context.number(), step.comm.rank);
    for_range(this_lane(), histogram_columns(step.placement), kWarpLanes,
              [&](i32 column) { histogram[column] = scratch.prefix_sums.totals()[column]; });
  });
  __syncthreads();
  if (context.nodes().are_several() && this_warp() == 0)
    post_histogram(step.comm, context.number(), scratch.prefix_sums.totals(),
                   histogram_columns(step.placement));
  context.publish();
  if (!context.collect([](i32, const Header&) {})) return;
  context.fail(settle_counts(block, step, context.number(), scratch));
  if (context.all_fine() && block.index == 0 && step.serial != 0) {
    system_word(moe_results(*step.comm.control_block).count_serial)
        .store(step.serial, cuda::memory_order_release);
  }
}

// Warps count segments with no waits. The last block to finish swaps the totals with the peers.
__device__ __forceinline__ void take_count_step(const CountStep& step, i32 warps, BlockGroup block_group,
                                                StepShared& state, std::byte* memory) {
  const StepContext context(step.comm, state, block_group.blocks);
  const auto make_header = [&] { return header_of(step); };
  if (const i32 warp = this_warp(); context.begin(make_header) && warp < warps) {
    const SegmentCounter counter(
        step, reinterpret_cast<i32*>(memory) + warp * SegmentCounter::words(step.placement));
    for (i32 segment = warp * block_group.blocks + block_group.block; segment < step.route.segments;
         segment += warps * block_group.blocks) {
      counter.count(segment);
    }
  }
  if (!context.leave(Wrote::kTables)) return;
  if (!context.all_fine()) return context.finish(0);

  auto& scratch = *reinterpret_cast<CountScratch*>(memory);
  const u64 bad_id = step.comm.progress().bad_input;
  if (this_thread() == 0 && bad_id != 0) report_bad_id(step, static_cast<i64>(~bad_id), context.own_header());
  scratch.seating.load(this_block(), step.placement);
  scan_segments(this_block(), step, scratch.prefix_sums.totals());
  __syncthreads();
  while (true) {
    swap_and_settle(step, context, scratch);
    context.finish(0);
    if (__syncthreads_and(context.outcome() != Outcome::kRetry)) return;
    context.begin(make_header);
  }
}

}  // namespace ferry::gpu
