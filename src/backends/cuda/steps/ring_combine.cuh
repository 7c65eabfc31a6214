#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/device/row_buffer.cuh"
#include "backends/cuda/device/sum.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {

struct RingCombineShared {
  PeerView peers[kMaxRanks];
  u64 landed[kMoverWarps];
  RowSum sums[kMoverWarps];
};

// How a block's warps are dealt out: senders first, then teams.
struct CombineRoles {
  i32 senders;
  i32 teams;
  i32 team_warps;

  static CombineRoles deal(const CombineStep& step, const Tuning& tuning, i32 warps, i32 buffer_bytes) {
    constexpr i32 kNamedBarriers = 15;
    const bool sends = step.route.by_expert() || !(step.header.exposure.exposed() || step.self.ranks == 1);
    const i32 wanted = step.route.by_expert() ? tuning.expert_senders : tuning.senders;
    const i32 senders =
        sends ? lesser(lesser(wanted, warps * 3 / 4), buffer_bytes / step.ring.slot_bytes) : 0;
    // Each thread of a team should have at least two vectors of a row.
    const i32 widest = greater(1, step.format.panel(0).value_bytes / (2 * 16 * kWarpLanes));
    const i32 team_warps = lesser(lesser(widest, warps - senders), step.route.by_expert() ? tuning.expert_team
                                                                   : sends                ? tuning.ring_team
                                                                           : tuning.direct_team);
    const i32 teams = (warps - senders) / team_warps;
    return {senders, team_warps > 1 ? lesser(teams, kNamedBarriers) : teams, team_warps};
  }
};

// Sums the rows that an arrival filled, with their weights.
template <class Format>
__device__ void sum_own_rows(const CombineStep& step, i32 index, const Panel& panel, RowSum& sum,
                             std::byte* out, CachePolicy policy) {
  const RouteTables& route = step.route;
  const Slot slot =
      this_lane() < route.topk ? route.slots[route.slot_at(index, this_lane())] : Slot{-1, 0.0F};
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
  sum_rows<Format>({this_lane(), kWarpLanes}, sum, policy, [](std::byte* to, uint4 vector) {
    __builtin_assume(__isShared(to));
    *reinterpret_cast<uint4*>(to) = vector;
  });
  __syncwarp();
}

// Pushes this rank's term of each arrival into its home's ring. The term is made ready first, so that it
// holds its slot for as short a time as it can.
template <class Format>
__device__ void send_terms(const CombineStep& step, const Tuning& tuning, const Meeting& meeting,
                           const PeerView* peers, RowBuffer buffer, RowSum& sum) {
  const Self& self = step.self;
  const i32 arrivals = step.route.head->arrivals;
  Tickets tickets(self.progress().next_expert_item, arrivals * step.format.panels);
  for (i32 item = 0; tickets.take(item);) {
    const PanelItem at = PanelItem::of(item, arrivals);
    const Arrival arrival = step.route.arrivals[at.index];
    if (arrival.source == self.rank && !step.route.by_expert()) {
      tickets.draw_next();
      continue;
    }
    const Panel panel = step.format.panel(at.panel);
    buffer.reclaim();
    if (step.route.by_expert()) {
      sum_own_rows<Format>(step, arrival.index, panel, sum, buffer.data(), CachePolicy::of(tuning.inputs));
    } else {
      buffer.load(Addend::of(step.in, arrival.index, panel), panel.columns, step.format.element_bytes,
                  CachePolicy::of(tuning.inputs));
    }

    const i32 sent = at.panel * peers[arrival.source].panel_items + arrival.term;
    const i32 slot = step.ring.slot(sent);
    const bool invited = in_all_lanes(this_lane() != 0 || step.ring.first_lap(sent) ||
                                      meeting.wait(self.window().invite(arrival.source, slot), sent));
    buffer.settle();
    if (!invited) return;
    RowBuffer::follow_signal();
    const Window home = meeting.window_of(arrival.source);
    buffer.store(step.ring.memory(home, sent), panel.bytes(), CachePolicy::of(tuning.staged));
    tickets.draw_next();
    buffer.flush();
    if (this_lane() == 0) meeting.signal_written(home.reply(self.rank, slot), sent);
  }
}

// The first warp of a team. It finds each token's rows, waits for them, and afterwards frees their slots.
// Lane i deals with the token's term i.
class TeamLead {
 public:
  __device__ TeamLead(const CombineStep& step, const Meeting& meeting, const PeerView* peers, bool ring_used)
      : step_(step), meeting_(meeting), peers_(peers), ring_used_(ring_used) {}

  // False if the step was aborted.
  __device__ bool prepare(i32 item, RowSum& sum) {
    const RouteTables& route = step_.route;
    const PanelItem at = PanelItem::of(item, route.tokens);
    const Panel panel = step_.format.panel(at.panel);
    const i32 begin = route.term_begin[at.index];
    const i32 count = route.term_begin[at.index + 1] - begin;
    if (this_lane() < step_.num_biases) {
      sum.addends[this_lane()] = Addend::of(step_.biases[this_lane()], at.index, panel);
    }
    if (this_lane() == 0) {
      sum.out = step_.out.at(at.index, panel.first_column);
      sum.count = step_.num_biases + count;
      sum.columns = panel.columns;
    }
    next_writer_ = -1;
    return in_all_lanes(this_lane() >= count || await_term(begin + this_lane(), at.panel, panel,
                                                           sum.addends[step_.num_biases + this_lane()]));
  }

  __device__ void free_slots() const {
    if (next_writer_ < 0) return;
    const i32 slot = step_.ring.slot(held_);
    u64& word = peers_[next_writer_].direct ? step_.self.window().turn(slot)
                                            : meeting_.window_of(next_writer_).invite(step_.self.rank, slot);
    meeting_.signal_read(word, held_ + step_.ring.slots);
  }

 private:
  // A term that is read in place still waits for its turn at its slot, and passes the slot on. Otherwise a
  // later term could be invited while an earlier one is still being read.
  __device__ bool await_term(i32 number, i32 panel_index, const Panel& panel, Addend& addend) {
    const Term term = step_.route.terms[number];
    const PeerView& peer = peers_[term.rank];
    const i32 terms = meeting_.own_header().panel_items;
    const Window own = step_.self.window();
    held_ = panel_index * terms + number;
    addend = peer.direct ? Addend::of(peer.rows, term.index, panel)
                         : Addend{step_.ring.memory(own, held_), step_.format.element_bytes, 1.0F};
    if (!ring_used_) return true;
    next_writer_ = next_writer(step_, held_, terms);
    if (peer.direct && step_.ring.first_lap(held_)) return true;
    const i32 slot = step_.ring.slot(held_);
    return meeting_.wait(peer.direct ? own.turn(slot) : own.reply(term.rank, slot), held_);
  }

  const CombineStep& step_;
  const Meeting& meeting_;
  const PeerView* peers_;
  bool ring_used_;
  i32 held_ = 0;
  i32 next_writer_ = -1;
};

__device__ inline void sync_team(i32 number, const Team& team) {
  __syncwarp();
  if (team.size > kWarpLanes) asm volatile("bar.sync %0, %1;" ::"r"(number + 1), "r"(team.size) : "memory");
}

// A team of warps sums one token at a time, so that each token gives its slots back soon.
template <class Format>
__device__ void sum_tokens(const CombineStep& step, const Tuning& tuning, const Meeting& meeting,
                           const PeerView* peers, i32 number, const Team& team, RowSum& sum) {
  const bool ring_used = any_needs_ring(peers, step.self.ranks);
  const CachePolicy loads = CachePolicy::of(tuning.staged);
  const CachePolicy stores = CachePolicy::of(tuning.outputs);
  const bool leads = team.index < kWarpLanes;
  TeamLead lead(step, meeting, peers, ring_used);
  Tickets tickets(step.self.progress().next_home_item, step.route.tokens * step.format.panels, leads);
  while (true) {
    if (i32 item = 0; leads && !(tickets.take(item) && lead.prepare(item, sum)) && this_lane() == 0)
      sum.count = -1;
    sync_team(number, team);
    if (sum.count < 0) return;
    sum_rows<Format>(team, sum, loads,
                     [&](std::byte* to, uint4 vector) { store_vector(to, vector, stores); });
    if (leads) tickets.draw_next();
    sync_team(number, team);
    lead.free_slots();
  }
}

template <class Format>
__device__ void combine_through_rings(const CombineStep& step, const Tuning& tuning, CombineRoles roles,
                                      const Meeting& meeting, RingCombineShared& shared, std::byte* buffers) {
  if (!meeting.announce() || !meeting.collect_peers(step, shared.peers)) return;
  if (const i32 warp = this_warp(); warp < roles.senders) {
    const RowBuffer buffer(buffers + warp * step.ring.slot_bytes, &shared.landed[warp], tuning.bulk);
    send_terms<Format>(step, tuning, meeting, shared.peers, buffer, shared.sums[warp]);
  } else if (const i32 number = (warp - roles.senders) / roles.team_warps; number < roles.teams) {
    const i32 first_warp = roles.senders + number * roles.team_warps;
    const Team team{this_thread() - first_warp * kWarpLanes, roles.team_warps * kWarpLanes};
    sum_tokens<Format>(step, tuning, meeting, shared.peers, number, team, shared.sums[first_warp]);
  }
}

// Last block.
__device__ __forceinline__ void finish_combine(const CombineStep& step, const Meeting& meeting) {
  if (!meeting.release_exposed(false)) rarely([&step] { spoil(this_block(), step); });
  meeting.finish(meeting.own_header().in_slots() ? 0 : step.format.panels);
}

}  // namespace ferry::gpu
