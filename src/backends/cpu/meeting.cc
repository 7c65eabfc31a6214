#include "backends/cpu/meeting.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "core/patience.h"

namespace ferry::cpu {
namespace {

// About what a sleep and a wake-up cost together.
constexpr double kSpinSeconds = 50e-6;

// Items between wake-ups: enough to pay for the system call, few enough to keep a peer's core busy.
constexpr int kBatchItems = 16;

void sleep_while_set(u32& doorbell) {
  const timespec slice{0, std::chrono::nanoseconds(kWaitSlice).count()};
  ::syscall(SYS_futex, &doorbell, FUTEX_WAIT, 1, &slice, nullptr, 0);
}

}  // namespace

Meeting::Meeting(const Self& self, const Waiting& waiting)
    : self_(self),
      waiting_(waiting),
      number_(self.progress().step + 1),
      epoch_(self.progress().epoch),
      outcome_(self.progress().halted != 0 ? Outcome::kSkipped : Outcome::kFine) {}

bool Meeting::await_turn() {
  if (!fine()) return false;
  store_release(self_.board->started, number_);
  return until_all(
      [&](int peer) { return load_acquire(self_.window().header(number_ - 1, peer).step) >= number_ - 1; });
}

void Meeting::publish(const Header& header) {
  for (int peer = 0; peer < self_.ranks; ++peer) {
    Header& copy = self_.window_of(peer).header(number_, self_.rank);
    std::memcpy(static_cast<void*>(&copy), &header, offsetof(Header, step));
    raise(peer, copy.step, number_);
  }
  wake_signalled();
}

bool Meeting::collect() {
  if (!until_all([&](int peer) { return load_acquire(header_of(peer).step) >= number_; })) return false;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (!header_of(peer).agrees_with(header_of(self_.rank))) outcome_ = Outcome::kDisagreed;
  }
  return fine();
}

bool Meeting::drive(const std::function<Turn()>& attempt) {
  const std::atomic_ref doorbell(self_.window().head().doorbell);
  auto last_progress = Clock::now();
  auto last_check = last_progress;
  while (true) {
    const bool may_sleep = !waiting_.spin || seconds_since(last_progress) > kSpinSeconds;
    if (may_sleep) {
      // Pairs with the fence in `wake_signalled`: either the attempt sees the signal or the peer sees the
      // bell.
      doorbell.store(1);
      std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    const Turn turn = attempt();
    if (may_sleep && turn != Turn::kBlocked) doorbell.store(0);
    wake_signalled();
    if (turn == Turn::kDone) return true;
    if (turn == Turn::kAdvanced) {
      last_progress = Clock::now();
    } else if (!may_sleep) {
      pause_briefly();
    } else if (load_acquire(self_.board->abort_from) <= number_) {
      outcome_ = Outcome::kAborted;
      return false;
    } else {
      sleep_while_set(self_.window().head().doorbell);
      if (Clock::now() - last_check < kWaitSlice) continue;
      waiting_.while_waiting();
      last_check = Clock::now();
    }
  }
}

bool Meeting::drive_both(i32 home_items, const std::function<bool(i32)>& home, i32 expert_items,
                         const std::function<bool(i32)>& expert) {
  i32 next_home = 0;
  i32 next_expert = 0;
  const auto advance = [](i32& next, i32 items, const std::function<bool(i32)>& handle) {
    const i32 first = next;
    while (next < lesser(items, first + kBatchItems) && handle(next)) ++next;
    return next != first;
  };
  return drive([&] {
    const bool home_advanced = advance(next_home, home_items, home);
    const bool expert_advanced = advance(next_expert, expert_items, expert);
    if (next_home == home_items && next_expert == expert_items) return Turn::kDone;
    return home_advanced || expert_advanced ? Turn::kAdvanced : Turn::kBlocked;
  });
}

void Meeting::release_exposed() {
  if (!fine()) return;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (header_of(peer).exposure.exposed())
      raise(peer, self_.window_of(peer).head().done[self_.rank], number_);
  }
  wake_signalled();
  if (!header_of(self_.rank).exposure.exposed()) return;
  until_all([&](int peer) { return load_acquire(self_.window().head().done[peer]) >= number_; });
}

void Meeting::finish(i32 panels) {
  if (outcome_ == Outcome::kSkipped) return;
  Progress& progress = self_.progress();
  Board& board = *self_.board;
  i32 most_items = 0;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (fine() && panels > 0) most_items = greater(most_items, header_of(peer).panel_items);
    if (!fine() && outcome_ != Outcome::kAborted) board.headers[peer] = header_of(peer);
  }
  progress.step = number_;
  progress.epoch += static_cast<u64>(most_items) * panels;
  progress.halted = fine() ? 0 : 1;
  if (outcome_ != Outcome::kAborted) store_release(board.finished, number_);
  if (!fine()) store_release(board.failure, outcome_);
}

void Meeting::raise(int peer, u64& word, u64 value) {
  store_release(word, value);
  if (peer != self_.rank) signalled_.set(peer);
}

void Meeting::wake_signalled() {
  if (signalled_.none()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int peer = 0; peer < self_.ranks; ++peer) {
    u32& word = self_.window_of(peer).head().doorbell;
    const std::atomic_ref doorbell(word);
    if (signalled_[peer] && doorbell.load() != 0 && doorbell.exchange(0) != 0) {
      ::syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }
  signalled_.reset();
}

bool Meeting::until_all(const std::function<bool(int)>& arrived) {
  int next = 0;
  return drive([&] {
    while (next < self_.ranks && arrived(next)) ++next;
    return next == self_.ranks ? Turn::kDone : Turn::kBlocked;
  });
}

}  // namespace ferry::cpu
