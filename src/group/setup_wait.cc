#include "group/setup_wait.h"

#include <utility>

#include "ferry/error.h"

namespace ferry {

SetupWait::SetupWait(int rank, std::string purpose, Patience patience, InterruptCheck interrupt_check)
    : rank_(rank),
      purpose_(std::move(purpose)),
      patience_(patience),
      interrupt_check_(std::move(interrupt_check)) {}

void SetupWait::tick(const Late& late) {
  if (interrupt_check_) interrupt_check_();
  waited_ += clock_.seconds_since_last_turn();
  if (waited_ > patience_.limit_seconds) timed_out(late);
  if (waited_ > patience_.warn_seconds && !std::exchange(warned_, true))
    warn(complaint(late) + ", and goes on waiting");
}

void SetupWait::timed_out(const Late& late) const {
  const bool own_fault = std::ranges::count(late.ranks, rank_) != 0;
  throw PeerTimeout(text(own_fault ? text("rank ", rank_, " came too late to ", purpose_) : complaint(late),
                         "; if that is expected, raise ", patience_.setting),
                    late.ranks);
}

void SetupWait::lost(int peer) const {
  throw PeerLost(text("rank ", rank_, " waited for rank ", peer, " to ", purpose_,
                      ", but it has exited; its own output says why"),
                 {peer});
}

std::string SetupWait::complaint(const Late& late) const {
  return text("rank ", rank_, " has waited ", static_cast<i64>(waited_), " s for ", late.description, " to ",
              purpose_);
}

}  // namespace ferry
