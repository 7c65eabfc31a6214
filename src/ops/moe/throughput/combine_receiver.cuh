#pragma once

#include "device/cuda/sum_pipeline.cuh"
#include "ops/moe/compat/combine_extras.cuh"
#include "ops/moe/step_context.cuh"
#include "ops/moe/throughput/combine_roles.cuh"

namespace ferry::gpu {

// A warp that takes this rank's tokens one at a time. It waits for a token's terms, has a pipeline
// add them up, and frees their slots. Lane i deals with term i.
template <class Format, bool kUsual>
class CombineReceiver {
 public:
  __device__ CombineReceiver(const CombineStep& step, const StepContext& context, const PeerView* peers)
      : step_(step), context_(context), peers_(peers), ring_used_(any_needs_ring(peers, step.comm.ranks)) {}

  __device__ void run(SumProducer<Format, kUsual> sums, CachePolicy loads) const {
    WorkCounter work(step_.comm.progress().next_own_item, step_.route.tokens * step_.format.panels);
    for (i32 item = 0; work.take(item);) {
      const PanelItem at = panel_item_of<kUsual>(item, step_.route.tokens);
      const LaneTerm own = lane_term(at);
      const i32 next =
          own.exists && ring_used_ ? next_writer<kUsual>(step_, own.item, panel_items()) : kNoNextTerm;
      if (!in_all_lanes(!own.exists || !ring_used_ || await(own))) break;
      RowBuffer::fence_async_proxy();
      work.draw_next();
      sums.post(sum_of(at, own), loads, is_read_from_peer(own.term.rank));
      if (step_.side.width != 0 && at.panel == 0) sum_side_of(at.index, own);
      sums.await();
      if (next != kNoNextTerm) pass_on(own.item, own.slot, next);
    }
    sums.close();
  }

 private:
  struct LaneTerm {
    bool exists;
    Term term;
    GroupedTerm grouped;
    i32 item;  // its number in the ring
    i32 slot;

    // Its gateway has added it to the last of its group.
    [[nodiscard]] __device__ bool is_in_later_term() const {
      return grouped.summed_away && !grouped.ends_group();
    }
  };

  [[nodiscard]] __device__ i32 panel_items() const { return context_.own_header().panel_items; }
  [[nodiscard]] __device__ bool has_groups() const {
    return !kUsual && (kAcrossNodes || step_.node_ranks != 0);
  }
  [[nodiscard]] __device__ bool skips_ring(i32 rank) const { return rank < 0 || peers_[rank].direct; }
  [[nodiscard]] __device__ bool is_read_from_peer(i32 rank) const {
    return rank >= 0 && rank != step_.comm.rank && peers_[rank].direct;
  }

  [[nodiscard]] __device__ const std::byte* image_of(const LaneTerm& own) const {
    return step_.ring.slot_memory(context_.nodes().recv_window_for(own.term.rank), own.slot);
  }

  [[nodiscard]] __device__ LaneTerm lane_term(PanelItem at) const {
    const RouteTables& route = step_.route;
    const i32 begin = route.first_term(at.index);
    const bool exists = begin + this_lane() < route.first_term(at.index + 1);
    Term term = exists ? route.term(begin + this_lane()) : Term{-1, 0};
    GroupedTerm grouped{this_lane()};
    if (has_groups()) {
      grouped = GroupedTerm::of(step_, term.rank);
      term = {grouped.rank, __shfl_sync(kAllLanes, term.index, grouped.lane)};
    }
    const i32 item = at.panel * panel_items() + begin + grouped.lane;
    return {exists, term, grouped, item, step_.ring.slot(item)};
  }

  // A term that is read in place, or has no row, still waits for its turn at its slot, and passes the slot
  // on. Otherwise a later term could be invited while an earlier one is still being read.
  [[nodiscard]] __device__ bool await(const LaneTerm& own) const {
    const i32 rank = own.term.rank;
    if (skips_ring(rank) && step_.ring.first_lap(own.item)) return true;
    const Window window = step_.comm.window();
    const i32 slot = own.slot;
    if (const Nodes nodes = context_.nodes(); nodes.is_remote(rank))
      return own.is_in_later_term() ||
             context_.wait(nodes.staging_window().reply(nodes.gateway_to(rank), slot), own.item);
    return context_.wait(skips_ring(rank) ? window.turn(slot) : window.reply(rank, slot), own.item);
  }

  [[nodiscard]] __device__ BufferedSum sum_of(PanelItem at, const LaneTerm& own) const {
    const Panel panel = panel_of<kUsual>(step_.format, at.panel);
    const bool is_addend = own.term.rank >= 0 && !own.is_in_later_term();
    Addend addend{};
    if (is_addend) {
      const PeerView& peer = peers_[own.term.rank];
      addend = peer.direct ? Addend::of(peer.rows.ungrouped(), own.term.index, panel)
                           : Addend{image_of(own), step_.format.element_bytes, 1.0F};
    }
    const bool has_long_group = has_groups() && __any_sync(kAllLanes, is_addend && !own.grouped.ends_group());
    return {addend,
            step_.biases,
            step_.num_biases,
            at.index,
            panel.first_column,
            panel.columns,
            step_.out.at(at.index, panel.first_column),
            has_long_group ? __ballot_sync(kAllLanes, own.grouped.ends_group()) : 0,
            !kUsual && step_.widens};
  }

  __device__ void sum_side_of(i32 token, const LaneTerm& own) const {
    const i32 count = __popc(__ballot_sync(kAllLanes, own.exists));
    if (kAcrossNodes) {
      sum_grouped_side(step_, peers_, token, count, own.term, own.grouped, image_of(own));
    } else {
      sum_side(step_, peers_, token, count, own.term, image_of(own));
    }
  }

  // Gives the slot of `item` to the rank whose term has it next.
  __device__ void pass_on(i32 item, i32 slot, i32 rank) const {
    u64& word = skips_ring(rank) || context_.is_remote(rank)
                    ? step_.comm.window().turn(slot)
                    : context_.window_of(rank).invite(step_.comm.rank, slot);
    context_.signal_read(word, item + step_.ring.slots);
  }

  const CombineStep& step_;
  const StepContext& context_;
  const PeerView* peers_;
  bool ring_used_;
};

}  // namespace ferry::gpu
