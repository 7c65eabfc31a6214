#pragma once

#include "device/cuda/row_buffer.cuh"
#include "device/cuda/sum.cuh"
#include "ops/moe/compat/combine_extras.cuh"
#include "ops/moe/poison.h"
#include "ops/moe/step_context.cuh"
#include "ops/moe/throughput/forward_requests.cuh"
#include "ops/moe/throughput/node_sums.cuh"

namespace ferry::gpu {

struct RingCombineShared {
  PeerView peers[kKernelRanks];
  u64 mbarrier[kMoverWarps];
  RowSum sums[kMoverWarps];
};

// How a block's warps are dealt out: senders first, then thread groups.
struct CombineRoles {
  i32 senders;
  i32 groups;
  i32 group_warps;

  static CombineRoles deal(const CombineStep& step, const Tuning& tuning, i32 warps, i32 buffer_bytes) {
    constexpr i32 kNamedBarriers = 15;
    require_shared_memory(step.ring.slot_bytes, buffer_bytes);
    const bool sends = step.route.by_expert() || !(step.header.exposure.exposed() || step.comm.ranks == 1);
    const bool sums = step.route.sums_on_each_rank();
    const i32 wanted = sums ? tuning.expert_senders : tuning.senders;
    const i32 senders = sends ? min(min(wanted, warps * 3 / 4), buffer_bytes / step.ring.slot_bytes) : 0;
    // Each thread of a thread group should have at least two vectors of a row.
    const i32 widest = max(1, step.format.panel(0).value_bytes / (2 * 16 * kWarpLanes));
    const i32 group_warps = min(min(widest, warps - senders), sums    ? tuning.expert_group
                                                              : sends ? tuning.ring_group
                                                                      : tuning.direct_group);
    const i32 groups = (warps - senders) / group_warps;
    return {senders, group_warps > 1 ? min(groups, kNamedBarriers) : groups, group_warps};
  }
};

// In flight for each thread. With eight, the kernel spills registers.
constexpr i32 kRingLoads = 7;

// Lane k gets top-k slot k of an arrival.
__device__ __forceinline__ Slot lane_slot(const RouteTables& route, i32 index) {
  return this_lane() < route.topk ? route.slots[route.slot_at(index, this_lane())] : Slot{-1, 0.0F};
}

// Sums the rows that an arrival filled, with their weights.
template <class Format>
__device__ void sum_own_rows(const CombineStep& step, i32 index, const Panel& panel, RowSum& sum,
                             std::byte* out, CachePolicy policy) {
  const Slot slot = lane_slot(step.route, index);
  const u32 filled = __ballot_sync(kAllLanes, slot.place >= 0);
  if (slot.place >= 0) {
    sum.addends[count_bits_below(filled, this_lane())] =
        Addend::of(step.in, slot.place, panel, step.weighted ? slot.weight : 1.0F);
  }
  if (this_lane() == 0) {
    sum.out = out;
    sum.count = __popc(filled);
    sum.columns = panel.columns;
  }
  __syncwarp();
  sum_rows<Format, kRingLoads>({this_lane(), kWarpLanes}, sum, policy, [](std::byte* to, uint4 vector) {
    __builtin_assume(__isShared(to));
    *reinterpret_cast<uint4*>(to) = vector;
  });
  __syncwarp();
}

// Pushes this rank's term of each arrival into its home's ring. The term is made ready first, so that it
// holds its slot for as short a time as it can.
template <class Format, Extras kExtras>
__device__ void send_terms(const CombineStep& step, const Tuning& tuning, const StepContext& context,
                           const PeerView* peers, RowBuffer buffer, RowSum& sum) {
  const DeviceComm& comm = step.comm;
  const RouteTables& route = step.route;
  const i32 arrivals = route.head->arrivals;
  const bool by_slot = kExtras == Extras::kSideBySlot || (kExtras == Extras::kAll && route.by_slot);
  const bool sums =
      kExtras == Extras::kSideByExpert || (kExtras != Extras::kSideByRank && !by_slot && route.by_expert());
  WorkCounter work(comm.progress().next_peer_item, arrivals * step.format.panels);
  for (i32 item = 0; work.take(item);) {
    const PanelItem at = PanelItem::of(item, arrivals);
    const Arrival arrival = route.arrivals[at.index];
    if (arrival.source == comm.rank && !route.by_expert()) {
      work.draw_next();
      continue;
    }
    const Panel panel = step.format.panel(at.panel);
    const i32 row = by_slot ? lane_slot(route, arrival.index).place : -1;
    // An arrival has at least one row, so the last turn of this loop draws the next ticket.
#pragma unroll 1
    for (u32 lanes = by_slot ? __ballot_sync(kAllLanes, row >= 0) : 1; lanes != 0;) {
      const i32 lane = __ffs(static_cast<i32>(lanes)) - 1;
      lanes &= lanes - 1;
      buffer.wait_store_read();
      if (kExtras != Extras::kNone && at.panel == 0) stage_side(step, arrival.index, buffer.data());
      if (sums) {
        sum_own_rows<Format>(step, arrival.index, panel, sum, buffer.data(), CachePolicy::of(tuning.inputs));
      } else {
        buffer.load(Addend::of(step.in, by_slot ? __shfl_sync(kAllLanes, row, lane) : arrival.index, panel),
                    panel.columns, step.format.element_bytes, CachePolicy::of(tuning.inputs));
      }

      const i32 term = by_slot ? arrival.token * route.topk + lane : arrival.term;
      const i32 sent = at.panel * peers[arrival.source].panel_items + term;
      const i32 slot = step.ring.slot(sent);
      const bool invited = in_all_lanes(this_lane() != 0 || step.ring.first_lap(sent) ||
                                        context.wait(context.nodes().invitation(arrival.source, slot), sent));
      buffer.settle();
      if (!invited) return;
      RowBuffer::fence_async_proxy();
      const Window home = context.window_of(arrival.source);
      const i32 side_width = kExtras != Extras::kNone && at.panel == 0 ? step.side.width : 0;
      buffer.store(step.ring.memory(home, sent), panel.bytes() + round_up(4 * side_width, 16),
                   CachePolicy::of(tuning.staged));
      if (lanes == 0) work.draw_next();
      buffer.flush();
      if (this_lane() == 0) {
        context.signal_written(context.is_remote(arrival.source)
                                   ? context.nodes().forward_buffer_of(arrival.source).written[slot]
                                   : home.reply(comm.rank, slot),
                               sent);
      }
    }
  }
}

// The first warp of a thread group. It finds each token's rows, waits for them, and afterwards frees their
// slots. Lane i deals with the token's term i.
template <Extras kExtras>
class GroupLead {
 public:
  __device__ GroupLead(const CombineStep& step, const StepContext& context, const PeerView* peers,
                       bool ring_used)
      : step_(step), context_(context), peers_(peers), ring_used_(ring_used) {}

  // False if the step was aborted.
  __device__ bool prepare(i32 item, RowSum& sum) {
    const RouteTables& route = step_.route;
    const PanelItem at = PanelItem::of(item, route.tokens);
    const Panel panel = step_.format.panel(at.panel);
    const i32 begin = route.first_term(at.index);
    const i32 count = route.first_term(at.index + 1) - begin;
    Term term = this_lane() < count ? route.term(begin + this_lane()) : Term{-1, 0};
    GroupedTerm grouped{this_lane()};
    if constexpr (kAcrossNodes) {
      grouped = GroupedTerm::of(step_, term.rank);
      term = {grouped.rank, __shfl_sync(kAllLanes, term.index, grouped.lane)};
    }
    const bool is_in_later_term = grouped.summed_away && !grouped.ends_group();
    const bool is_addend = term.rank >= 0 && !is_in_later_term;
    const u32 present = __ballot_sync(kAllLanes, is_addend);
    if (this_lane() < step_.num_biases) {
      sum.addends[this_lane()] = Addend::of(step_.biases[this_lane()], at.index, panel);
    }
    if (this_lane() == 0) {
      sum.out = step_.out.at(at.index, panel.first_column);
      sum.count = step_.num_biases + __popc(present);
      sum.columns = panel.columns;
    }
    if (kAcrossNodes) {
      mark_groups(grouped, present, sum);
    } else if (kExtras == Extras::kAll && step_.node_ranks != 0) {
      mark_nodes(term, count, sum);
    }
    next_writer_ = kNoNextTerm;
    held_ = at.panel * context_.own_header().panel_items + begin + grouped.lane;
    const std::byte* image = step_.ring.memory(context_.nodes().recv_window_for(term.rank), held_);
    if (is_addend) {
      const PeerView& peer = peers_[term.rank];
      sum.addends[step_.num_biases + count_bits_below(present, this_lane())] =
          peer.direct ? Addend::of(peer.rows, term.index, panel)
                      : Addend{image, step_.format.element_bytes, 1.0F};
    }
    if (!in_all_lanes(this_lane() >= count || !ring_used_ || await_term(term.rank, is_in_later_term)))
      return false;
    if (kExtras == Extras::kNone || step_.side.width == 0 || at.panel != 0) return true;
    if (kAcrossNodes) {
      sum_grouped_side(step_, peers_, at.index, count, term, grouped, image);
    } else {
      sum_side<kExtras>(step_, peers_, at.index, count, term, image);
    }
    return true;
  }

  __device__ void free_slots() const {
    if (next_writer_ == kNoNextTerm) return;
    const i32 slot = step_.ring.slot(held_);
    u64& word = skips_ring(next_writer_) || context_.is_remote(next_writer_)
                    ? step_.comm.window().turn(slot)
                    : context_.window_of(next_writer_).invite(step_.comm.rank, slot);
    context_.signal_read(word, held_ + step_.ring.slots);
  }

 private:
  [[nodiscard]] __device__ bool skips_ring(i32 rank) const { return rank < 0 || peers_[rank].direct; }

  __device__ void mark_nodes(Term term, i32 count, RowSum& sum) const {
    const i32 node = step_.node_of(term.rank);
    const i32 next = __shfl_down_sync(kAllLanes, node, 1);
    const u32 ends = __ballot_sync(kAllLanes, this_lane() + 1 == count || next != node);
    if (this_lane() == 0) sum.node_ends = ends;
  }

  // 0 if no group has several addends.
  __device__ static void mark_groups(const GroupedTerm& term, u32 present, RowSum& sum) {
    const bool ends = has_bit(present, this_lane()) && term.ends_group();
    const u32 marks = __reduce_or_sync(kAllLanes, ends ? 1U << count_bits_below(present, this_lane()) : 0);
    if (this_lane() == 0) sum.node_ends = __popc(marks) == __popc(present) ? 0 : marks;
  }

  // A term that is read in place, or has no row, still waits for its turn at its slot, and passes the slot
  // on. Otherwise a later term could be invited while an earlier one is still being read.
  __device__ bool await_term(i32 rank, bool is_in_later_term) {
    next_writer_ = next_writer(step_, held_, context_.own_header().panel_items);
    if (skips_ring(rank) && step_.ring.first_lap(held_)) return true;
    const Window own = step_.comm.window();
    const i32 slot = step_.ring.slot(held_);
    if (const Nodes nodes = context_.nodes(); nodes.is_remote(rank))
      return is_in_later_term ||
             context_.wait(nodes.staging_window().reply(nodes.gateway_to(rank), slot), held_);
    return context_.wait(skips_ring(rank) ? own.turn(slot) : own.reply(rank, slot), held_);
  }

  const CombineStep& step_;
  const StepContext& context_;
  const PeerView* peers_;
  bool ring_used_;
  i32 held_ = 0;
  i32 next_writer_ = kNoNextTerm;
};

__device__ inline void sync_group(i32 number, const ThreadGroup& threads) {
  if (threads.size == kWarpLanes) return __syncwarp();
  sync_warps(number + 1, threads.size / kWarpLanes);
}

// A thread group of warps sums one token at a time, so that each token gives its slots back soon.
template <class Format, Extras kExtras>
__device__ void sum_tokens(const CombineStep& step, const Tuning& tuning, const StepContext& context,
                           const PeerView* peers, i32 number, const ThreadGroup& threads, RowSum& sum) {
  const bool ring_used = any_needs_ring(peers, step.comm.ranks);
  const CachePolicy loads = CachePolicy::of(tuning.staged);
  const CachePolicy stores = CachePolicy::of(tuning.outputs);
  const bool leads = threads.index < kWarpLanes;
  GroupLead<kExtras> lead(step, context, peers, ring_used);
  WorkCounter work(step.comm.progress().next_own_item, step.route.tokens * step.format.panels, leads);
  while (true) {
    if (i32 item = 0; leads && !(work.take(item) && lead.prepare(item, sum)) && this_lane() == 0)
      sum.count = -1;
    sync_group(number, threads);
    if (sum.count < 0) return;
    if (kAcrossNodes ? sum.node_ends != 0 : kExtras == Extras::kAll && step.node_ranks != 0) {
      sum_by_nodes<Format>(threads, sum, step.num_biases);
    } else {
      sum_rows<Format, kRingLoads>(threads, sum, loads,
                                   [&](std::byte* to, uint4 vector) { store_vector(to, vector, stores); });
    }
    if (leads) work.draw_next();
    sync_group(number, threads);
    lead.free_slots();
  }
}

template <class Format, Extras kExtras>
__device__ void combine_through_rings(const CombineStep& step, const Tuning& tuning, CombineRoles roles,
                                      const StepContext& context, RingCombineShared& shared,
                                      std::byte* buffers) {
  if (!context.announce() || !context.collect_peers(step, shared.peers)) return;
  const bool sums_for_nodes = context.nodes().use_gpudirect();
  context.become_gateway(step.ring, step.format,
                         sums_for_nodes ? static_cast<i32>(gridDim.x) * kNodeSumWarps : 0);
  const i32 warp = this_warp();
  if (const i32 from_last = this_block().size / kWarpLanes - 1 - warp;
      kAcrossNodes && from_last < kForwardRequestWarps) {
    if (from_last == 0 && context.nodes().are_several() && context.is_leader())
      send_forward_requests(step, context);
    if (from_last != 0 && sums_for_nodes) send_node_sums<Format>(step, context, shared.sums[warp]);
  } else if (warp < roles.senders) {
    const RowBuffer buffer(buffers + warp * step.ring.slot_bytes, &shared.mbarrier[warp], tuning.bulk);
    send_terms<Format, kExtras>(step, tuning, context, shared.peers, buffer, shared.sums[warp]);
  } else if (const i32 number = (warp - roles.senders) / roles.group_warps; number < roles.groups) {
    const i32 first_warp = roles.senders + number * roles.group_warps;
    const ThreadGroup threads{this_thread() - first_warp * kWarpLanes, roles.group_warps * kWarpLanes};
    sum_tokens<Format, kExtras>(step, tuning, context, shared.peers, number, threads,
                                shared.sums[first_warp]);
  }
}

// Last block.
__device__ __forceinline__ void finish_combine(const CombineStep& step, const StepContext& context) {
  if (!context.release_exposed(false))
    cold_path([&step, outcome = context.outcome()] { poison(this_block(), step, outcome); });
  context.finish(context.own_header().in_slots() ? 0 : step.format.panels);
}

}  // namespace ferry::gpu
