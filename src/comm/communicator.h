#pragma once

#include <memory>

#include "comm/health/recorder.h"
#include "comm/health/watchdog.h"
#include "comm/hooks.h"
#include "comm/membership/membership.h"
#include "comm/membership/regroup.h"

namespace ferry {

// One rank's membership, windows and health, and the rules by which a call starts and fails. What its steps
// move is the business of the `Operation`, which must outlive it.
class Communicator {
 public:
  // Collective.
  Communicator(const Group& group, const CommOptions& options, Operation& operation);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Tells the peers that this rank has left.
  ~Communicator();

  // Around each of the methods that can wait or throw.
  void record(const CallFacts& facts, FunctionRef<void()> work);

  // Runs one collective call. An error that an earlier call met is thrown first, in place of this call.
  void call(const Launch& launch, FunctionRef<void()> body);

  // Inside `call`: runs checks and allocations. If they throw, the peers are told before this rank is.
  void prepare(const Launch& launch, FunctionRef<void()> work);

  // Inside `call`: takes the place of the step that the peers expect.
  void refuse(const std::string& reason, const Launch& launch);

  // Inside `call`.
  void run(const BarrierStep& step, const Launch& launch) const;

  // Inside `call`: waits until a queued step has made `ready` true. Throws if a step has failed.
  void wait_for(FunctionRef<bool()> ready, const Launch& launch);

  // A whole call. It finds ranks that make another, and leaves no step of any rank in progress.
  void barrier_at_rest(const Signature& signature, void* stream, FunctionRef<void()> checks);

  void receive(const Hook& hook, const Launch& launch);
  void check(void* stream);

  // Waits until no kernel uses the windows and all rows have arrived, and throws an error that has not been
  // thrown yet.
  void finish_queued_calls();

  // Ends the call in progress, and takes this rank out of the exchange.
  void give_up(const char* reason);

  // In membership/recovery.cc.
  void mask(const std::vector<i64>& ranks, void* stream);
  std::vector<int> admit(void* stream);
  [[nodiscard]] std::vector<int> masked() const;

  // In membership/sleep.cc.
  void sleep(void* stream);
  void wake(void* stream);
  [[nodiscard]] bool is_asleep() const;
  void check_awake() const;  // its error does not name the rank or the call

  // In membership/shrinking.cc.
  void mark_left_out(const Tensor& status, const Launch& launch);
  std::vector<int> left_out(void* stream);
  void take_back(const std::vector<i64>& ranks, Position position, void* stream);

  [[nodiscard]] const DeviceComm& comm() const { return member_.comm; }
  [[nodiscard]] Backend& backend() const { return *member_.backend; }
  [[nodiscard]] OpenHooks& hooks() { return hooks_; }
  [[nodiscard]] const Arena& arena() const { return *member_.arena; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] i64 window_bytes() const { return member_.window_bytes; }
  [[nodiscard]] bool runs_across_nodes() const { return member_.runs_across_nodes(); }
  [[nodiscard]] NetworkReport network() const;
  [[nodiscard]] double ping(int peer) const;
  [[nodiscard]] const Ticket& ticket() const { return member_.ticket; }
  [[nodiscard]] const Membership& membership() const { return member_; }
  // It keeps the window mapped.
  [[nodiscard]] Tensor view_of_window(void* data, DType dtype, std::initializer_list<i64> shape);
  [[nodiscard]] std::shared_ptr<void> take_from_arena(i64 bytes);
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

 private:
  void throw_own_failure(const Launch& launch);
  void check_for_interrupt();
  void check_alone(FunctionRef<void()> checks) const;
  void throw_failure(void* stream);
  [[noreturn]] void throw_agreed_failure();
  void settle_hooks(void* stream);
  std::shared_ptr<std::byte> retained_window();
  [[nodiscard]] Outcome failure() const;
  [[nodiscard]] bool has_halted() const { return failure() >= Outcome::kAborted || watchdog_->halted(); }
  [[nodiscard]] ControlBlock& control_block() const { return member_.own_control_block(); }

  // In membership/recovery.cc.
  [[noreturn]] void throw_halt(void* stream);
  [[nodiscard]] std::exception_ptr error_for(const Cause& cause, bool carried_on) const;
  void refuse_capture(void* stream) const;
  void drain_all(void* stream) const;
  void reconfigure(bool masks_late);
  void enter(Generation next);

  // In membership/sleep.cc.
  void require_awake() const {
    if (member_.is_asleep) check_alone([this] { check_awake(); });
  }
  void await_release_of_window();

  // In membership/shrinking.cc.
  void require_shrink() const;
  [[nodiscard]] bool is_left_out();
  void leave_out(const std::vector<int>& ranks, void* stream);
  bool members_come_to_regroup();
  void await_return_of(std::vector<int> ranks);
  void rejoin();

  InterruptCheck interrupt_check_;  // the caller's
  InterruptCheck while_waiting_ = [this] { check_for_interrupt(); };
  Membership member_;
  mutable std::mutex members_mutex_;  // held to change who they are, and by other threads to read that
  std::unique_ptr<Watchdog> watchdog_;
  OpenHooks hooks_;
  Unanswered unanswered_;
  std::shared_ptr<std::byte> retained_window_;
  Device device_;
  bool masks_lost_ranks_;
  const char* call_name_ = "Exchange";
  i64 refusals_ = 0;
  bool told_of_halt_ = false;
  bool own_fault_ = false;  // the rank gave up because it was interrupted or closed
};

}  // namespace ferry
