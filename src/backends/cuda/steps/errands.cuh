#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/device/term_groups.cuh"

// A home's errands in a combine through the rings.
namespace ferry::gpu {

// Across nodes each block keeps back its last warps. In the block that speaks the very last sends the
// errands, and with GPUDirect the others make the gateway's sums. A graph may be replayed with it or without.
constexpr i32 kNodeSumWarps = 4;
constexpr i32 kErrandWarps = kAcrossNodes ? 1 + kNodeSumWarps : 0;

// By one warp, in the order of the tokens. Errands take the place of invitations to remote ranks.
__device__ inline __noinline__ void send_errands(const CombineStep& step, Meeting meeting) {
  const RouteTables& route = step.route;
  for (i32 item = 0; item < route.tokens * step.format.panels; ++item) {
    const PanelItem at = PanelItem::of(item, route.tokens);
    const i32 begin = route.first_term(at.index);
    const bool exists = begin + this_lane() < route.first_term(at.index + 1);
    const GroupedTerm term = GroupedTerm::of(step, exists ? route.term(begin + this_lane()).rank : -1);
    const bool is_remote = meeting.is_remote(term.rank);
    if (__ballot_sync(kAllLanes, is_remote) == 0) continue;

    const bool copies_side = term.is_merged() && at.panel == 0 && step.side.from_owners;
    const Errand errand{at.panel * meeting.own_header().panel_items + begin + term.lane, term.rank,
                        !term.summed_away || term.ends_group(), copies_side,
                        copies_side ? step.columns_owned_by(term.rank, at.index) : 0};
    if (!in_all_lanes(!is_remote || step.ring.first_lap(errand.item) ||
                      meeting.wait(step.self.window().turn(step.ring.slot(errand.item)), errand.item)))
      return;
    Post post(step.self);
    post.errand(is_remote, meeting.nodes().gateway_to(greater(term.rank, 0)), errand);
    post.send();
  }
  post_last_errands(step.self);  // not at the kernel's end, since the gateways' own kernels wait for this
}

}  // namespace ferry::gpu
