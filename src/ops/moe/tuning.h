#pragma once

#include "device/cuda/launch_config.h"
#include "ops/moe/steps.h"

// Choices that change speed and never a result. Each figure is from trying the alternative, with ranks
// sharing one H100 unless it names an H200. docs/performance.md has the method.
namespace ferry::gpu {

inline constexpr int kMoverWarps = 32;
inline constexpr int kSlotCombineWarps = 16;
// So that 15 blocks have a warp for each of 256 pieces while one plans.
inline constexpr int kSlotDispatchWarps = 18;
inline constexpr int kFastDispatchWarps = 32;
inline constexpr int kFastCombineWarps = 24;
inline constexpr int kSourceWarps = 32;
inline constexpr int kPlannerWarps = 16;

struct Tuning {
  bool bulk = true;  // copy with the TMA engine
  L2Policy inputs = L2Policy::kEvictFirst;
  // Letting outputs leave L2 first saves 5 to 10% of a dispatch of 128 tokens.
  L2Policy outputs = L2Policy::kEvictFirst;
  L2Policy staged = L2Policy::kNormal;
  L2Policy summed = L2Policy::kEvictFirst;

  // For a dispatch through the rings. `CombineRoles` has a combine's choices.
  i32 stager_percent = 30;  // of a dispatch's warps, when it also reads rings
  i32 caster_percent = 50;

  // For the slots. Smaller batches are staged even when their tensors are in the arena, which saves 2 to 4
  // microseconds a call.
  i32 direct_push_from_tokens = 32;
  i32 direct_sum_from_tokens = 4;
  i32 slot_senders = 8;  // of a combine's warps
  i32 fast_senders = 8;
  // A pipelined combine sums while it sends, so the sums find their rows still in L2. That saves about 15% at
  // 128 tokens. Discarding the slots' lines once they are read saves about 5%; in a dispatch it gains
  // nothing.
  i32 pipeline_from_bytes = 256 << 10;  // for each SM: a larger combine sends in the order of the tokens
  i32 pipeline_senders = 5;
  i32 expert_pipeline_senders = 8;
  i32 fast_pipeline_from_bytes = 128 << 10;
  i32 fast_pipeline_senders = 56;  // on all SMs together
  i32 tiny_tokens = 8;
  i32 source_items_a_block = 8;  // below which the source layout leaves SMs idle

  // A push into a peer's output waits for the histograms and for the peers to finish, which few rows do not
  // repay.
  [[nodiscard]] Exposure exposure_for(const SlotDispatchStep& step) const {
    return step.rows.route.tokens < direct_push_from_tokens ? Exposure{} : if_aligned(step.header.exposure);
  }

  // Peers that read in place must also say when they are done.
  [[nodiscard]] Exposure exposure_for(const CombineStep& step) const {
    return step.route.tokens < direct_sum_from_tokens ? Exposure{} : if_aligned(step.header.exposure);
  }

  // A peer may run a kernel that moves only whole vectors.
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

  // Senders that run far ahead of the sums push their rows out of L2. With 80 in all a round trip takes 7%
  // longer than with 56, and with 32 it takes 8% longer.
  [[nodiscard]] i32 senders_in_fast(bool pipelined, i32 blocks) const {
    return pipelined ? max(4, min(fast_pipeline_senders / blocks, 10)) : fast_senders;
  }

  // Fewer blocks start and end sooner, since every SM fetches the kernel's instructions anew. At 1 token, 8
  // of 16 SMs save 3 microseconds a round trip; blocks of half the size gain nothing. Half of the SMs are
  // kept, because the peers' batches may be large.
  [[nodiscard]] i32 fast_blocks(i32 tokens, i32 sms) const {
    return tokens > tiny_tokens ? sms : min(sms, max(8, sms / 2));
  }
};

struct TunedConfig : LaunchConfig {
  Tuning tuning;

  // Two SMs a token are enough, but the peers' batches may be larger. On two ranks of an H200, a round trip
  // of 128 tokens takes 71 microseconds on 16 SMs, 50 on 32 and 43 on 64. One of 16 tokens takes 23.5, 21.7
  // and 23.3.
  [[nodiscard]] i32 sms_to_decode(i32 tokens) const {
    return max(sms, min(decoding_sms, max(32, 2 * tokens)));
  }
};

}  // namespace ferry::gpu
