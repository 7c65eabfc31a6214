#pragma once

#include <optional>

#include "comm/membership/membership.h"

// How the members of an exchange agree on its next generation, with no help from the group that made it.
namespace ferry {

// Takes members out of the exchange. If `lets_them_finish`, they first get a moment for the steps in hand.
void mask_members(const Membership& member, std::vector<int> ranks, bool lets_them_finish);

// Collective among the members that are present, however many more go meanwhile. One that does not come in
// time is masked if `masks_late`, and otherwise a `PeerTimeout`.
Generation regroup(const Membership& member, const char* call, bool masks_late,
                   const InterruptCheck& interrupt_check);

// Collective, after a barrier. If it throws, the members stay in their present generation.
Generation join_to_sleep(const Membership& member, const InterruptCheck& interrupt_check);

// For each rank, when a replacement last failed to answer.
using Unanswered = std::map<int, Clock::time_point>;

// Collective. Empty if no replacement for `ranks` is waiting, or if a peer's fault ends the attempt: a
// newcomer must not harm the members, and they will find the loss of one of their own in their next call. If
// a member lacks memory or descriptors, all throw. If `awaits_all`, the rest of `ranks` are the result's
// `awaited`.
std::optional<Generation> admit_replacements(const Membership& member, const std::vector<int>& ranks,
                                             bool awaits_all, Unanswered& unanswered,
                                             const InterruptCheck& interrupt_check);

}  // namespace ferry
