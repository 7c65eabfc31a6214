#pragma once

#include "core/base.h"

// Choices that change speed and never a result. docs/performance.md has the measurements behind them.
namespace ferry::gpu {

inline constexpr int kWarpLanes = 32;
inline constexpr int kMoverWarps = 32;
inline constexpr int kSlotWarps = 16;
inline constexpr int kPlannerWarps = 16;
inline constexpr int kDefaultSms = 16;
inline constexpr i64 kDefaultRingBytes = 9 << 19;

// How long a line should stay in L2.
enum class Keep : i32 { kNormal, kBriefly, kLong };

struct Tuning {
  bool bulk = true;  // copy with the TMA engine
  Keep inputs = Keep::kBriefly;
  Keep outputs = Keep::kBriefly;
  Keep ring = Keep::kNormal;
  i32 stager_percent = 30;  // of a dispatch's warps, when it also reads rings
  i32 caster_percent = 60;
  i32 senders = 14;          // of a combine's warps
  i32 summing_senders = 14;  // in the expert layout
  i32 ring_team = 3;         // warps that sum one token together, when terms come through the ring
  i32 direct_team = 1;       // and when none do

  // For the slots.
  Keep slot_outputs = Keep::kNormal;  // few enough that the next kernel may find them in L2
  Keep slot_sums = Keep::kBriefly;
  i32 stream_from_bytes = 256 << 10;  // for each SM: a larger combine sends in the order of the tokens
  i32 stream_senders = 9;
  i32 slot_senders = 10;
  i32 piece_bytes = 16384;
  i32 discards = 1;

  // With many SMs the ring is the limit, so large teams give slots back sooner. With few, the SMs are.
  static Tuning for_budget(i32 sms, bool bulk) {
    if (sms >= 12) return {.bulk = bulk, .senders = 8, .ring_team = 12, .direct_team = 8};
    return {.bulk = bulk, .ring_team = sms >= 6 ? 6 : 3};
  }
};

// What a launch may use.
struct Budget {
  i32 sms = 1;
  i32 shared_bytes = 0;  // for one block
  Tuning tuning;
};

}  // namespace ferry::gpu
