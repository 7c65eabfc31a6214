#pragma once

#include "comm/cuda/step_context.cuh"
#include "device/cuda/chunk_shift.cuh"
#include "ops/moe/peer_view.h"
#include "ops/moe/tuning.h"

// The context of MoE kernels: how their plans reach other nodes, ahead of their headers.
namespace ferry::gpu {

__device__ inline __noinline__ void post_histogram(const DeviceComm& comm, u64 number, const i32* totals,
                                                   i32 columns) {
  const i32 bytes = columns * i32{sizeof(i32)};
  WorkBatchWriter batch(comm);
  copy_bytes(batch.content(), reinterpret_cast<const std::byte*>(totals), bytes);
  Nodes(comm).for_each_rank([&](i32 peer, bool is_remote) {
    batch.put(is_remote, peer, histogram_in(comm.window(), number, comm.rank), batch.content(), bytes);
  });
  batch.send();
}

// `entries_for(rank)` is how many tokens go there.
template <class Count>
__device__ void post_metadata(const DeviceComm& comm, const Header& own, i32 bank, Count entries_for) {
  const Nodes nodes(comm);
  WorkBatchWriter batch(comm);
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    for_each_part(
        MetadataBlock::in(comm.window().bank(bank), comm.rank),
        MetadataBlock::at(nodes.fifo().staged_metadata(bank, peer, comm.layout.slots), comm.layout.slots),
        moe_signature(own), comm.ranks, own.panel_items, entries_for(peer),
        [&](const void* to, const void* from, i32 bytes) { batch.put(is_remote, peer, to, from, bytes); });
  });
  batch.send();
}

struct MoeOp {
  __device__ static bool has_large_payload(const Header& own) {
    return own.in_slots() && own.signature.opcode != Opcode::kCombine;
  }
  __device__ static bool has_payload(const Header& own) {
    return has_large_payload(own) || own.signature.opcode == Opcode::kCount;
  }

  // Brings the histogram or the metadata block that came with a remote rank's header into the window.
  __device__ static void fetch_payload(const DeviceComm& comm, const StepState& step_state, const Header& own,
                                       i32 source) {
    const Window staging_window = Nodes(comm).staging_window();
    const auto copy = [](void* to, const void* from, i32 bytes) {
      copy_bytes(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
    };
    if (!own.in_slots()) {
      return copy(histogram_in(comm.window(), step_state.number, source),
                  histogram_in(staging_window, step_state.number, source),
                  (moe_signature(own).experts + comm.ranks) * i32{sizeof(i32)});
    }
    const MetadataBlock from = MetadataBlock::in(staging_window.bank(step_state.bank()), source);
    const u32 tokens =
        min<u32>(staging_window.header(step_state.number, source).panel_items, comm.layout.slots.max_rows);
    const u32 entries = min<u32>(from.histogram[moe_signature(own).experts + comm.rank], tokens);
    for_each_part(MetadataBlock::in(comm.window().bank(step_state.bank()), source), from, moe_signature(own),
                  comm.ranks, static_cast<i32>(tokens), static_cast<i32>(entries), copy);
  }

  __device__ static NodeSums node_sums(const Header& own) { return node_sums_of(own); }
};

using StepContext = BasicStepContext<MoeOp>;

// Called by a whole warp.
__device__ inline bool any_needs_ring(const PeerView* peers, i32 ranks) {
  bool needed = false;
  for_range(this_lane(), ranks, kWarpLanes, [&](i32 peer) { needed |= !peers[peer].direct; });
  return __any_sync(kAllLanes, needed);
}

}  // namespace ferry::gpu
