#pragma once

#include "device/cuda/cast.cuh"
#include "device/cuda/row_buffer.cuh"
#include "ops/moe/poison.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// Each of a block's first `warps` warps has a buffer. The first `senders` send, and the rest receive.
struct DispatchRoles {
  i32 warps;
  i32 senders;

  static DispatchRoles deal(const DispatchStep& step, const Tuning& tuning, i32 most_warps,
                            i32 buffer_bytes) {
    require_shared_memory(2 * step.ring.slot_bytes, buffer_bytes);  // for a sender and a receiver
    const i32 warps = min(most_warps, buffer_bytes / step.ring.slot_bytes);
    const bool receives = step.route.by_expert() || !(step.header.exposure.exposed() || step.comm.ranks == 1);
    const i32 percent = step.cast.cast == Cast::kNone ? tuning.stager_percent : tuning.caster_percent;
    return {warps, receives ? min(warps - 1, ceil_div(warps * percent, 100)) : warps};
  }
};

struct RingDispatchShared {
  StepShared context;
  PeerView peers[kKernelRanks];
  Mbarrier mbarrier[kMoverWarps];
};

// One warp's part in a dispatch. It either sends this rank's tokens or receives the peers'.
class DispatchWarp {
 public:
  __device__ DispatchWarp(const DispatchStep& step, const Tuning& tuning, const StepContext& context,
                          const PeerView* peers, const RowBuffer& buffer)
      : step_(step), tuning_(tuning), context_(context), peers_(peers), buffer_(buffer) {}

  // Reads each token once. It goes straight to the ranks whose outputs are in reach, and to the ring for the
  // rest.
  __device__ void send(bool ring_used) {
    const RouteTables& route = step_.route;
    WorkCounter work(step_.comm.progress().next_own_item, route.tokens * step_.format.panels);
    for (i32 item = 0; work.take(item);) {
      const PanelItem at = PanelItem::of(item, route.tokens);
      const Panel panel = step_.format.panel(at.panel);
      buffer_.wait_store_read();
      pack(at.index, panel);
      const Term term = lane_term(at.index);
      const bool direct = term.rank >= 0 && peers_[term.rank].direct;
      const bool free = !ring_used || wait_until_free(item);
      buffer_.settle();
      if (!free) break;
      work.draw_next();

      if (ring_used) stage(item, panel, direct ? -1 : term.rank);
      for_each_lane(direct, [&](i32 lane) {
        const PeerView& peer = peers_[__shfl_sync(kAllLanes, term.rank, lane)];
        place(panel, peer.rows, peer.scales, __shfl_sync(kAllLanes, term.index, lane));
      });
    }
    buffer_.flush();
  }

  // Reads each arrival once from its source's ring, and writes it to every row that it fills. It takes one
  // row at a time. On an H100, looking up the next row meanwhile gains up to 10% with the modelled link and
  // nothing without it, and costs a small dispatch up to 1 microsecond.
  __device__ void receive() {
    const RouteTables& route = step_.route;
    const i32 arrivals = route.head->arrivals;
    WorkCounter work(step_.comm.progress().next_peer_item, arrivals * step_.format.panels);
    for (i32 item = 0; work.take(item);) {
      const PanelItem at = PanelItem::of(item, arrivals);
      const Arrival arrival = route.arrivals[at.index];
      if (arrival.source == step_.comm.rank && !route.by_expert()) {
        work.draw_next();
        continue;
      }
      const i32 row = lane_row(arrival.index);
      const i32 sent = at.panel * peers_[arrival.source].panel_items + arrival.token;
      const i32 slot = step_.ring.slot(sent);
      const Window source = context_.window_of(arrival.source);
      const Panel panel = step_.format.panel(at.panel);
      buffer_.wait_store_read();
      if (!in_all_lanes(this_lane() != 0 ||
                        context_.wait(context_.nodes().invitation(arrival.source, slot), sent)))
        break;
      RowBuffer::fence_async_proxy();
      buffer_.load({step_.ring.memory(source, sent), 1}, panel.bytes(), 1, CachePolicy::of(tuning_.staged));
      work.draw_next();
      buffer_.settle();
      link_model::round_trip();
      if (context_.is_remote(arrival.source)) {
        // Nobody waits for a slot in the last lap.
        const i32 items = peers_[arrival.source].panel_items * step_.format.panels;
        post_replies(step_.comm, this_lane() == 0 && sent + step_.ring.slots < items, arrival.source, slot,
                     sequence_value(context_.step_state().epoch, sent));
      } else if (this_lane() == 0) {
        context_.signal_read(source.reply(step_.comm.rank, slot), sent);
      }
      for_each_lane(row >= 0, [&](i32 lane) {
        place(panel, step_.out, step_.out_scales, __shfl_sync(kAllLanes, row, lane));
      });
    }
    buffer_.flush();
  }

  // Zeroes the rows that pad the groups of experts `first`, `first + stride`, and so on.
  __device__ void zero_gaps(i32 first, i32 stride) {
    if (first >= step_.route.local_experts) return;
    zero_buffer();
    for_range(first, step_.route.local_experts, stride,
              [&](i32 expert) { zero_rows(step_.route.gaps[expert], 1); });
    buffer_.flush();
  }

  // Zeroes every `stride`th of the rows that a guess has to spare, which stay in the outputs' storage.
  __device__ void zero_spare_rows(i32 first, i32 stride) {
    const Gap spare{moe_state(step_.comm).counted.rows + first, step_.route.rows};
    if (spare.begin >= spare.end) return;
    zero_buffer();
    zero_rows(spare, stride);
    buffer_.flush();
  }

 private:
  __device__ void zero_buffer() {
    buffer_.wait_store_read();
    for_range(this_lane(), step_.ring.slot_bytes / 16, kWarpLanes,
              [&](i32 at) { reinterpret_cast<uint4*>(buffer_.data())[at] = {}; });
    buffer_.settle();
  }

  __device__ void zero_rows(Gap rows, i32 stride) const {
    for_range(rows.begin, rows.end, stride, [&](i32 row) {
      for_range(0, step_.format.panels, 1,
                [&](i32 panel) { place(step_.format.panel(panel), step_.out, step_.out_scales, row); });
    });
  }

  // Lane i gets the token's term i; the rank is -1 past the last.
  [[nodiscard]] __device__ Term lane_term(i32 token) const {
    const i32 at = step_.route.term_begin[token] + this_lane();
    return at < step_.route.term_begin[token + 1] ? step_.route.terms[at] : Term{-1, 0};
  }

  // Each output row that an arrival fills, in some lane; -1 in the others.
  [[nodiscard]] __device__ i32 lane_row(i32 index) const {
    const RouteTables& route = step_.route;
    if (!route.by_expert()) return this_lane() == 0 ? index : -1;
    return this_lane() < route.topk ? route.slots[route.slot_at(index, this_lane())].place : -1;
  }

  // Starts to bring a panel into its travelling form in the buffer.
  __device__ void pack(i32 token, const Panel& panel) {
    const InputPanel input = input_panel(step_, token, panel);
    if (step_.cast.cast != Cast::kNone) {
      prefetch(input);
      return cast_panel(step_.cast, step_.in_dtype, input, buffer_.data(),
                        buffer_.data() + panel.scale_offset());
    }
    buffer_.load(input.row, input.columns, input.element_bytes, CachePolicy::of(tuning_.inputs));
    copy_words<u32, 2>(buffer_.data() + panel.scale_offset(), step_.in_scales.at(token, panel.first_word),
                       panel.words, step_.in_scales.column_stride);
  }

  __device__ void place(const Panel& panel, const Matrix& rows, const Matrix& scales, i32 row) const {
    buffer_.store(rows.at(row, panel.first_column), panel.value_bytes, CachePolicy::of(tuning_.outputs));
    const auto* words = reinterpret_cast<const u32*>(buffer_.data() + panel.scale_offset());
#pragma unroll 1
    for (i32 word = this_lane(); word < panel.words; word += kWarpLanes) {
      scales.get<u32>(row, panel.first_word + word) = words[word];
    }
  }

  // Waits for every reader of the slot's last item. An item with no reader gives its turn instead.
  [[nodiscard]] __device__ bool wait_until_free(i32 item) const {
    if (step_.ring.first_lap(item)) return true;
    const Window own = step_.comm.window();
    const i32 previous = item - step_.ring.slots;
    const i32 slot = step_.ring.slot(item);
    const i32 reader = lane_term(PanelItem::of(previous, step_.route.tokens).index).rank;
    const bool read = reader >= 0 && !peers_[reader].direct;
    const bool unread = __ballot_sync(kAllLanes, read) == 0 && this_lane() == 0;
    return in_all_lanes(
        !(read || unread) ||
        context_.wait(read ? context_.nodes().window_from(reader).reply(reader, slot) : own.turn(slot),
                      previous));
  }

  // Sends the buffer once to each other node on which some lane has a `reader`.
  __device__ void forward(i32 item, const Panel& panel, i32 reader) const {
    const i32 gateway = context_.is_remote(reader) ? context_.nodes().gateway_to(reader) : -1;
    if (__ballot_sync(kAllLanes, gateway >= 0) == 0) return;
    const bool leads = last_bit(__match_any_sync(kAllLanes, gateway)) == this_lane() && gateway >= 0;
    WorkBatchWriter batch(step_.comm);
    RowBuffer::fence_async_proxy();
    buffer_.store(batch.send_buffer(), panel.bytes(), CachePolicy::of(tuning_.staged));
    batch.forward(leads, gateway, step_.ring.memory(step_.comm.window(), item), batch.send_buffer(),
                  panel.bytes());
    batch.forward_request(leads, gateway, {item, reader});
    buffer_.flush();
    batch.send();
  }

  // `reader` is a rank to invite, or -1.
  __device__ void stage(i32 item, const Panel& panel, i32 reader) const {
    const Window own = step_.comm.window();
    const i32 slot = step_.ring.slot(item);
    if (__ballot_sync(kAllLanes, reader >= 0) == 0) {
      if (this_lane() == 0) context_.signal_read(own.turn(slot), item);
      return;
    }
    if (kAcrossNodes) {
      forward(item, panel, reader);
      if (context_.is_remote(reader)) reader = -1;
      if (__ballot_sync(kAllLanes, reader >= 0) == 0) return;
    }
    RowBuffer::fence_async_proxy();
    buffer_.store(step_.ring.memory(own, item), panel.bytes(), CachePolicy::of(tuning_.staged));
    buffer_.flush();
    if (reader >= 0) context_.signal_written(context_.window_of(reader).invite(step_.comm.rank, slot), item);
    __syncwarp();
  }

  const DispatchStep& step_;
  const Tuning& tuning_;
  const StepContext& context_;
  const PeerView* peers_;
  RowBuffer buffer_;
};

__device__ __forceinline__ void dispatch_through_rings(const DispatchStep& step, const Tuning& tuning,
                                                       DispatchRoles roles, BlockGroup block_group,
                                                       RingDispatchShared& shared, std::byte* buffers) {
  const StepContext context(step.comm, shared.context, block_group.blocks);
  const i32 index = this_warp();
  if (context.begin([&] { return header_of(step); }) && context.announce() &&
      context.collect_peers(step, shared.peers) && index < roles.warps) {
    context.become_gateway(step.ring, step.format);
    const RowBuffer buffer(buffers + index * step.ring.slot_bytes, &shared.mbarrier[index], tuning.bulk);
    DispatchWarp warp(step, tuning, context, shared.peers, buffer);
    if (index < roles.senders) {
      warp.send(any_needs_ring(shared.peers, step.comm.ranks));
      // The senders end first.
      if (step.guessed)
        warp.zero_spare_rows(index * block_group.blocks + block_group.block,
                             roles.senders * block_group.blocks);
    } else {
      warp.receive();
    }
    if (moe_signature(step.header).align > 1)
      warp.zero_gaps(index * block_group.blocks + block_group.block, roles.warps * block_group.blocks);
  }
  if (!context.leave(Wrote::kToPeers)) return;
  if (!context.release_exposed(false)) cold_path([&step] { poison(this_block(), step); });
  context.finish(step.format.panels);
}

}  // namespace ferry::gpu
