#pragma once

#include "transport/net/nodes.cuh"
#include "transport/signals.h"

// What a step says to other nodes besides its rows, and how it takes in their headers. Each is by a warp.
namespace ferry::gpu {

// What the protocol must know of an operation's steps across nodes. These send nothing ahead of their
// headers.
struct PlainOp {
  // All the leader block's warps then fetch the headers.
  __device__ static bool has_large_payload(const Header& /*own*/) { return false; }
  __device__ static bool has_payload(const Header& /*own*/) { return false; }

  // Brings what came ahead of a remote rank's header from the staging window into the window.
  __device__ static void fetch_payload(const DeviceComm& /*comm*/, const StepState& /*step_state*/,
                                       const Header& /*own*/, i32 /*source*/) {}

  __device__ static NodeSums node_sums(const Header& /*own*/) { return {}; }
};

__device__ inline __noinline__ void post_header(const DeviceComm& comm, const Header& header, u64 number) {
  constexpr i32 kBytes = offsetof(Header, step);
  WorkBatchWriter batch(comm);
  copy_bytes(batch.content(), reinterpret_cast<const std::byte*>(&header), kBytes);
  const Header& place = comm.window().header(number, comm.rank);
  Nodes(comm).for_each_rank([&](i32 peer, bool is_remote) {
    batch.put(is_remote, peer, &place, batch.content(), kBytes);
    batch.signal(is_remote, peer, place.step, number);
  });
  batch.send();
}

// Brings the headers of remote ranks, which have come, into the window, where all blocks then find them as if
// those ranks had written them. This is one of the block's first `warps`, which share the work.
template <class Op>
__device__ __noinline__ void fetch_headers(const DeviceComm& comm, const StepState& step_state,
                                           const Header& own, i32 warps) {
  const Nodes nodes(comm);
  const bool has_payload = Op::has_payload(own);
  for_range(this_warp(), comm.ranks, warps * kWarpLanes, [&](i32 first) {
    const i32 source = first + this_lane() * warps;
    const bool is_remote = nodes.is_remote(source);
    const Header header = is_remote ? nodes.staging_window().header(step_state.number, source) : Header{};
    for_each_lane(is_remote && has_payload && header.agrees_with(own) && header.in_slots() == own.in_slots(),
                  [&](i32 lane) { Op::fetch_payload(comm, step_state, own, first + lane * warps); });
    __syncwarp();
    if (!is_remote) return;
    Header& copy = comm.window().header(step_state.number, source);
    memcpy(static_cast<void*>(&copy), &header, offsetof(Header, step));
    signal_release(copy.step, step_state.number);
  });
  __syncwarp();
}

// Tells the send proxy what it needs to be the gateway in a step through the rings.
template <class Op>
__device__ __noinline__ void post_gateway_args(const DeviceComm& comm, const StepState& step_state,
                                               const Ring& ring, const RowFormat& format, i32 summing_warps) {
  const Header* headers = comm.window().headers(step_state);
  WorkBatchWriter batch(comm);
  GatewayArgs& gateway_args = batch.gateway_args();
  if (this_lane() == 0) {
    gateway_args.begin(step_state, Op::node_sums(headers[comm.rank]), ring, format);
    gateway_args.summing_warps = summing_warps;
  }
  for_range(this_lane(), comm.ranks, kWarpLanes, [&](i32 rank) { gateway_args.note(rank, headers[rank]); });
  batch.send();
}

__device__ inline void post_last_forward_requests(const DeviceComm& comm) {
  const Nodes nodes(comm);
  WorkBatchWriter batch(comm);
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    batch.forward_request(is_remote && nodes.gateway_to(peer) == peer, peer, {});
  });
  batch.send();
}

// Says that the step has nothing more for other nodes, not even as their gateway.
__device__ inline void post_end_of_step(const DeviceComm& comm, u64 number) {
  WorkBatchWriter batch(comm);
  Nodes(comm).for_each_rank(
      [&](i32 peer, bool is_remote) { batch.add(is_remote, {WireOp::kEndOfStep, peer, number}); });
  batch.send();
}

__device__ inline void post_credits(const DeviceComm& comm, const StepState& step_state) {
  WorkBatchWriter batch(comm);
  Nodes(comm).for_each_rank([&](i32 peer, bool is_remote) {
    batch.signal(is_remote, peer, comm.window().head().credits[step_state.bank()][comm.rank],
                 step_state.message);
  });
  batch.send();
}

// Lanes for which `wanted` holds tell a remote `home` that this rank has read an item from its ring.
__device__ inline void post_replies(const DeviceComm& comm, bool wanted, i32 home, i32 slot, u64 value) {
  if (!kAcrossNodes || __ballot_sync(kAllLanes, wanted) == 0) return;
  WorkBatchWriter batch(comm);
  batch.signal(wanted, home, comm.window().reply(comm.rank, slot), value);
  batch.send();
}

}  // namespace ferry::gpu
