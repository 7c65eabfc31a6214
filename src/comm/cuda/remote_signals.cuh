#pragma once

#include "transport/net/nodes.cuh"

// What a step says to other nodes besides its rows, and how it takes in their plans. Each is by a warp.
namespace ferry::gpu {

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

__device__ inline __noinline__ void post_histogram(const DeviceComm& comm, u64 number, const i32* totals,
                                                   i32 columns) {
  const i32 bytes = columns * i32{sizeof(i32)};
  WorkBatchWriter batch(comm);
  copy_bytes(batch.content(), reinterpret_cast<const std::byte*>(totals), bytes);
  Nodes(comm).for_each_rank([&](i32 peer, bool is_remote) {
    batch.put(is_remote, peer, comm.window().histogram(number, comm.rank), batch.content(), bytes);
  });
  batch.send();
}

// Calls `visit(to, from, bytes)` for the parts of a metadata block that are in use.
template <class Visit>
__device__ void for_each_part(const MetadataBlock& to, const MetadataBlock& from, const Signature& signature,
                              i32 ranks, i32 tokens, i32 entries, Visit visit) {
  visit(to.histogram, from.histogram, (signature.experts + ranks) * i32{sizeof(i32)});
  visit(to.shares, from.shares, ceil_div(tokens << bits_for(signature.topk), 32) * i32{sizeof(TileMask)});
  visit(to.entries, from.entries, entries * i32{sizeof(TokenMeta)});
  visit(to.choices, from.choices, entries * signature.topk * i32{sizeof(TopkMeta)});
}

// `entries_for(rank)` is how many tokens go there.
template <class Count>
__device__ void post_metadata(const DeviceComm& comm, const Header& own, i32 bank, Count entries_for) {
  const Nodes nodes(comm);
  WorkBatchWriter batch(comm);
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    for_each_part(comm.window().bank(bank).metadata(comm.rank),
                  nodes.fifo().staged_metadata(bank, peer, comm.layout.slots), own.signature, comm.ranks,
                  own.panel_items, entries_for(peer), [&](const void* to, const void* from, i32 bytes) {
                    batch.put(is_remote, peer, to, from, bytes);
                  });
  });
  batch.send();
}

// Brings the histogram or the metadata block that came with a remote rank's header into the window.
__device__ inline void fetch_plan(const DeviceComm& comm, const StepState& step_state, const Header& own,
                                  i32 source) {
  const Window staging_window = Nodes(comm).staging_window();
  const auto copy = [](void* to, const void* from, i32 bytes) {
    copy_bytes(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  };
  if (!own.in_slots()) {
    return copy(comm.window().histogram(step_state.number, source),
                staging_window.histogram(step_state.number, source),
                (own.signature.experts + comm.ranks) * i32{sizeof(i32)});
  }
  const MetadataBlock from = staging_window.bank(step_state.bank()).metadata(source);
  const u32 tokens =
      min<u32>(staging_window.header(step_state.number, source).panel_items, comm.layout.slots.max_tokens);
  const u32 entries = min<u32>(from.histogram[own.signature.experts + comm.rank], tokens);
  for_each_part(comm.window().bank(step_state.bank()).metadata(source), from, own.signature, comm.ranks,
                static_cast<i32>(tokens), static_cast<i32>(entries), copy);
}

// True in a step whose headers come with a metadata block.
__device__ inline bool has_metadata(const Header& own) {
  return own.in_slots() && own.signature.kind != StepKind::kCombine;
}

// Brings the headers of remote ranks, which have come, into the window, where all blocks then find them as if
// those ranks had written them. This is one of the block's first `warps`, which share the work.
__device__ inline __noinline__ void fetch_headers(const DeviceComm& comm, const StepState& step_state,
                                                  const Header& own, i32 warps) {
  const Nodes nodes(comm);
  const bool has_plans = has_metadata(own) || own.signature.kind == StepKind::kCount;
  for_range(this_warp(), comm.ranks, warps * kWarpLanes, [&](i32 first) {
    const i32 source = first + this_lane() * warps;
    const bool is_remote = nodes.is_remote(source);
    const Header header = is_remote ? nodes.staging_window().header(step_state.number, source) : Header{};
    for_each_lane(is_remote && has_plans && header.agrees_with(own) && header.in_slots() == own.in_slots(),
                  [&](i32 lane) { fetch_plan(comm, step_state, own, first + lane * warps); });
    __syncwarp();
    if (!is_remote) return;
    Header& copy = comm.window().header(step_state.number, source);
    memcpy(static_cast<void*>(&copy), &header, offsetof(Header, step));
    system_word(copy.step).store(step_state.number, cuda::memory_order_release);
  });
  __syncwarp();
}

// Tells the send proxy what it needs to be the gateway in a step through the rings.
__device__ inline __noinline__ void post_gateway_args(const DeviceComm& comm, const StepState& step_state,
                                                      const Ring& ring, const RowFormat& format,
                                                      i32 summing_warps) {
  const Header* headers = comm.window().headers(step_state);
  WorkBatchWriter batch(comm);
  GatewayArgs& gateway_args = batch.gateway_args();
  if (this_lane() == 0) {
    gateway_args.begin(step_state, headers[comm.rank], ring, format);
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
