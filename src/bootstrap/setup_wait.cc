#include "bootstrap/setup_wait.h"

#include <utility>

#include "ferry/error.h"

namespace ferry {
namespace {

thread_local Creation* current_creation = nullptr;

}  // namespace

Timeouts once_all_have_come(Timeouts timeouts) {
  constexpr double kLeastSeconds = 10;
  timeouts.limit_seconds = max(timeouts.limit_seconds, kLeastSeconds);
  return timeouts;
}

Creation::Creation(std::optional<double> timeout_seconds)
    : timeout_seconds_(timeout_seconds), outer_(std::exchange(current_creation, this)) {}

Creation::~Creation() { current_creation = outer_; }

Creation::Round Creation::next_round() {
  Timeouts timeouts = Timeouts::from_env();
  if (current_creation == nullptr) return {timeouts, false, false};
  timeouts.setting = "FERRY_TIMEOUT, or the Exchange's timeout= if it has one";
  // A timeout that is refused must still let the refusal reach the peers.
  if (const double given = current_creation->timeout_seconds_.value_or(0); given > 0)
    timeouts.limit_seconds = given;
  const bool is_first = !std::exchange(current_creation->has_begun_, true);
  return {is_first ? timeouts : once_all_have_come(timeouts), true, is_first};
}

SetupWait::SetupWait(int rank, std::string purpose, Timeouts timeouts, InterruptCheck interrupt_check)
    : rank_(rank),
      purpose_(std::move(purpose)),
      timeouts_(timeouts),
      interrupt_check_(std::move(interrupt_check)) {}

void SetupWait::tick(const Late& late) {
  if (interrupt_check_) interrupt_check_();
  waited_ += clock_.seconds_since_last_turn();
  if (waited_ > timeouts_.limit_seconds) timed_out(late);
  if (waited_ > timeouts_.warn_seconds && !std::exchange(warned_, true))
    warn(complaint(late) + ", and goes on waiting");
}

void SetupWait::timed_out(const Late& late) const {
  const bool own_fault = std::ranges::count(late.ranks, rank_) != 0;
  throw PeerTimeout(
      str_cat(own_fault ? str_cat("rank ", rank_, " came too late to ", purpose_) : complaint(late),
              "; if that is expected, raise ", timeouts_.setting),
      late.ranks);
}

void SetupWait::lost(int peer, const std::string& state) const {
  throw PeerLost(str_cat("rank ", rank_, " waited for rank ", peer, " to ", purpose_, ", but it ", state),
                 {peer});
}

std::string SetupWait::complaint(const Late& late) const {
  return str_cat("rank ", rank_, " has waited ", static_cast<i64>(waited_), " s for ", late.description,
                 " to ", purpose_);
}

}  // namespace ferry
