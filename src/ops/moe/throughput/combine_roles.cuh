#pragma once

#include "device/cuda/sum_pipeline.cuh"
#include "ops/moe/tuning.h"

namespace ferry::gpu {

// How a combine through the rings deals out a block's warps and its shared memory. It changes no result.
// The warps are, in order: the pipelines' consumers, the receivers, the senders, and one that signals.
struct CombineRoles {
  SumPipelineShape sums;
  i32 receivers;
  i32 senders;
  i32 sender_bytes;  // of each one's buffer; 0 if the senders' terms go through the pipelines

  [[nodiscard]] i32 buffer_bytes() const { return sums.bytes() + senders * sender_bytes; }

  // `room` is the block's shared memory for rows.
  static CombineRoles deal(const CombineStep& step, const TunedConfig& config, i32 warps, i32 room) {
    require_shared_memory(kLeastStages * SumPipelineShape::kConsumerBytes, room);
    const RowFormat& format = step.format;
    const i32 row = round_up(format.panel(0).value_bytes, kLineBytes);
    const bool sends = step.route.by_expert() || !(step.header.exposure.exposed() || step.comm.ranks == 1);
    // Terms that are single rows go by bulk copies. Through the pipelines, a combine takes half as long again
    // on an H200.
    const bool copies = sends && !step.route.sums_on_each_rank() && config.has_bulk_copy() &&
                        step.in.has_vector_rows(format.hidden, format.element_bytes) &&
                        room >= 4 * kMaxPanelBytes;
    if (copies) {
      // A buffer is held until its row has crossed the link, so few SMs need more buffers each. For wide rows
      // that is nine senders in place of seven. On 8 SMs of an H100 a combine then takes 18% less time with
      // the modelled link, and 5% more without it.
      const i32 senders = min(warps / 3, room / 10 * (config.sms < 12 ? 6 : 5) / row);
      const SumPipelineShape sums = pipelines_for(row, 3, (warps - senders) * 2 / 3, room - senders * row);
      return {sums, min(warps - 1 - senders - sums.warps(), 2 * max(2, sums.pipelines)), senders, row};
    }
    const SumPipelineShape sums = pipelines_for(row, 4, warps / 2, room);
    const i32 producers = warps - 1 - sums.warps();
    if (!sends) return {sums, min(producers, 3 * max(2, sums.pipelines))};
    // At hidden size 2048 on an H100, eight receivers take a fifth longer in the focus set-up, and 70% longer
    // with eight busy ranks.
    const i32 receivers = min(4, producers / 3);
    return {sums, receivers, min(16, producers - receivers)};
  }

 private:
  static constexpr i32 kLeastStages = 3;

  // A stage costs its consumers a fixed time, which several pipelines spend side by side.
  static SumPipelineShape pipelines_for(i32 row, i32 most, i32 warps, i32 room) {
    constexpr i32 kConsumerBytes = SumPipelineShape::kConsumerBytes;
    const i32 most_consumers = min(warps, room / (kLeastStages * kConsumerBytes));
    const i32 consumers = min(ceil_div(row, kConsumerBytes), most_consumers);
    const i32 pipelines = min(most, most_consumers / consumers);
    const i32 stages = min(SumPipelineShape::kMostStages, room / (consumers * kConsumerBytes));
    return {pipelines, consumers, stages / pipelines};
  }
};

// The usual row is one panel.
template <bool kUsual>
__device__ __forceinline__ PanelItem panel_item_of(i32 item, i32 count) {
  return kUsual ? PanelItem{0, item} : PanelItem::of(item, count);
}

template <bool kUsual>
__device__ __forceinline__ Panel panel_of(const RowFormat& format, i32 panel) {
  return kUsual ? format.whole() : format.panel(panel);
}

}  // namespace ferry::gpu
