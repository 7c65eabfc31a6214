#pragma once

#include "protocol/steps.h"

namespace ferry::cpu {

// Writes this rank's manifest into every rank's bank: all the planning that one rank can do alone. `tally` is
// scratch space, and a bad id is reported in `header`.
void write_manifests(const SlotDispatchStep& step, i32 bank, i32* tally, Header& header);

}  // namespace ferry::cpu
