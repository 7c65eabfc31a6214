#pragma once

#include "core/function_ref.h"
#include "ferry/route.h"
#include "protocol/control_block.h"

// The host's part of the flight recorder. Steps write their own entries; see `StepState::log`.
namespace ferry {

struct CallFacts {
  const char* name = "";
  const Tensor* rows = nullptr;  // null for a call that moves none
  Layout layout = Layout::kExpert;
  i64 tokens = 0;
  bool hooked = false;
};

// Runs `call`, noting it on the control block and as an NVTX range. For one thread at a time.
void record_call(ControlBlock& control_block, const CallFacts& facts, FunctionRef<void()> call);

// Improves the control block's offset between the device's clock and the host's. It is closest just after a
// step.
void align_clocks(ControlBlock& control_block, double seconds_passed = 0);

}  // namespace ferry
