#pragma once

#include <array>
#include <variant>

#include "backends/backend.h"

namespace ferry {

// The hooked calls that have sent and not yet received, and what must be queued for them before other steps.
class OpenHooks {
 public:
  explicit OpenHooks(Backend& backend) : backend_(backend) {}

  // These throw `InvalidValue`, and queue nothing.
  void check_capture();
  void check_room() const;
  void check_hook(const Hook& hook) const;

  // Before any step: the ranks must know whether the last one failed.
  void settle(const Launch& launch);
  void discard_dropped(const Launch& launch);
  [[nodiscard]] bool any_open() const { return calls_[0].wanted() || calls_[1].wanted(); }
  [[nodiscard]] bool any_dropped() const { return calls_[0].dropped() || calls_[1].dropped(); }

  // Runs a step that may use the slots, or only its send if the launch has a hook.
  template <class Step>
  void run(Step step, const Launch& launch) {
    free_next_bank(launch);
    step.part = {.needs_bank = true};
    if (launch.hook != nullptr) step.part = {Phase::kSend, calls_[0].open ? 1 : 0, true};
    backend_.run(step, launch);
    if (launch.hook == nullptr) return;
    latest_ = &calls_.at(step.part.hook);
    latest_->step = step;
    latest_->open = true;
    latest_->settled = latest_->overtaken = false;
    latest_->captured = backend_.capturing();
  }

  // Until this, the latest call counts as dropped, so one that throws leaves nothing to receive.
  void hand_out(Hook& hook);

  // Does nothing if the call has been received already.
  void receive(const Hook& hook, const Launch& launch);

 private:
  struct Call {
    std::variant<SlotDispatchStep, CombineStep> step;
    std::shared_ptr<std::atomic<u64>> holder = std::make_shared<std::atomic<u64>>(0);
    bool open = false;
    bool settled = false;
    bool overtaken = false;  // a later message may have taken the other bank, so the next may need this one's
    bool captured = false;

    [[nodiscard]] bool wanted() const { return open && *holder != 0; }
    [[nodiscard]] bool dropped() const { return open && *holder == 0; }
  };

  void free_next_bank(const Launch& launch);
  void resume(Call& call, Phase phase, const Launch& launch);

  Backend& backend_;
  std::array<Call, kMaxHooks> calls_;
  Call* latest_ = nullptr;
  u64 serials_ = 0;
};

}  // namespace ferry
