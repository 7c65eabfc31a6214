#pragma once

#include <array>

#include "comm/operation.h"

namespace ferry {

struct Hook::State {
  u32 exchange = 0;
  u32 serial = 0;
  bool was_called = false;
  std::exception_ptr error;  // of its call, once that has been thrown
};

// The hooked calls that have sent and not yet received, and what must be queued for them before other steps.
class OpenHooks {
 public:
  OpenHooks(Operation& operation, Backend& backend, const DeviceComm& comm);

  // These throw `InvalidValue`, and queue nothing.
  void check_capture();
  void check_room() const;
  void check_hook(const Hook& hook) const;

  // Before any step, and before the host looks for errors: the ranks must know whether the last call failed.
  void settle(const Launch& launch);
  [[nodiscard]] bool need_settling() const;
  [[nodiscard]] bool any_open() const { return calls_[0].wanted() || calls_[1].wanted(); }

  // Has `run_part` run a step that may use the slots, or only its send if the launch has a hook. The
  // operation then keeps the step for `Operation::resume`.
  void run(const Launch& launch, FunctionRef<void(Part)> run_part);

  // Until this, the latest call counts as dropped, so one that throws leaves nothing to receive.
  void hand_out(Hook& hook);

  // Queues nothing if the call has been received already. Throws the call's error if that has been thrown
  // before, and otherwise lets `throw_failure` look for one.
  void receive(const Hook& hook, const Launch& launch, FunctionRef<void()> throw_failure);

  // Receives every call before its hook asks for that.
  void receive_all(const Launch& launch);

  // Inside a call: the same, for the calls of a capture too.
  void empty_banks(const Launch& launch);

  // Has the hooks that are yet to be called throw `error`: all, or those of the calls after the one with
  // the serial number `agreed`.
  void fail(const std::exception_ptr& error, std::optional<u32> agreed = std::nullopt);

  // Whether the hook's call was made after the one with this serial number.
  [[nodiscard]] static bool comes_after(const Hook& hook, u32 serial);

 private:
  struct Call {
    Part part;
    std::shared_ptr<Hook::State> hook;  // while it is open; `states_` and its `Hook` are the other owners
    bool open = false;
    bool settled = false;
    bool overtaken = false;  // a later message may have taken the other bank, so the next may need this one's
    bool captured = false;

    [[nodiscard]] bool wanted() const { return open && hook.use_count() > 2; }
    [[nodiscard]] bool dropped() const { return open && !wanted(); }
  };

  [[nodiscard]] u32 next_serial() { return ++serials_ == 0 ? ++serials_ : serials_; }
  void free_next_bank(const Launch& launch);
  void resume(Call& call, Phase phase, const Launch& launch);

  Operation& operation_;
  Backend& backend_;
  const DeviceComm& comm_;
  std::array<Call, kMaxHooks> calls_;
  Call* latest_ = nullptr;
  std::vector<std::shared_ptr<Hook::State>> states_;  // used again once they have no other owner
  u32 serials_ = 0;
};

}  // namespace ferry
