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
  const auto* call = std::ranges::find(calls_, hook.holder_, &Call::holder);
  if (call == calls_.end()) {
    throw InvalidValue("hook is empty or from another Exchange; pass one that a call on this one has filled");
  }
  if (!call->open || *call->holder != hook.serial_ || call->captured == backend_.capturing()) return;
  throw InvalidValue(
      call->captured ? "the hook's call was captured in a CUDA graph; capture the hook too"
                     : "the hook's call was made before this CUDA graph capture; call the hook outside it");
}

void OpenHooks::settle(const Launch& launch) {
  discard_dropped(launch);
  for (Call& call : calls_) {
    if (call.open && !call.settled) resume(call, Phase::kSettle, launch);
  }
}

void OpenHooks::discard_dropped(const Launch& launch) {
  for (Call& call : calls_) {
    if (call.dropped() && call.captured == backend_.capturing()) resume(call, Phase::kDiscard, launch);
  }
}

void OpenHooks::hand_out(Hook& hook) {
  hook = Hook();
  hook.holder_ = latest_->holder;
  *hook.holder_ = hook.serial_ = ++serials_;
}

void OpenHooks::receive(const Hook& hook, const Launch& launch) {
  for (Call& call : calls_) {
    if (call.open && *call.holder == hook.serial_) resume(call, Phase::kReceive, launch);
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
  call.settled = true;
  call.open = phase == Phase::kSettle;
  if (!call.open) *call.holder = 0;
  std::visit(
      [&](auto& step) {
        step.part.phase = phase;
        backend_.run(step, launch);
      },
      call.step);
}

}  // namespace ferry
