#pragma once

#include "ops/moe/poison.h"
#include "ops/moe/throughput/combine_receiver.cuh"
#include "ops/moe/throughput/combine_roles.cuh"
#include "ops/moe/throughput/combine_sender.cuh"
#include "ops/moe/throughput/forward_requests.cuh"
#include "ops/moe/throughput/node_sums.cuh"

// A block's part in a combine through the rings.
namespace ferry::gpu {

struct RingCombineShared {
  PeerView peers[kKernelRanks];
  Mbarrier mbarrier[kMoverWarps];
  SignalQueue signals;
  SumPipelines sums;
  RowSum node_sums[kAcrossNodes ? kNodeSumWarps : 1];
};

// See sum_pipeline.cuh for `kUsual`, which also means rows of one panel. The roles' loops share the SM's
// instruction cache, and code that they only skip slows them too.
template <class Format, bool kUsual = false>
__device__ void combine_through_rings(const CombineStep& step, const Tuning& tuning,
                                      const CombineRoles& roles, const StepContext& context,
                                      RingCombineShared& shared, std::byte* buffers) {
  shared.signals.open(roles.senders);
  const bool copies = roles.sender_bytes != 0;
  shared.sums.open(roles.sums, roles.receivers + (copies ? 0 : roles.senders));
  if (!context.announce() || !context.collect_peers(step, shared.peers)) return;
  const bool sums_for_nodes = context.nodes().use_gpudirect();
  context.become_gateway(step.ring, step.format,
                         sums_for_nodes ? static_cast<i32>(gridDim.x) * kNodeSumWarps : 0);
  const i32 warp = this_warp();
  const i32 producer = warp - roles.sums.warps();
  const i32 sender = producer - roles.receivers;
  const i32 from_last = this_block().size / kWarpLanes - 1 - warp;
  const SumProducer<Format, kUsual> sums(shared.sums, roles.sums, buffers, producer, tuning.bulk);
  if (producer < 0) {
    SumConsumer<Format, kUsual>(shared.sums, roles.sums, buffers, warp).run([&](i32 asker) {
      return CachePolicy::of(asker < roles.receivers ? tuning.outputs : tuning.staged);
    });
  } else if (sender < 0) {
    CombineReceiver<Format, kUsual>(step, context, shared.peers).run(sums, CachePolicy::of(tuning.summed));
  } else if (sender < roles.senders) {
    CombineSender<Format, kUsual> terms(step, tuning, context, shared.peers,
                                        {shared.signals, sender, roles.senders});
    if (!copies) return terms.sum_terms(sums);
    if constexpr (kHasBulkCopy)
      terms.copy_terms(
          {buffers + roles.sums.bytes() + sender * roles.sender_bytes, &shared.mbarrier[sender]});
  } else if (sender == roles.senders) {
    shared.signals.serve();
  } else if (kAcrossNodes && from_last == 0) {
    if (context.nodes().are_several() && context.is_leader()) send_forward_requests(step, context);
  } else if (kAcrossNodes && from_last <= kNodeSumWarps && sums_for_nodes) {
    send_node_sums<Format>(step, context, shared.node_sums[from_last - 1]);
  }
}

// Last block.
__device__ __forceinline__ void finish_combine(const CombineStep& step, const StepContext& context) {
  if (!context.release_exposed(false))
    cold_path([&step, outcome = context.outcome()] { poison(this_block(), step, outcome); });
  context.finish(context.own_header().in_slots() ? 0 : step.format.panels);
}

}  // namespace ferry::gpu
