#include "exchange/watchdog.h"

#include <sys/eventfd.h>

#include "core/atomic.h"
#include "core/threads.h"
#include "exchange/recorder.h"
#include "ferry/error.h"

namespace ferry {

Watchdog::Watchdog(const Membership& member)
    : member_(member), own_(member.own_board()), boards_(member.boards()), stop_(::eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw ResourceError("cannot start the watchdog: " + errno_text());
  if (member.span) correspondent_.emplace(member);
  thread_ = std::thread([this] { watch(); });
}

void Watchdog::stop() {
  ::eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

const Cause& Watchdog::halt() {
  if (member_.on_fabric) await_trouble();
  std::unique_lock lock(mutex_);
  look();
  const bool masked_since =
      load_acquire(own_.presence) == Presence::kMasked && std::ranges::count(cause_.ranks, own_.rank) == 0;
  if (!halted_) {
    halt_for(find_cause(boards_, own_.rank));
  } else if (masked_since) {
    cause_ = find_cause(boards_, own_.rank);
  }
  if (std::exchange(cause_.is_hearsay, false) && correspondent_) await_news_of_the_lost(lock);
  return cause_;
}

// In an NVLink domain, a peer's withdrawal aborts a step before the bulletin that says why.
void Watchdog::await_trouble() {
  constexpr double kMostSeconds = 2;
  for (const auto start = Clock::now(); !sees_trouble() && seconds_since(start) < kMostSeconds;)
    std::this_thread::sleep_for(kWaitSlice / 10);
}

// A peer's verdict may overtake this rank's own news of a loss on another node, which says more.
void Watchdog::await_news_of_the_lost(std::unique_lock<std::mutex>& lock) {
  constexpr double kMostSeconds = 0.5;
  const auto is_news = [&](int rank) { return is_present(*boards_[rank]); };
  const std::vector<int> lost = cause_.ranks;
  lock.unlock();
  for (const auto start = Clock::now();
       std::ranges::any_of(lost, is_news) && seconds_since(start) < kMostSeconds;)
    std::this_thread::sleep_for(kWaitSlice / 10);
  lock.lock();
  if (const Cause told = find_cause(boards_, own_.rank); told.ranks == lost) cause_.text = told.text;
}

void Watchdog::give_up(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  leave(reason);
}

bool Watchdog::sees_trouble() {
  const std::lock_guard lock(mutex_);
  return look();
}

void Watchdog::watch() {
  become_background_thread("ferry-watchdog");

  std::vector<int> watched;
  watched.reserve(member_.peers.size() + 1);
  for (const Peer& peer : member_.peers) watched.push_back(peer.link.fd());
  watched.push_back(stop_.get());
  for (WaitClock clock;;) {
    for (const std::size_t at : readable_among(watched)) {
      if (at == member_.peers.size()) return;
      if (!read_link(static_cast<int>(at))) watched[at] = -1;
    }
    if (correspondent_) correspondent_->take_turn();
    const double passed = clock.seconds_since_last_turn();
    store_release(own_.heartbeat, nanoseconds_now());
    align_clocks(own_, passed);
    const std::lock_guard lock(mutex_);
    look();
    if (!halted_) check_clock(passed);
  }
}

// False once it has ended.
bool Watchdog::read_link(int peer) {
  const Socket& link = member_.peers[peer].link;
  if (correspondent_ && link.is_tcp()) return correspondent_->read_link(peer);
  std::string nudge;
  if (link.take(nudge) != Socket::Mail::kHungUp) return true;
  // Peers also hang up on a rank that they have masked.
  if (is_present(own_)) mark_gone(member_.board(peer), Presence::kDied);
  return false;
}

// A peer that finished its steps and left spoils none of them: only the steps after those must give up.
bool Watchdog::look() {
  bool trouble = false;
  for (const Board* board : boards_) {
    if (board == nullptr) continue;
    // The last round of an admission may have ended in a new generation for only some members.
    if (load_acquire(board->generation) > own_.generation) {
      trouble = true;
      store_release(own_.abort_from, 0);
    }
    if (is_present(*board) && !has_halted(*board, own_.generation)) continue;
    trouble = true;
    store_release(own_.abort_from, lesser(load_acquire(own_.abort_from), load_acquire(board->finished) + 1));
  }
  if (halted_) return true;
  const Outcome failure = load_acquire(own_.failure);
  if (failure == Outcome::kMisordered) {
    leave(
        "a CUDA graph was replayed while a hooked call was open, or left one open; call every hook before a "
        "replay, and capture each hook with its call");
  } else if ((failure == Outcome::kAborted && (trouble || !member_.on_fabric)) || !is_present(own_)) {
    halt_for(find_cause(boards_, own_.rank));  // peers must not wait until this rank's host has noticed
  }
  return trouble || halted_;
}

void Watchdog::check_clock(double seconds_passed) {
  const u64 step = load_acquire(own_.waiting_in);
  waited_ += seconds_passed;
  if (step != std::exchange(timed_step_, step)) {
    waited_ = 0;
    warned_ = false;
  }
  if (step == 0 || step >= load_acquire(own_.abort_from)) return;
  const Patience& patience = member_.patience;
  const bool past_limit = waited_ > patience.limit_seconds;
  if (!past_limit && (warned_ || waited_ <= patience.warn_seconds)) return;

  const double least_silence = correspondent_ ? 2.5 * correspondent_->heartbeat_seconds() : 0.5;
  std::vector<int> late =
      ranks_holding_up(boards_, step, lesser(greater(waited_ / 2, least_silence), kSilentSeconds));
  // All are waiting, and have had time to fall silent: a kernel may have blocks that cannot be scheduled.
  if (late.empty() && waited_ > patience.limit_seconds + kSilentSeconds)
    late = ranks_holding_up(boards_, step, 0);
  if (late.empty()) return;
  const bool at_gate =
      std::ranges::all_of(late, [&](int rank) { return load_acquire(boards_[rank]->gated) != 0; });
  const std::string complaint = text("has waited ", static_cast<i64>(waited_), " s in step ", step, " for ",
                                     at_gate ? "the ready signals of " : "", describe(boards_, late));
  if (past_limit) {
    halt_for({true, late, text("this rank ", complaint, "; if that is expected, raise ", patience.setting)});
  } else {
    warn(text("rank ", own_.rank, " ", complaint, ", and goes on waiting. `ferry status` shows every rank"));
    warned_ = true;
  }
}

void Watchdog::halt_for(Cause cause) {
  cause_ = std::move(cause);
  own_.halt.timed_out = cause_.timed_out ? 1 : 0;
  std::ranges::fill(own_.halt.blamed, static_cast<u8>(Presence::kPresent));
  for (const int rank : cause_.ranks) {
    const Presence fate = fate_of(boards_, rank);
    own_.halt.blamed[rank] = static_cast<u8>(fate == Presence::kPresent ? Presence::kGaveUp : fate);
  }
  store_release(own_.halt.generation, own_.generation);
  halted_ = true;
  store_release(own_.abort_from, 0);
  member_.nudge();
}

void Watchdog::leave(const std::string& reason) {
  if (!halted_) halt_for({false, {own_.rank}, reason});
  if (is_present(own_)) cause_ = {false, {own_.rank}, reason};  // peers keep the verdict that they were told
  mark_gone(own_, Presence::kGaveUp);
  member_.nudge();
}

}  // namespace ferry
