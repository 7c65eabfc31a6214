#include "group/setup_wait.h"

#include <utility>

#include "ferry/error.h"

namespace ferry {
namespace {

thread_local Creation* current_creation = nullptr;

}  // namespace

Patience once_all_have_come(Patience patience) {
  constexpr double kLeastSeconds = 10;
  patience.limit_seconds = greater(patience.limit_seconds, kLeastSeconds);
  return patience;
}

Creation::Creation(std::optional<double> timeout_seconds)
    : timeout_seconds_(timeout_seconds), outer_(std::exchange(current_creation, this)) {}

Creation::~Creation() { current_creation = outer_; }

Creation::Round Creation::next_round() {
  Patience patience = Patience::from_env();
  if (current_creation == nullptr) return {patience, false, false};
  patience.setting = "FERRY_TIMEOUT, or the Exchange's timeout= if it has one";
  // A timeout that is refused must still let the refusal reach the peers.
  if (const double given = current_creation->timeout_seconds_.value_or(0); given > 0)
    patience.limit_seconds = given;
  const bool is_first = !std::exchange(current_creation->has_begun_, true);
  return {is_first ? patience : once_all_have_come(patience), true, is_first};
}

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

void SetupWait::lost(int peer, const std::string& fate) const {
  throw PeerLost(text("rank ", rank_, " waited for rank ", peer, " to ", purpose_, ", but it ", fate),
                 {peer});
}

std::string SetupWait::complaint(const Late& late) const {
  return text("rank ", rank_, " has waited ", static_cast<i64>(waited_), " s for ", late.description, " to ",
              purpose_);
}

}  // namespace ferry
