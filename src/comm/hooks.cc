#include "comm/hooks.h"

#include <algorithm>

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {
namespace {

bool is_later(u32 serial, u32 other) { return static_cast<i32>(serial - other) > 0; }

}  // namespace

OpenHooks::OpenHooks(Operation& operation, Backend& backend, const DeviceComm& comm)
    : operation_(operation), backend_(backend), comm_(comm) {
  std::generate_n(std::back_inserter(states_), 2 * kMaxHooks, [] { return std::make_shared<Hook::State>(); });
}

void OpenHooks::check_capture() {
  for (Call& call : calls_) {
    if (!call.open || call.captured == backend_.capturing()) continue;
    if (!call.captured) {
      throw InvalidValue(
          "a hooked call from before this CUDA graph capture is still open; before capturing, call its hook, "
          "or drop the hook and call check()");
    }
    if (!call.dropped())
      throw InvalidValue("a hooked call in a CUDA graph capture is still open; capture its hook too");
    call = {};
  }
}

void OpenHooks::check_room() const {
  if (!std::ranges::all_of(calls_, &Call::open)) return;
  throw InvalidValue(str_cat(
      kMaxHooks, " hooked calls are open already, which is the limit; call one of their hooks first"));
}

void OpenHooks::check_hook(const Hook& hook) const {
  if (!hook.state_ || hook.state_->exchange != comm_.tag) {
    throw InvalidValue("hook is empty or from another Exchange; pass one that a call on this one has filled");
  }
  for (const Call& call : calls_) {
    if (!call.open || call.hook != hook.state_ || call.captured == backend_.capturing()) continue;
    throw InvalidValue(
        call.captured ? "the hook's call was captured in a CUDA graph; capture the hook too"
                      : "the hook's call was made before this CUDA graph capture; call the hook outside it");
  }
}

void OpenHooks::settle(const Launch& launch) {
  for (Call& call : calls_) {
    if (call.dropped() && call.captured == backend_.capturing()) resume(call, Phase::kDiscard, launch);
  }
  for (Call& call : calls_) {
    if (call.open && !call.settled && call.captured == backend_.capturing())
      resume(call, Phase::kSettle, launch);
  }
}

bool OpenHooks::need_settling() const {
  return std::ranges::any_of(calls_, [](const Call& call) {
    return !call.captured && (call.dropped() || (call.open && !call.settled));
  });
}

void OpenHooks::run(const Launch& launch, FunctionRef<void(Part)> run_part) {
  free_next_bank(launch);
  if (launch.hook == nullptr && !comm_.shrinks) return run_part({.needs_bank = true});
  const bool captured = backend_.capturing();
  const Part part{Phase::kSend, calls_[0].open ? 1 : 0, true, Views::kNone, captured ? 0 : next_serial()};
  if (comm_.shrinks) operation_.run_shrink({comm_, ShrinkStage::kBeforeSend, part}, launch);
  run_part(part);
  latest_ = &calls_.at(part.hook);
  *latest_ = {.part = part, .open = true, .captured = captured};
  if (launch.hook == nullptr) resume(*latest_, Phase::kReceive, launch);
}

void OpenHooks::hand_out(Hook& hook) {
  hook = Hook();
  auto state = std::ranges::find(states_, 1, &std::shared_ptr<Hook::State>::use_count);
  if (state == states_.end()) {
    // A caller may keep any number of hooks that it has called.
    std::erase_if(states_, [](const auto& each) { return each->was_called; });
    state = states_.insert(states_.end(), std::make_shared<Hook::State>());
  }
  **state = {comm_.tag, latest_->captured ? 0 : serials_};
  hook.state_ = latest_->hook = *state;
}

void OpenHooks::receive(const Hook& hook, const Launch& launch, FunctionRef<void()> throw_failure) {
  for (Call& call : calls_) {
    if (call.open && call.hook == hook.state_) resume(call, Phase::kReceive, launch);
  }
  if (hook.state_->error) std::rethrow_exception(hook.state_->error);
  throw_failure();
  hook.state_->was_called = true;
}

void OpenHooks::receive_all(const Launch& launch) {
  settle(launch);
  for (Call& call : calls_) {
    if (call.open && !call.captured) resume(call, Phase::kReceive, launch);
  }
}

void OpenHooks::empty_banks(const Launch& launch) {
  for (Call& call : calls_) {
    if (call.open) resume(call, Phase::kReceive, launch);
  }
}

void OpenHooks::fail(const std::exception_ptr& error, std::optional<u32> agreed) {
  for (const auto& state : states_) {
    if (state->serial == 0 || state->was_called || state->error) continue;
    if (!agreed || is_later(state->serial, *agreed)) state->error = error;
  }
}

bool OpenHooks::comes_after(const Hook& hook, u32 serial) { return is_later(hook.state_->serial, serial); }

// A call whose bank is needed is received before its hook asks for that.
void OpenHooks::free_next_bank(const Launch& launch) {
  for (Call& call : calls_) {
    if (call.open && call.overtaken) resume(call, call.dropped() ? Phase::kDiscard : Phase::kReceive, launch);
    call.overtaken = true;
  }
}

void OpenHooks::resume(Call& call, Phase phase, const Launch& launch) {
  const bool was_settled = std::exchange(call.settled, true);
  call.open = phase == Phase::kSettle;
  if (!call.open) call.hook.reset();
  call.part.phase = phase;
  if (comm_.shrinks && !was_settled)
    operation_.run_shrink({comm_, ShrinkStage::kBeforeReceive, call.part}, launch);
  operation_.resume(call.part, launch);
}

}  // namespace ferry
