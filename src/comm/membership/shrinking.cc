// What a communicator that shrinks does on its host. comm/shrink_step.h has what its steps do.
#include <thread>

#include "bootstrap/setup_wait.h"
#include "comm/checks.h"
#include "comm/communicator.h"
#include "comm/membership/join.h"
#include "core/ranks.h"
#include "core/tensor_checks.h"

namespace ferry {
namespace {

// Across nodes the news of a mask takes a moment. A rank that cleared its mask before that would stay out.
void await_halt_of(const Membership& member, const std::vector<int>& ranks) {
  constexpr double kMostSeconds = 1;
  const auto has_heard = [&](int rank) {
    return has_halted(member.control_block(rank), member.own_control_block().generation);
  };
  await_briefly(kMostSeconds, kWaitSlice / 50, [&] { return std::ranges::all_of(ranks, has_heard); });
}

}  // namespace

void Communicator::require_shrink() const {
  if (!comm().shrinks) throw InvalidValue("the Exchange does not shrink; create it with shrink");
}

// Such a rank's calls are skipped, and throw nothing, because an engine learns of that from the mask.
bool Communicator::is_left_out() {
  if (!comm().shrinks || own_fault_) return false;
  if (has_halted()) (void)watchdog_->halt();  // which waits for the news, if that comes over the network
  return load_acquire(control_block().peer_state) == PeerState::kMasked;
}

void Communicator::leave_out(const std::vector<int>& ranks, void* stream) {
  check(stream);  // the calls so far still have them
  if (is_left_out()) return;
  std::vector<int> to_tell = ranks;
  std::erase_if(to_tell, [&](int rank) {
    return !member_.net || !member_.is_member(rank) || !is_present(member_.control_block(rank));
  });
  mask_members(member_, ranks, true);
  (void)watchdog_->sees_trouble();
  await_halt_of(member_, to_tell);
  backend().call({.stream = stream}, [&] {
    for (const int rank : ranks)
      member_.operation->run_shrink(ShrinkStep{.comm = comm(), .stage = ShrinkStage::kLeaveOut, .rank = rank},
                                    {.stream = stream});
  });
}

void Communicator::mark_left_out(const Tensor& status, const Launch& launch) {
  require_awake();
  check_alone([&] {
    require_shrink();
    check_launch(launch);
    check_tensor("status", status, "[ranks]", device_, {DType::kInt32});
    if (status.shape[0] != comm().ranks || (status.strides[0] != 1 && comm().ranks > 1))
      throw InvalidValue(
          str_cat("status has shape ", status.shape_text(), "; pass ", comm().ranks, " values in a row"));
  });
  watchdog_->catch_up();  // a masked rank asks to rejoin in its first dispatch after this
  backend().call(launch, [&] {
    if (!backend().capturing() && !has_halted()) throw_failure(launch.stream);
    member_.operation->run_shrink(
        ShrinkStep{.comm = comm(), .stage = ShrinkStage::kReport, .status = status.as<i32>()}, launch);
  });
}

// The steps of all ranks leave a rank out at the same call, whenever their hosts hear of it.
std::vector<int> Communicator::left_out(void* stream) {
  require_shrink();
  settle_hooks(stream);
  backend().drain(stream);
  watchdog_->catch_up();
  if (!has_halted()) throw_failure(stream);
  if (is_left_out()) return {comm().rank};
  const bool halted = watchdog_->sees_trouble();
  return ranks_where(comm().ranks, [&](int rank) {
    const bool is_out =
        !member_.is_member(rank) || load_acquire(control_block().exclusions[rank]) == Exclusion::kDone;
    return is_out || (halted && (rank == comm().rank || !is_present(member_.control_block(rank))));
  });
}

void Communicator::take_back(const std::vector<i64>& ranks, Position position, void* stream) {
  require_awake();
  check_alone([&] {
    require_shrink();
    check_ranks_to_mask(ranks, comm().ranks);
    refuse_capture(stream);
  });
  backend().call({.stream = stream}, [&] { hooks_.receive_all({.stream = stream}); });
  drain_all(stream);
  member_.position = position;
  if (watchdog_->sees_trouble()) {
    if (is_left_out()) return rejoin();
    if (!is_present(control_block())) throw_halt(stream);
    mask_members(member_, watchdog_->halt().ranks, false);
    if (is_left_out()) return rejoin();
  } else {
    throw_failure(stream);
    if (!members_come_to_regroup()) return;
  }
  try {
    reconfigure(true);
  } catch (const PeerLost&) {
    if (is_left_out()) return;
    throw;
  }
  await_return_of({ranks.begin(), ranks.end()});
}

// False if one has gone on to another call, or stays away. It may not know of a loss yet, so it is not
// masked.
bool Communicator::members_come_to_regroup() {
  store_release(control_block().regrouping, 1);
  member_.notify_peers();
  const auto has_gone_on = [&](int rank) {
    const ControlBlock& peer = member_.control_block(rank);
    return load_acquire(peer.finished) > load_acquire(control_block().finished) &&
           load_acquire(peer.regrouping) == 0;
  };
  WaitClock clock;
  double waited = 0;
  while (waited < member_.timeouts.limit_seconds) {
    const std::vector<int> late = ranks_not_regrouping(member_.control_blocks());
    if (late.empty()) return true;
    if (std::ranges::any_of(late, has_gone_on)) break;
    std::this_thread::sleep_for(kWaitSlice / 50);
    check_for_interrupt();
    waited += clock.seconds_since_last_turn();
  }
  store_release(control_block().regrouping, 0);
  member_.notify_peers();
  return false;
}

// All members must give up in the same turn, so turns are counted, from the last admission: a newcomer waits
// with them. The clock ends only turns that a member holds up.
void Communicator::await_return_of(std::vector<int> ranks) {
  constexpr std::chrono::milliseconds kPause{20};
  constexpr double kSpareSeconds = 60;
  const double limit = member_.timeouts.limit_seconds;
  const auto is_back = [&](int rank) { return member_.is_member(rank); };
  const auto is_still_in = [&](int rank) { return is_present(member_.control_block(rank)); };
  auto start = Clock::now();
  const double turns = std::chrono::duration<double>(limit) / kPause;
  for (i64 turn = 0; static_cast<double>(turn) < turns && seconds_since(start) < 3 * limit + kSpareSeconds;) {
    if (std::ranges::all_of(ranks, is_back) || !std::ranges::all_of(member_.members, is_still_in)) return;
    if (auto next = admit_replacements(member_, ranks, true, unanswered_, while_waiting_)) {
      enter(std::move(*next));
      ranks = member_.awaited;
      turn = 0;
      start = Clock::now();
    } else {
      std::this_thread::sleep_for(kPause);
      ++turn;
    }
  }
}

// As a replacement does, but with the window's address and the control block that this rank's graphs hold.
void Communicator::rejoin() {
  (void)watchdog_->halt();
  watchdog_->stop();
  const Creation creation(member_.timeouts.limit_seconds);
  bool is_answered = false;
  const Group members = Group::from_ticket(member_.ticket.written(), comm().rank, while_waiting_);
  const Group group(comm().rank, comm().ranks, [&](const std::string& blob) {
    std::vector<std::string> blobs = members.all_gather(blob);
    // They are in a generation that no longer looks at this control block.
    if (!std::exchange(is_answered, true)) store_release(control_block().peer_state, PeerState::kPresent);
    return blobs;
  });
  {
    const std::lock_guard lock(members_mutex_);
    member_.members.clear();  // so that this rank takes new links to all
  }
  // After a failure in the last round, the control block says that this rank gave up.
  const auto stay_masked = [&] {
    if (!own_fault_) store_release(control_block().peer_state, PeerState::kMasked);
  };
  try {
    enter(join_again(group, member_, call_name_, once_all_have_come(member_.timeouts), while_waiting_));
  } catch (const Error& error) {
    stay_masked();
    if (is_own_lack(error)) throw;
    return warn(str_cat("rank ", comm().rank, " was not taken back, and stays masked: ", error.what()));
  } catch (...) {
    stay_masked();
    throw;
  }
  await_return_of(member_.awaited);
}

}  // namespace ferry
