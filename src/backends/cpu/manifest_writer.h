#pragma once

#include "backends/cpu/meeting.h"

namespace ferry::cpu {

// Writes this rank's manifest into every rank's bank: all the planning that one rank can do alone. `tally`
// and `drafts` are scratch space, and a bad id is reported in `header`.
void write_manifests(const SlotDispatchStep& step, const Meeting& meeting, i32* tally,
                     std::span<std::byte> drafts, Header& header);

}  // namespace ferry::cpu
