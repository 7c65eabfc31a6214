#pragma once

#include "ops/moe/step_context.cuh"
#include "ops/moe/term_groups.cuh"

// A home's forward requests in a combine through the rings.
namespace ferry::gpu {

// Across nodes each block keeps back its last warps. In the leader block the very last sends the
// forward requests, and with GPUDirect the others make the gateway's sums. A graph may be replayed with it or
// without.
constexpr i32 kNodeSumWarps = 4;
constexpr i32 kForwardRequestWarps = kAcrossNodes ? 1 + kNodeSumWarps : 0;

// By one warp, in the order of the tokens. Forward requests take the place of invitations to remote ranks.
__device__ inline __noinline__ void send_forward_requests(const CombineStep& step, StepContext context) {
  const RouteTables& route = step.route;
  for (i32 item = 0; item < route.tokens * step.format.panels; ++item) {
    const PanelItem at = PanelItem::of(item, route.tokens);
    const i32 begin = route.first_term(at.index);
    const bool exists = begin + this_lane() < route.first_term(at.index + 1);
    const GroupedTerm term = GroupedTerm::of(step, exists ? route.term(begin + this_lane()).rank : -1);
    const bool is_remote = context.is_remote(term.rank);
    if (__ballot_sync(kAllLanes, is_remote) == 0) continue;

    const bool copies_side = term.is_merged() && at.panel == 0 && step.side.from_owners;
    const ForwardRequest forward_request{at.panel * context.own_header().panel_items + begin + term.lane,
                                         term.rank, !term.summed_away || term.ends_group(), copies_side,
                                         copies_side ? step.columns_owned_by(term.rank, at.index) : 0};
    if (!in_all_lanes(!is_remote || step.ring.first_lap(forward_request.item) ||
                      context.wait(step.comm.window().turn(step.ring.slot(forward_request.item)),
                                   forward_request.item)))
      return;
    WorkBatchWriter batch(step.comm);
    batch.forward_request(is_remote, context.nodes().gateway_to(max(term.rank, 0)), forward_request);
    batch.send();
  }
  post_last_forward_requests(
      step.comm);  // not at the kernel's end, since the gateways' own kernels wait for this
}

}  // namespace ferry::gpu
