#pragma once

#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/device/sum.cuh"

// With GPUDirect a mirror's ring is on its gateway's GPU, so the gateway's kernel sums what the porter
// orders.
namespace ferry::gpu {

// Lane i has term i, which lies at `image`. Lane k makes column k.
__device__ inline void merge_node_side(const Meeting& meeting, i32 count, const Errand& term,
                                       const std::byte* image, i32 offset, i32 width, std::byte* out) {
  const bool has_side = this_lane() < count && meeting.headers()[term.rank].sends_side != 0;
  float merged = 0.0F;
  for_each_lane(has_side, [&](i32 lane) {
    const auto* values = reinterpret_cast<const float*>(pointer_in_lane(image, lane) + offset);
    const Errand its{.copies_side = __shfl_sync(kAllLanes, term.copies_side ? 1 : 0, lane) != 0,
                     .side_columns = __shfl_sync(kAllLanes, term.side_columns, lane)};
    if (this_lane() < width) its.merge_side(this_lane(), __ldcg(values + this_lane()), merged);
  });
  if (this_lane() < width) reinterpret_cast<float*>(out + offset)[this_lane()] = merged;
}

template <class Format>
__device__ void send_node_sum(const CombineStep& step, const Meeting& meeting, const SumOrder& order,
                              RowSum& sum) {
  const i32 home = order.home;
  const i32 count = order.count;
  const Errand term = order.terms[this_lane()];
  const i32 item = __shfl_sync(kAllLanes, term.item, count - 1);
  const Panel panel = step.format.panel_of_item(item, meeting.headers()[home].panel_items);
  const i32 side_width = panel.first_column == 0 ? step.header.signature.scale_words : 0;
  const std::byte* image = step.ring.memory(meeting.window_of(home), term.item);

  Post post(step.self);
  if (this_lane() < count) sum.addends[this_lane()] = {image, step.format.element_bytes, 1.0F};
  if (this_lane() == 0) {
    sum.out = post.cargo();
    sum.count = count;
    sum.columns = panel.columns;
  }
  __syncwarp();
  sum_rows<Format, 6>({this_lane(), kWarpLanes}, sum, CachePolicy::of(Keep::kBriefly),
                      [](std::byte* to, uint4 vector) { *reinterpret_cast<uint4*>(to) = vector; });
  if (side_width != 0) merge_node_side(meeting, count, term, image, panel.bytes(), side_width, post.cargo());

  const Window own = step.self.window();
  post.put_cargo(this_lane() == 0, home, step.ring.memory(own, item), post.cargo(),
                 panel.bytes() + side_width * i64{sizeof(float)});
  post.signal(this_lane() == 0, home, own.reply(step.self.rank, step.ring.slot(item)),
              stamp(meeting.standing().epoch, item));
  post.send();
}

// By a warp, until the porter dismisses it.
template <class Format>
__device__ __noinline__ void send_node_sums(const CombineStep& step, Meeting meeting, RowSum& sum) {
  const Nodes nodes = meeting.nodes();
  for (bool more = true; more;) {
    const u64 number = __shfl_sync(kAllLanes, this_lane() == 0 ? nodes.draw_sum() : 0, 0);
    SumOrder& order = nodes.outbox().sums[number % Outbox::kSums];
    if (!in_all_lanes(this_lane() != 0 || meeting.wait_for(order.posted, number + 1))) return;
    more = in_all_lanes(order.count != 0);
    if (more) send_node_sum<Format>(step, meeting, order, sum);
    if (this_lane() == 0) system_word(order.taken).store(number + 1, cuda::memory_order_relaxed);
  }
}

}  // namespace ferry::gpu
