#pragma once

#include "core/base.h"

namespace ferry {

// A call is one or more steps. Every rank numbers its steps from 1, and step n of one meets step n of all.
enum class Opcode : i32 {
  kRefusal,
  kCount,
  kIndex,
  kDispatch,
  kCombine,
  kBarrier,
  kAdmission,
  kPlacement,
  kShrink,  // no step: what a control block names while a rank waits in a `ShrinkStep`
  kAllGather,
  kSleep,
};

struct OpcodeNames {
  const char* call;
  const char* in_mismatch;
  const char* in_trace;
};

// Takes any number, since `ferry status` reads it from another process.
inline OpcodeNames names_of(Opcode opcode) {
  switch (opcode) {
    case Opcode::kRefusal:
      return {"a refused call", "a refusal", "refusal"};
    case Opcode::kCount:
      return {"dispatch", "a dispatch with topk_ids", "dispatch"};
    case Opcode::kIndex:
      return {"dispatch", "a dispatch with topk_ids", "dispatch index"};
    case Opcode::kDispatch:
      return {"dispatch", "a dispatch along a route", "dispatch rows"};
    case Opcode::kCombine:
      return {"combine", "a combine", "combine"};
    case Opcode::kBarrier:
      return {"barrier", "a barrier", "barrier"};
    case Opcode::kAdmission:
      return {"admit", "an admit", "admission"};
    case Opcode::kPlacement:
      return {"place", "a place", "placement"};
    case Opcode::kShrink:
      return {"dispatch", "a padded call", "padded call"};
    case Opcode::kAllGather:
      return {"all_gather", "an all-gather", "all-gather"};
    case Opcode::kSleep:
      return {"sleep", "a sleep", "sleep"};
  }
  return {"unknown", "unknown", "unknown"};
}

}  // namespace ferry
