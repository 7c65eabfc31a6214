#pragma once

#include "exchange/membership.h"

namespace ferry {

// Collective. Checks the options, creates this rank's window and maps every peer's. If that fails on any
// rank, it throws on all.
Membership join(const Group& group, const ExchangeOptions& options, const InterruptCheck& while_waiting);

// The same for a rank that is a member already, and stays in its present generation until it enters the
// result. The group's all-gather gives an empty blob for each rank that is left out.
Generation join_again(const Group& group, const Membership& member, const char* call,
                      const Patience& patience, const InterruptCheck& interrupt_check);

// For waits once all ranks have come, which a short limit for steps must not cut off.
Patience patience_for_joining(const Membership& member);

}  // namespace ferry
