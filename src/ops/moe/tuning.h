#pragma once

#include "device/cuda/launch_config.h"
#include "ops/moe/steps.h"

// Choices that change speed and never a result. docs/performance.md has the measurements behind them.
namespace ferry::gpu {

inline constexpr int kMoverWarps = 32;
inline constexpr int kSlotCombineWarps = 16;
// So that 15 blocks have a warp for each of 256 pieces while one plans.
inline constexpr int kSlotDispatchWarps = 18;
inline constexpr int kFastDispatchWarps = 32;
inline constexpr int kFastCombineWarps = 24;
inline constexpr int kPlannerWarps = 16;

struct Tuning {
  bool bulk = true;  // copy with the TMA engine
  L2Policy inputs = L2Policy::kEvictFirst;
  L2Policy outputs = L2Policy::kEvictFirst;
  L2Policy staged = L2Policy::kNormal;
  L2Policy summed = L2Policy::kEvictFirst;

  // For the rings.
  i32 stager_percent = 30;  // of a dispatch's warps, when it also reads rings
  i32 caster_percent = 50;
  i32 senders = 14;         // of a combine's warps
  i32 ring_group = 3;       // warps that sum one token together, when terms come through the ring
  i32 direct_group = 1;     // and when none do
  i32 expert_senders = 14;  // the same in the expert layout, whose senders also sum
  i32 expert_group = 9;

  // For the slots.
  i32 direct_push_from_tokens = 32;
  i32 direct_sum_from_tokens = 4;
  i32 slot_senders = 8;  // of a combine's warps
  i32 fast_senders = 8;
  i32 pipeline_from_bytes = 256 << 10;  // for each SM: a larger combine sends in the order of the tokens
  i32 pipeline_senders = 5;
  i32 expert_pipeline_senders = 8;
  i32 fast_pipeline_from_bytes = 128 << 10;
  i32 fast_pipeline_senders = 56;  // on all SMs together
  i32 tiny_tokens = 8;

  // With many SMs the ring is the limit, so larger thread groups give slots back sooner. With few, the SMs
  // are.
  static Tuning for_sms(i32 sms, bool bulk) {
    if (sms >= 12) return {.bulk = bulk, .senders = 6, .ring_group = 12, .direct_group = 8};
    if (sms >= 6) return {.bulk = bulk, .senders = 11, .ring_group = 7};
    return {.bulk = bulk};
  }

  // A push into a peer's output waits for the histograms and for the peers to finish, which few rows do not
  // repay.
  [[nodiscard]] Exposure exposure_for(const SlotDispatchStep& step) const {
    return step.rows.route.tokens < direct_push_from_tokens ? Exposure{} : if_aligned(step.header.exposure);
  }

  // Peers that read in place must also say when they are done.
  [[nodiscard]] Exposure exposure_for(const CombineStep& step) const {
    return step.route.tokens < direct_sum_from_tokens ? Exposure{} : if_aligned(step.header.exposure);
  }

  // A peer's fast-path kernel moves whole vectors.
  static Exposure if_aligned(const Exposure& exposure) {
    return (exposure.rows_offset | exposure.row_stride | exposure.group_stride) % 16 == 0 ? exposure
                                                                                          : Exposure{};
  }

  [[nodiscard]] bool pipelines(const CombineStep& step, i32 sms) const {
    return moves_more_than(step, i64{sms} * pipeline_from_bytes);
  }

  [[nodiscard]] bool fast_pipelines(const CombineStep& step, i32 blocks) const {
    return moves_more_than(step, i64{blocks} * fast_pipeline_from_bytes);
  }

  static bool moves_more_than(const CombineStep& step, i64 bytes) {
    return step.part.phase == Phase::kWhole &&
           i64{step.route.tokens} * step.route.topk * step.format.whole().value_bytes > bytes;
  }

  // Senders that run far ahead of the sums push their rows out of L2.
  [[nodiscard]] i32 senders_in_fast(bool pipelined, i32 blocks) const {
    return pipelined ? max(4, min(fast_pipeline_senders / blocks, 10)) : fast_senders;
  }

  // Fewer blocks start and end sooner. Half are kept, because the peers' batches may be large.
  [[nodiscard]] i32 fast_blocks(i32 tokens, i32 sms) const {
    return tokens > tiny_tokens ? sms : min(sms, max(8, sms / 2));
  }

  // A term costs its sender microseconds however narrow it is, so where tokens have many, narrow rows need
  // more senders and smaller thread groups.
  [[nodiscard]] Tuning for_narrow_rows(i32 row_bytes, i32 sms, bool has_side) const {
    struct Split {
      i32 senders;
      i32 threads;
    };
    struct Tier {
      i32 least_sms;
      i32 most_row_bytes;
      Split by_rank;
      Split by_expert;
      Split with_side;  // in the expert layout
    };
    constexpr Tier kTiers[] = {
        {12, 2 << 10, {22, 2}, {22, 2}, {22, 2}}, {12, 4 << 10, {20, 2}, {22, 2}, {17, 4}},
        {12, 6 << 10, {14, 4}, {20, 3}, {17, 4}}, {12, 8 << 10, {11, 6}, {17, 4}, {14, 9}},
        {1, 4 << 10, {22, 2}, {24, 2}, {22, 2}},  {1, 8 << 10, {20, 2}, {20, 3}, {20, 2}}};
    for (const Tier& tier : kTiers) {
      if (sms < tier.least_sms || row_bytes > tier.most_row_bytes) continue;
      const Split by_expert = has_side ? tier.with_side : tier.by_expert;
      Tuning narrow = *this;
      narrow.senders = tier.by_rank.senders;
      narrow.ring_group = tier.by_rank.threads;
      narrow.expert_senders = by_expert.senders;
      narrow.expert_group = by_expert.threads;
      return narrow;
    }
    return *this;
  }
};

// For a combine on the GPUs of one node. Senders that do not sum fill a slot at once, so a part of the ring
// keeps them busy, and that much stays in L2. Narrow rows need a larger part. All ranks must cut alike.
inline Ring part_for_l2(const Ring& ring, i64 ring_bytes) {
  const auto [slots, slot_bytes] = ring;
  const i32 percent = 42 + (232 << 10) / slot_bytes;
  const i64 enough = max<i64>(ring_bytes * percent / 100 / slot_bytes, kMaxTopk);
  return {static_cast<i32>(min<i64>(slots, enough)), slot_bytes};
}

struct TunedConfig : LaunchConfig {
  Tuning tuning;
};

}  // namespace ferry::gpu
