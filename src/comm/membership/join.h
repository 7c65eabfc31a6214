#pragma once

#include "comm/membership/membership.h"
#include "ferry/error.h"

namespace ferry {

// A peer lacks something of its own, such as memory or descriptors, whoever else is joining.
struct PeerLacksResources : PeerRefused {
  using PeerRefused::PeerRefused;
};

// True for the error that such a peer raises itself.
bool is_own_lack(const std::exception& error);

// Collective. Checks the options, creates this rank's window and maps every peer's. If that fails on any
// rank, it throws on all.
Membership join(const Group& group, const CommOptions& options, Operation& operation,
                const InterruptCheck& while_waiting);

struct JoinAim {
  std::vector<int> awaited;  // those of them that do not join are named to every member
  bool sleeps = false;       // the same on all ranks
};

// The same for a rank that is a member already, and stays in its present generation until it enters the
// result. The group's all-gather gives an empty blob for each rank that is left out.
Generation join_again(const Group& group, const Membership& member, const char* call,
                      const Timeouts& timeouts, const InterruptCheck& interrupt_check,
                      const JoinAim& aim = {});

}  // namespace ferry
