#pragma once

#include "backends/cuda/device/nodes.cuh"

// What a step says to other nodes besides its rows, and how it takes in their plans. Each is by a warp.
namespace ferry::gpu {

__device__ inline __noinline__ void post_header(const Self& self, const Header& header, u64 number) {
  constexpr i32 kBytes = offsetof(Header, step);
  Post post(self);
  copy_bytes(post.content(), reinterpret_cast<const std::byte*>(&header), kBytes);
  const Header& place = self.window().header(number, self.rank);
  Nodes(self).for_each_rank([&](i32 peer, bool is_remote) {
    post.put(is_remote, peer, &place, post.content(), kBytes);
    post.signal(is_remote, peer, place.step, number);
  });
  post.send();
}

__device__ inline __noinline__ void post_tally(const Self& self, u64 number, const i32* totals, i32 columns) {
  const i32 bytes = columns * i32{sizeof(i32)};
  Post post(self);
  copy_bytes(post.content(), reinterpret_cast<const std::byte*>(totals), bytes);
  Nodes(self).for_each_rank([&](i32 peer, bool is_remote) {
    post.put(is_remote, peer, self.window().tally(number, self.rank), post.content(), bytes);
  });
  post.send();
}

// Calls `visit(to, from, bytes)` for the parts of a manifest that are in use.
template <class Visit>
__device__ void for_each_part(const Manifest& to, const Manifest& from, const Signature& signature, i32 ranks,
                              i32 tokens, i32 entries, Visit visit) {
  visit(to.tally, from.tally, (signature.experts + ranks) * i32{sizeof(i32)});
  visit(to.shares, from.shares, ceil_div(tokens << bits_for(signature.topk), 32) * i32{sizeof(TileShare)});
  visit(to.entries, from.entries, entries * i32{sizeof(Entry)});
  visit(to.choices, from.choices, entries * signature.topk * i32{sizeof(Choice)});
}

// `entries_for(rank)` is how many tokens go there.
template <class Count>
__device__ void post_manifests(const Self& self, const Header& own, i32 bank, Count entries_for) {
  const Nodes nodes(self);
  Post post(self);
  nodes.for_each_rank([&](i32 peer, bool is_remote) {
    for_each_part(
        self.window().bank(bank).manifest(self.rank), nodes.outbox().draft(bank, peer, self.layout.slots),
        own.signature, self.ranks, own.panel_items, entries_for(peer),
        [&](const void* to, const void* from, i32 bytes) { post.put(is_remote, peer, to, from, bytes); });
  });
  post.send();
}

// Brings the tally or the manifest that came with a remote rank's header into the window.
__device__ inline void fetch_plan(const Self& self, const Standing& standing, const Header& own, i32 source) {
  const Window porch = Nodes(self).porch();
  const auto copy = [](void* to, const void* from, i32 bytes) {
    copy_bytes(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  };
  if (!own.in_slots()) {
    return copy(self.window().tally(standing.number, source), porch.tally(standing.number, source),
                (own.signature.experts + self.ranks) * i32{sizeof(i32)});
  }
  const Manifest from = porch.bank(standing.bank()).manifest(source);
  const u32 tokens =
      lesser<u32>(porch.header(standing.number, source).panel_items, self.layout.slots.max_tokens);
  const u32 entries = lesser<u32>(from.tally[own.signature.experts + self.rank], tokens);
  for_each_part(self.window().bank(standing.bank()).manifest(source), from, own.signature, self.ranks,
                static_cast<i32>(tokens), static_cast<i32>(entries), copy);
}

// True in a step whose headers come with a manifest.
__device__ inline bool has_manifests(const Header& own) {
  return own.in_slots() && own.signature.kind != StepKind::kCombine;
}

// Brings the headers of remote ranks, which have come, into the window, where all blocks then find them as if
// those ranks had written them. This is one of the block's first `warps`, which share the work.
__device__ inline __noinline__ void fetch_headers(const Self& self, const Standing& standing,
                                                  const Header& own, i32 warps) {
  const Nodes nodes(self);
  const bool has_plans = has_manifests(own) || own.signature.kind == StepKind::kCount;
  for_range(this_warp(), self.ranks, warps * kWarpLanes, [&](i32 first) {
    const i32 source = first + this_lane() * warps;
    const bool is_remote = nodes.is_remote(source);
    const Header header = is_remote ? nodes.porch().header(standing.number, source) : Header{};
    for_each_lane(is_remote && has_plans && header.agrees_with(own) && header.in_slots() == own.in_slots(),
                  [&](i32 lane) { fetch_plan(self, standing, own, first + lane * warps); });
    __syncwarp();
    if (!is_remote) return;
    Header& copy = self.window().header(standing.number, source);
    memcpy(static_cast<void*>(&copy), &header, offsetof(Header, step));
    system_word(copy.step).store(standing.number, cuda::memory_order_release);
  });
  __syncwarp();
}

// Tells the porter what it needs to be the gateway in a step through the rings.
__device__ inline __noinline__ void post_duty(const Self& self, const Standing& standing, const Ring& ring,
                                              const RowFormat& format, i32 summing_warps) {
  const Header* headers = self.window().headers(standing);
  Post post(self);
  Duty& duty = post.duty();
  if (this_lane() == 0) {
    duty.begin(standing, headers[self.rank], ring, format);
    duty.summing_warps = summing_warps;
  }
  for_range(this_lane(), self.ranks, kWarpLanes, [&](i32 rank) { duty.note(rank, headers[rank]); });
  post.send();
}

__device__ inline void post_last_errands(const Self& self) {
  const Nodes nodes(self);
  Post post(self);
  nodes.for_each_rank(
      [&](i32 peer, bool is_remote) { post.errand(is_remote && nodes.gateway_to(peer) == peer, peer, {}); });
  post.send();
}

// Says that the step has nothing more for other nodes, not even as their gateway.
__device__ inline void post_served(const Self& self, u64 number) {
  Post post(self);
  Nodes(self).for_each_rank(
      [&](i32 peer, bool is_remote) { post.add(is_remote, {Record::kServed, peer, number}); });
  post.send();
}

__device__ inline void post_credits(const Self& self, const Standing& standing) {
  Post post(self);
  Nodes(self).for_each_rank([&](i32 peer, bool is_remote) {
    post.signal(is_remote, peer, self.window().head().credits[standing.bank()][self.rank], standing.message);
  });
  post.send();
}

// Lanes for which `wanted` holds tell a remote `home` that this rank has read an item from its ring.
__device__ inline void post_replies(const Self& self, bool wanted, i32 home, i32 slot, u64 value) {
  if (!kAcrossNodes || __ballot_sync(kAllLanes, wanted) == 0) return;
  Post post(self);
  post.signal(wanted, home, self.window().reply(self.rank, slot), value);
  post.send();
}

}  // namespace ferry::gpu
