#include "backends/direct_rows.h"

namespace ferry {

void DirectRows::send(const Order& order) {
  const std::byte* from = span_.dock + order.word;
  puts_ = order.kind == Record::kRelay
              ? span_.port->put(order.peer, Region::kDock, span_.ring_in_dock_of[order.peer] + order.value,
                                from, order.bytes)
              : span_.port->put(order.peer, Region::kLanding, order.value - layout_.ring, from, order.bytes);
}

// The slot is written again only after the home has had this term.
void DirectRows::pass_on(int home, i64 offset, i32 bytes) {
  const i64 ring = span_.mirror_rings[home] - span_.crossing.dock;
  puts_ = span_.port->put(home, Region::kLanding, offset, span_.dock + ring + offset, bytes);
}

bool DirectRows::order_sum(int home, std::span<const Errand> run) {
  SumOrder& order = outbox_.sums[sums_ % Outbox::kSums];
  if (load_acquire(order.taken) != order.posted) return false;
  order.home = home;
  order.count = static_cast<i32>(run.size());
  std::ranges::copy(run, &order.terms[0]);
  store_release(order.posted, ++sums_);
  return true;
}

// A stopped peer can hold puts up, and kernels wait for them with no way to abort. Any other wait for that
// peer times out first.
Port::Stuck DirectRows::fate_after(double seconds) const {
  constexpr double kStuckSeconds = 1;
  if (seconds < kStuckSeconds) return Port::Stuck::kAwaited;
  if (load_acquire(own_.abort_from) <= load_acquire(own_.finished) + 1) return Port::Stuck::kGivenUp;
  return seconds > timeout_seconds_ + kStuckSeconds ? Port::Stuck::kCutOff : Port::Stuck::kAwaited;
}

u64 DirectRows::letters_gone(u64 letters) {
  if (const Mark& last = marks_.empty() ? gone_ : marks_.back();
      letters != last.letters || puts_ != last.puts)
    marks_.push_back({letters, puts_});
  if (marks_.empty()) return gone_.letters;
  // In a longer one this process was stopped, and its peers are not to blame.
  constexpr double kLongestTurn = 0.1;
  stuck_seconds_ += lesser(seconds_since(std::exchange(looked_at_, Clock::now())), kLongestTurn);
  const u64 landed = span_.port->puts_landed(fate_after(stuck_seconds_));
  for (; !marks_.empty() && marks_.front().puts <= landed; marks_.pop_front()) {
    gone_ = marks_.front();
    stuck_seconds_ = 0;
  }
  return gone_.letters;
}

}  // namespace ferry
