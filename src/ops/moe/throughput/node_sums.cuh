#pragma once

#include "device/cuda/sum.cuh"
#include "ops/moe/step_context.cuh"

// With GPUDirect a forwarding buffer's ring is on its gateway's GPU, so the gateway's kernel sums what the
// send proxy orders.
namespace ferry::gpu {

// Lane i has term i, which lies at `image`. Lane k makes column k.
__device__ inline void merge_node_side(const StepContext& context, i32 count, const ForwardRequest& term,
                                       const std::byte* image, i32 offset, i32 width, std::byte* out) {
  const bool has_side = this_lane() < count && context.headers()[term.rank].sends_side != 0;
  float merged = 0.0F;
  for_each_lane(has_side, [&](i32 lane) {
    const auto* values = reinterpret_cast<const float*>(pointer_in_lane(image, lane) + offset);
    const ForwardRequest its{.copies_side = __shfl_sync(kAllLanes, term.copies_side ? 1 : 0, lane) != 0,
                             .side_columns = __shfl_sync(kAllLanes, term.side_columns, lane)};
    if (this_lane() < width) its.merge_side(this_lane(), __ldcg(values + this_lane()), merged);
  });
  if (this_lane() < width) reinterpret_cast<float*>(out + offset)[this_lane()] = merged;
}

template <class Format>
__device__ void send_node_sum(const CombineStep& step, const StepContext& context, const SumRequest& order,
                              RowSum& sum) {
  const i32 home = order.home;
  const i32 count = order.count;
  const ForwardRequest term = order.terms[this_lane()];
  const i32 item = __shfl_sync(kAllLanes, term.item, count - 1);
  const Panel panel = step.format.panel_of_item(item, context.headers()[home].panel_items);
  const i32 side_width = panel.first_column == 0 ? moe_signature(step.header).scale_words : 0;
  const std::byte* image = step.ring.memory(context.window_of(home), term.item);

  WorkBatchWriter batch(step.comm);
  if (this_lane() < count) sum.addends[this_lane()] = {image, step.format.element_bytes, 1.0F};
  if (this_lane() == 0) {
    sum.out = batch.send_buffer();
    sum.count = count;
    sum.columns = panel.columns;
  }
  __syncwarp();
  sum_rows<Format, 6>({this_lane(), kWarpLanes}, sum, CachePolicy::of(L2Policy::kEvictFirst));
  if (side_width != 0)
    merge_node_side(context, count, term, image, panel.bytes(), side_width, batch.send_buffer());

  const Window own = step.comm.window();
  batch.put_rows(this_lane() == 0, home, step.ring.memory(own, item), batch.send_buffer(),
                 panel.bytes() + side_width * i64{sizeof(float)});
  batch.signal(this_lane() == 0, home, own.reply(step.comm.rank, step.ring.slot(item)),
               sequence_value(context.step_state().epoch, item));
  batch.send();
}

// By a warp, until the send proxy dismisses it.
template <class Format>
__device__ __noinline__ void send_node_sums(const CombineStep& step, StepContext context, RowSum& sum) {
  const Nodes nodes = context.nodes();
  for (bool more = true; more;) {
    const u64 number = __shfl_sync(kAllLanes, this_lane() == 0 ? nodes.draw_sum() : 0, 0);
    SumRequest& order = nodes.fifo().sums[number % ProxyFifo::kSums];
    if (!in_all_lanes(this_lane() != 0 || context.wait_for(order.posted, number + 1))) return;
    more = in_all_lanes(order.count != 0);
    if (more) send_node_sum<Format>(step, context, order, sum);
    if (this_lane() == 0) system_word(order.taken).store(number + 1, cuda::memory_order_relaxed);
  }
}

}  // namespace ferry::gpu
