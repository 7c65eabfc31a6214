#include "exchange/hooks.h"

#include <algorithm>

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {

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
    call.open = false;
  }
}

void OpenHooks::check_room() const {
  if (!std::ranges::all_of(calls_, &Call::open)) return;
  throw InvalidValue(
      text(kMaxHooks, " hooked calls are open already, which is the limit; call one of their hooks first"));
}

void OpenHooks::check_hook(const Hook& hook) const {
  if (!hook.state_ || hook.state_->exchange != self_.tag) {
    throw InvalidValue("hook is empty or from another Exchange; pass one that a call on this one has filled");
  }
  for (const Call& call : calls_) {
    if (!call.open || call.hook.lock() != hook.state_ || call.captured == backend_.capturing()) continue;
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

void OpenHooks::hand_out(Hook& hook) {
  hook.state_ = std::make_shared<Hook::State>(Hook::State{self_.tag, serials_});
  latest_->hook = hook.state_;
  std::erase_if(uncalled_, [](const std::weak_ptr<Hook::State>& earlier) {
    const auto state = earlier.lock();
    return !state || state->was_called;
  });
  if (!latest_->captured) uncalled_.push_back(hook.state_);
}

void OpenHooks::receive(const Hook& hook, const Launch& launch, FunctionRef<void()> throw_failure) {
  for (Call& call : calls_) {
    if (call.open && call.hook.lock() == hook.state_) resume(call, Phase::kReceive, launch);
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

void OpenHooks::fail(const std::exception_ptr& error, std::optional<u32> agreed) {
  for (const auto& each : uncalled_) {
    const auto state = each.lock();
    if (!state || state->was_called || state->error) continue;
    if (!agreed || static_cast<i32>(state->serial - *agreed) > 0) state->error = error;
  }
}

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
  std::visit(
      [&](auto& step) {
        step.part.phase = phase;
        if (self_.shrinks && !was_settled)
          backend_.run(ShrinkStep{self_, ShrinkStage::kBeforeReceive, step.part}, launch);
        backend_.run(step, launch);
      },
      call.step);
}

}  // namespace ferry
