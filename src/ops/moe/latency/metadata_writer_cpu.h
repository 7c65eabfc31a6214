#pragma once

#include "comm/cpu/step_context.h"
#include "ops/moe/peer_view.h"

namespace ferry::cpu {

// Writes this rank's metadata block into every rank's bank: all the planning that one rank can do alone.
// `histogram` and `staged_metadata` are scratch space, and a bad id is reported in `header`.
void write_metadata(const SlotDispatchStep& step, const StepContext& context, i32* histogram,
                    std::span<std::byte> staged_metadata, Header& header);

}  // namespace ferry::cpu
