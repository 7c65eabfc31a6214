// What a communicator does once its generation has halted, and how it starts another.

#include "comm/checks.h"
#include "comm/communicator.h"
#include "comm/diagnosis.h"
#include "core/ranks.h"
#include "ferry/system.h"

namespace ferry {

void Communicator::throw_halt(void* stream) {
  const Cause cause = watchdog_->halt();
  told_of_halt_ = true;
  const bool carries_on = masks_lost_ranks_ && is_present(control_block());
  if (carries_on) mask_members(member_, cause.ranks, false);
  const std::exception_ptr error = error_for(cause, false);
  hooks_.fail(error);
  if (!carries_on || !is_present(control_block())) std::rethrow_exception(error);
  drain_all(stream);
  reconfigure(masks_lost_ranks_);
  std::rethrow_exception(error_for(cause, true));
}

std::exception_ptr Communicator::error_for(const Cause& cause, bool carried_on) const {
  const int rank = comm().rank;
  const bool is_out = !is_present(control_block()) || std::ranges::count(cause.ranks, rank) != 0;
  const std::string cure =
      carried_on                  ? str_cat("The exchange goes on without ", ranks_text(masked()),
                                            "; unfinished calls and all routes are void, so start again from a dispatch")
      : comm().shrinks && !is_out ? "To go on, call take_back on all ranks"
      : is_out ? "To go on, close this Exchange, and create another or rejoin with its ticket"
      : cause.ranks.empty()
          ? "To go on, call mask([]) on all ranks"
          : str_cat("To go on without ", ranks_text(cause.ranks), ", call mask([", joined(cause.ranks, ", "),
                    "]) on all other ranks, or create a new Exchange");
  const std::string message = error_text(rank, call_name_, cause.text, ". ", cure);
  if (failure() == Outcome::kMisordered) return std::make_exception_ptr(InvalidValue(message, cause.ranks));
  if (own_fault_) return std::make_exception_ptr(Error(message, cause.ranks));
  if (cause.timed_out) return std::make_exception_ptr(PeerTimeout(message, cause.ranks));
  return std::make_exception_ptr(PeerLost(message, cause.ranks));
}

void Communicator::mask(const std::vector<i64>& ranks, void* stream) {
  require_awake();
  check_alone([&] {
    check_ranks_to_mask(ranks, comm().ranks);
    refuse_capture(stream);
  });
  const bool leaves = std::ranges::count(ranks, comm().rank) != 0;
  if (leaves) {
    backend().drain(stream);
    member_.await_delivery(while_waiting_);
  }
  const std::vector<int> masking =
      leaves ? std::vector{comm().rank} : std::vector<int>(ranks.begin(), ranks.end());
  if (comm().shrinks && !leaves && (!has_halted() || is_left_out())) return leave_out(masking, stream);
  mask_members(member_, masking, !leaves && !has_halted());
  if (!watchdog_->sees_trouble()) return;

  drain_all(stream);
  // Or this rank's halt could overtake its rows, and abort a step that it has finished.
  member_.await_delivery(while_waiting_);
  const Cause cause = watchdog_->halt();
  const bool poisoned_untold =
      !std::exchange(told_of_halt_, true) && (failure() != Outcome::kFine || hooks_.any_open());
  const std::exception_ptr agreed = is_agreed_failure(failure()) ? diagnose(member_) : nullptr;
  hooks_.fail(agreed ? agreed : error_for(cause, false));
  if (!leaves && !is_present(control_block())) std::rethrow_exception(error_for(cause, false));
  if (!leaves) reconfigure(masks_lost_ranks_);
  // On CPUs a caller that shrinks repeats the call in hand, which must then be the same call on all ranks.
  const bool cannot_repeat = !leaves && comm().shrinks && !device_.is_cuda() && member_.calls_differed;
  if (poisoned_untold || cannot_repeat) std::rethrow_exception(agreed ? agreed : error_for(cause, !leaves));
}

void Communicator::barrier_at_rest(const Signature& signature, void* stream, FunctionRef<void()> checks) {
  const Launch launch{.stream = stream};
  call(launch, [&] {
    prepare(launch, [&] {
      refuse_capture(stream);
      if (hooks_.any_open()) throw InvalidValue("a hooked call is open; call its hook first");
      checks();
    });
    run(BarrierStep{comm(), {.signature = signature}}, launch);
  });
  check(stream);
}

std::vector<int> Communicator::admit(void* stream) {
  barrier_at_rest({.opcode = Opcode::kAdmission}, stream, [] {});
  std::vector<int> admitted = masked();
  if (admitted.empty()) return admitted;
  backend().drain_window();
  if (auto next = admit_replacements(member_, admitted, false, unanswered_, while_waiting_))
    enter(std::move(*next));
  std::erase_if(admitted, [&](int rank) { return !member_.is_member(rank); });
  return admitted;
}

std::vector<int> Communicator::masked() const {
  const std::lock_guard lock(members_mutex_);
  return ranks_where(comm().ranks, [&](int rank) {
    return rank == comm().rank ? !is_present(control_block()) : !member_.is_member(rank);
  });
}

void Communicator::refuse_capture(void* stream) const {
  if (backend().is_captured(stream))
    throw InvalidValue("members and seats cannot change during CUDA graph capture; do it after the capture");
}

void Communicator::drain_all(void* stream) const {
  backend().drain(stream);
  backend().drain_window();
}

// Nothing may be queued.
void Communicator::reconfigure(bool masks_late) {
  enter(regroup(member_, call_name_, masks_late, while_waiting_));
}

void Communicator::enter(Generation next) {
  watchdog_->stop();
  try {
    const std::lock_guard lock(members_mutex_);
    member_.enter(std::move(next));
    reserve_standard_streams();  // the last generation's UCX may have held the number of a closed one
    watchdog_ = std::make_unique<Watchdog>(member_);
  } catch (...) {
    give_up("its window could not be renewed");
    throw;
  }
  told_of_halt_ = false;
}

}  // namespace ferry
