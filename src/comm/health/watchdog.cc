#include "comm/health/watchdog.h"

#include <sys/eventfd.h>

#include "comm/health/recorder.h"
#include "comm/membership/regroup.h"
#include "core/atomic.h"
#include "core/threads.h"
#include "ferry/error.h"

namespace ferry {

Watchdog::Watchdog(const Membership& member)
    : member_(member),
      own_(member.own_control_block()),
      control_blocks_(member.control_blocks()),
      stop_(::eventfd(0, EFD_CLOEXEC)),
      hung_up_at_(control_blocks_.size()) {
  if (!stop_) throw ResourceError("cannot start the watchdog: " + errno_text());
  if (member.net) remote_monitor_.emplace(member);
  for (const Peer& peer : member.peers) links_.push_back(peer.link.fd());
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
      load_acquire(own_.peer_state) == PeerState::kMasked && std::ranges::count(cause_.ranks, own_.rank) == 0;
  if (!halted_) {
    halt_for(find_cause(control_blocks_, own_.rank));
  } else if (masked_since) {
    cause_ = find_cause(control_blocks_, own_.rank);
  }
  if (std::exchange(cause_.is_second_hand, false) && remote_monitor_) await_news_of_the_lost(lock);
  return cause_;
}

// In an NVLink domain, a peer's revocation aborts a step before the heartbeat that says why.
void Watchdog::await_trouble() {
  constexpr double kMostSeconds = 2;
  await_briefly(kMostSeconds, kWaitSlice / 10, [this] { return sees_trouble(); });
}

// A peer's verdict may overtake this rank's own news of a loss on another node, which says more.
void Watchdog::await_news_of_the_lost(std::unique_lock<std::mutex>& lock) {
  constexpr double kMostSeconds = 0.5;
  const auto is_news = [&](int rank) { return is_present(*control_blocks_[rank]); };
  const std::vector<int> lost = cause_.ranks;
  lock.unlock();
  await_briefly(kMostSeconds, kWaitSlice / 10, [&] { return std::ranges::none_of(lost, is_news); });
  lock.lock();
  if (const Cause told = find_cause(control_blocks_, own_.rank); told.ranks == lost) cause_.text = told.text;
}

void Watchdog::give_up(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  leave(reason);
}

bool Watchdog::sees_trouble() {
  const std::lock_guard lock(mutex_);
  return look();
}

void Watchdog::catch_up() {
  if (!remote_monitor_ || !thread_.joinable()) return;
  const std::lock_guard lock(mutex_);
  read_links();
}

void Watchdog::watch() {
  become_background_thread("ferry-watchdog");

  WaitClock clock;
  for (std::unique_lock lock(mutex_);;) {
    std::vector<int> watched = links_;
    watched.push_back(stop_.get());
    lock.unlock();
    const bool stops = std::ranges::count(readable_among(watched), watched.size() - 1) != 0;
    const double passed = clock.seconds_since_last_turn();
    align_clocks(own_, passed);
    // Under traffic this can take long, and `catch_up` must not wait for it.
    if (remote_monitor_ && !stops) remote_monitor_->note_connections();
    lock.lock();
    read_links();
    if (stops) return;
    if (remote_monitor_) remote_monitor_->poll();
    store_release(own_.heartbeat, nanoseconds_now());
    look();
    note_activity();
    if (!halted_) check_clock(passed);
  }
}

void Watchdog::read_links() {
  for (const std::size_t peer : readable_among(links_, {})) {
    if (read_link(static_cast<int>(peer))) continue;
    links_[peer] = -1;
    hung_up_at_[peer] = Clock::now();
  }
}

// False once it has ended.
bool Watchdog::read_link(int peer) {
  const Socket& link = member_.peers[peer].link;
  if (remote_monitor_ && link.is_tcp()) return remote_monitor_->read_link(peer);
  std::string notification;
  if (link.take(notification) != Socket::Mail::kHungUp) return true;
  // Peers also hang up on a rank that they have masked.
  if (is_present(own_)) mark_gone(member_.control_block(peer), PeerState::kDied);
  return false;
}

// A peer that finished its steps and left spoils none of them: only the steps after those must give up.
bool Watchdog::look() {
  bool trouble = false;
  for (const ControlBlock* control_block : control_blocks_) {
    if (control_block == nullptr) continue;
    // The last round of an admission may have ended in a new generation for only some members.
    if (load_acquire(control_block->generation) > own_.generation) {
      trouble = true;
      store_release(own_.abort_from, 0);
    }
    if (is_present(*control_block) && !has_halted(*control_block, own_.generation)) continue;
    if (member_.comm.shrinks && is_present(own_) && !is_present(*control_block) &&
        exclude(control_block->rank))
      continue;
    trouble = true;
    store_release(own_.abort_from,
                  min(load_acquire(own_.abort_from), load_acquire(control_block->finished) + 1));
  }
  if (halted_) return true;
  const Outcome failure = load_acquire(own_.failure);
  if (failure == Outcome::kMisordered) {
    leave(
        "a CUDA graph was replayed while a hooked call was open, or left one open; call every hook before a "
        "replay, and capture each hook with its call");
  } else if ((failure == Outcome::kAborted && (trouble || !member_.on_fabric)) || !is_present(own_)) {
    halt_for(
        find_cause(control_blocks_, own_.rank));  // peers must not wait until this rank's host has noticed
  }
  return trouble || halted_;
}

// Has the steps leave out a peer that has gone. False if a step that has begun already is waiting for it.
bool Watchdog::exclude(int peer) {
  constexpr double kSecondsForKernelsToEnd = 0.5;  // after their process has
  const std::atomic_ref exclusion(own_.exclusions[peer]);
  Exclusion so_far = exclusion.load();
  if (so_far == Exclusion::kDone) return true;
  const bool is_remote = member_.net && !member_.on_fabric && member_.net->is_remote(peer);
  if (is_remote) member_.net->endpoint->shut_out(peer);
  const auto& hung_up_at = hung_up_at_[peer];
  const bool has_ended = hung_up_at && seconds_since(*hung_up_at) > kSecondsForKernelsToEnd;
  exclusion.compare_exchange_strong(so_far,
                                    is_remote || has_ended ? Exclusion::kAtOnce : Exclusion::kOnceIdle);

  // A barrier waits for headers by itself, and so does the first send after an error.
  const u64 step = load_acquire(own_.waiting_in);
  const bool is_in_step =
      load_acquire(own_.waiting_opcode) != Opcode::kShrink && load_acquire(own_.gated) == 0;
  return !is_in_step || load_acquire(own_.finished) >= step ||
         load_acquire(control_blocks_[peer]->finished) >= step || step != load_acquire(own_.waiting_in) ||
         exclusion.load() == Exclusion::kDone;
}

void Watchdog::note_activity() {
  u64 activity = remote_monitor_ ? remote_monitor_->last_message().time_since_epoch().count() : 0;
  for (const int rank : member_.members) activity += load_acquire(own_.items[rank]);
  store_release(own_.activity, activity);
}

// The clock runs only while no member makes progress.
void Watchdog::check_clock(double seconds_passed) {
  const u64 step = load_acquire(own_.waiting_in);
  const u64 progress = progress_of(control_blocks_, member_.members);
  waited_ = progress == std::exchange(timed_progress_, progress) ? waited_ + seconds_passed : 0;
  if (step != std::exchange(timed_step_, step)) {
    waited_ = 0;
    warned_ = false;
  }
  if (step == 0 || step >= load_acquire(own_.abort_from)) return;
  const Timeouts& timeouts = member_.timeouts;
  const bool past_limit = waited_ > timeouts.limit_seconds;
  if (!past_limit && (warned_ || waited_ <= timeouts.warn_seconds)) return;

  // A rank that is late for this step may only be waiting, elsewhere, for one that is held up in an earlier
  // step.
  const double least_silence = remote_monitor_ ? 2.5 * remote_monitor_->heartbeat_seconds() : 0.5;
  const double silence = min(max(waited_ / 2, least_silence), kSilentSeconds);
  std::vector<int> late = late_ranks(earliest_wait(control_blocks_, step, silence), silence);
  if (late.empty()) {
    // All are waiting, and have had time to fall silent: a kernel may have blocks that cannot be scheduled.
    if (waited_ <= timeouts.limit_seconds + kSilentSeconds) return;
    late = late_ranks(step, 0);
  }
  const bool for_ready =
      std::ranges::all_of(late, [&](int rank) { return load_acquire(control_blocks_[rank]->gated) != 0; });
  const std::string awaited =
      late.empty() ? "rows that no rank is still sending"
                   : str_cat(for_ready ? "the ready signals of " : "", describe(control_blocks_, late));
  const std::string complaint =
      str_cat("has waited ", static_cast<i64>(waited_), " s in step ", step, " for ", awaited);
  if (!past_limit) {
    warn(str_cat("rank ", own_.rank, " ", complaint,
                 ", and goes on waiting. `ferry status` shows every rank"));
    warned_ = true;
  } else if (!member_.comm.shrinks || !mask_late(late, complaint)) {
    // Peers run out of time together, and another may have masked the late rank since this turn began.
    if (progress_of(control_blocks_, member_.members) != progress) return;
    halt_for(
        {true, late, str_cat("this rank ", complaint, "; if that is expected, raise ", timeouts.setting)});
  }
}

std::vector<int> Watchdog::late_ranks(u64 step, double silence) const {
  std::vector<int> late = ranks_holding_up(control_blocks_, step, silence);
  std::erase_if(late, [&](int rank) { return load_acquire(own_.exclusions[rank]) == Exclusion::kDone; });
  return late;
}

// False if that would not end the wait.
bool Watchdog::mask_late(std::vector<int> late, const std::string& complaint) {
  std::erase_if(late, [&](int rank) { return !is_present(*control_blocks_[rank]); });
  if (late.empty() || std::ranges::count(late, own_.rank) != 0) return false;
  warn(str_cat("rank ", own_.rank, " ", complaint, ", and goes on without ", ranks_text(late)));
  mask_members(member_, late, false);
  return true;
}

void Watchdog::halt_for(Cause cause) {
  cause_ = std::move(cause);
  own_.halt.timed_out = cause_.timed_out ? 1 : 0;
  std::ranges::fill(own_.halt.blamed, static_cast<u8>(PeerState::kPresent));
  for (const int rank : cause_.ranks) {
    const PeerState state = state_of(control_blocks_, rank);
    own_.halt.blamed[rank] = static_cast<u8>(state == PeerState::kPresent ? PeerState::kGaveUp : state);
  }
  store_release(own_.halt.generation, own_.generation);
  halted_ = true;
  store_release(own_.abort_from, 0);
  member_.notify_peers();
}

void Watchdog::leave(const std::string& reason) {
  const bool was_present = is_present(own_);
  // Peers that shrink go on without a rank that has gone, but would halt with one that has only halted.
  if (member_.comm.shrinks) mark_gone(own_, PeerState::kGaveUp);
  if (!halted_) halt_for({false, {own_.rank}, reason});
  if (was_present) cause_ = {false, {own_.rank}, reason};  // peers keep the verdict that they were told
  mark_gone(own_, PeerState::kGaveUp);
  member_.notify_peers();
}

}  // namespace ferry
