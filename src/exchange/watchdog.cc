#include "exchange/watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <csignal>

#include "core/atomic.h"
#include "ferry/error.h"

namespace ferry {

Watchdog::Watchdog(const Membership& member) : member_(member), stop_(::eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw ResourceError("cannot start the watchdog: " + errno_text());
  thread_ = std::thread([this] { watch(); });
}

Watchdog::~Watchdog() {
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
  for (const Socket& link : member_.links) link.hang_up();
}

void Watchdog::give_up(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (cause_) return;
  cause_ = std::move(error);
  store_release(board(member_.self.rank).abort_from, 0);
  for (const Socket& link : member_.links) link.hang_up();
}

bool Watchdog::gave_up() const { return load_acquire(board(member_.self.rank).abort_from) == 0; }

void Watchdog::throw_cause(const char* call) {
  check_order();
  const Board& own = board(member_.self.rank);
  const u64 step = greater(load_acquire(own.waiting_in), u64{1});
  std::vector<int> lost;
  std::vector<int> gave_up;  // usually because of the same loss
  {
    const std::lock_guard lock(mutex_);
    for (const int peer : departed_) {
      if (load_acquire(board(peer).finished) >= step) continue;
      (load_acquire(board(peer).abort_from) == 0 ? gave_up : lost).push_back(peer);
    }
  }
  const std::vector<int>& blamed = lost.empty() ? gave_up : lost;
  give_up(std::make_exception_ptr(
      PeerLost(text("rank ", member_.self.rank, ", ", call, ": lost ", describe(blamed), ", which ",
                    lost.empty() ? "gave up" : "died or closed its Exchange", " before step ", step,
                    " was done. Its own output says why. Create a new Exchange to go on"),
               blamed)));
  std::rethrow_exception(cause_);
}

void Watchdog::watch() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), "ferry-watchdog");

  // Nothing is sent on a link after set-up, so any event on one is the peer's departure.
  std::vector<pollfd> watched;
  watched.reserve(member_.links.size() + 1);
  for (const Socket& link : member_.links) watched.push_back({link.fd(), POLLIN, 0});
  watched.push_back({stop_.get(), POLLIN, 0});
  while (watched.back().revents == 0) {
    ::poll(watched.data(), watched.size(), static_cast<int>(2 * kWaitSlice.count()));
    {
      const std::lock_guard lock(mutex_);
      for (int peer = 0; peer < member_.self.ranks; ++peer) {
        if (watched[peer].revents == 0) continue;
        watched[peer] = {-1, 0, 0};
        note_departure(peer);
      }
    }
    check_order();
    if (!gave_up()) check_clock();
  }
}

// A peer that finished its steps and left spoils none of them: only the steps after those must give up.
void Watchdog::note_departure(int peer) {
  departed_.push_back(peer);
  u64& abort_from = board(member_.self.rank).abort_from;
  store_release(abort_from, lesser(load_acquire(abort_from), load_acquire(board(peer).finished) + 1));
}

void Watchdog::check_order() {
  const int rank = member_.self.rank;
  if (gave_up() || load_acquire(board(rank).failure) != Outcome::kMisordered) return;
  give_up(std::make_exception_ptr(
      InvalidValue(text("rank ", rank,
                        ": a CUDA graph was replayed while a hooked call was open, or left one open; call "
                        "every hook before "
                        "a replay, and capture each hook with its call. Create a new Exchange to go on"),
                   {rank})));
}

u64 Watchdog::last_step_of(int rank) const {
  return greater(load_acquire(board(rank).finished), load_acquire(board(rank).waiting_in));
}

void Watchdog::check_clock() {
  const int rank = member_.self.rank;
  const u64 step = load_acquire(board(rank).waiting_in);
  if (step != timed_step_) {
    timed_step_ = step;
    timed_since_ = Clock::now();
    warned_ = false;
  }
  if (step == 0 || step >= load_acquire(board(rank).abort_from)) return;
  const double waited = seconds_since(timed_since_);
  const bool past_limit = waited > member_.patience.limit_seconds;
  if (!past_limit && (warned_ || waited <= member_.patience.warn_seconds)) return;

  std::vector<int> absent;
  std::vector<int> gated;
  std::vector<int> unfinished;
  for (int peer = 0; peer < member_.self.ranks; ++peer) {
    if (last_step_of(peer) < step) absent.push_back(peer);
    if (load_acquire(board(peer).gated) != 0) gated.push_back(peer);
    if (peer != rank && load_acquire(board(peer).finished) < step) unfinished.push_back(peer);
  }
  const bool at_gate = absent.empty() && !gated.empty();
  const std::vector<int>& late = at_gate ? gated : absent.empty() ? unfinished : absent;
  if (late.empty()) return;
  const std::string complaint = text("rank ", rank, " has waited ", static_cast<i64>(waited), " s in step ",
                                     step, " for ", at_gate ? "the ready signals of " : "", describe(late));
  if (past_limit) {
    give_up(std::make_exception_ptr(
        PeerTimeout(complaint + "; if that is expected, raise timeout= or FERRY_TIMEOUT", late)));
  } else {
    warn(complaint + ", and goes on waiting");
    warned_ = true;
  }
}

std::string Watchdog::describe(const std::vector<int>& peers) const {
  std::string result;
  for (const int peer : peers) {
    const Board& theirs = board(peer);
    result += text(result.empty() ? "" : ", ", "rank ", peer, " (pid ", theirs.pid, " on ", &theirs.host[0],
                   ", last in step ", last_step_of(peer), ")");
  }
  return result;
}

}  // namespace ferry
