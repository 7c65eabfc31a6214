#pragma once

#include <memory>

#include "comm/health/recorder.h"
#include "comm/health/watchdog.h"
#include "comm/hooks.h"
#include "comm/membership/membership.h"
#include "comm/membership/regroup.h"

namespace ferry {

// An open exchange as one rank holds it: its resources, and the rules by which a call starts and fails.
class Communicator {
 public:
  Communicator(const Group& group, const ExchangeOptions& options);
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
  void run(const EmptyStep& step, const Launch& launch) const;

  // Inside `call`: waits for the count step that has this serial number.
  const ControlBlock& await_count(u64 serial, const Launch& launch);

  void receive(const Hook& hook, const Launch& launch);
  void check(void* stream);
  void place(const Seats& placement, void* stream);

  // Waits until no kernel uses the windows and all rows have arrived, and throws an error that has not been
  // thrown yet.
  void finish_queued_calls();

  // Ends the call in progress, and takes this rank out of the exchange.
  void give_up(const char* reason);

  // In carrying_on.cc.
  void mask(const std::vector<i64>& ranks, void* stream);
  std::vector<int> admit(void* stream);
  [[nodiscard]] std::vector<int> masked() const;

  // In shrinking.cc.
  void mark_left_out(const Tensor& status, const Launch& launch);
  std::vector<int> left_out(void* stream);
  void take_back(const std::vector<i64>& ranks, Position position, void* stream);

  [[nodiscard]] u64 next_count_serial() { return ++counts_awaited_; }
  [[nodiscard]] const DeviceComm& comm() const { return member_.comm; }
  [[nodiscard]] Backend& backend() const { return *member_.backend; }
  [[nodiscard]] OpenHooks& hooks() { return hooks_; }
  [[nodiscard]] const Arena& arena() const { return *member_.arena; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] u64 identity() const { return identity_; }
  [[nodiscard]] i64 window_bytes() const { return member_.window_bytes; }
  [[nodiscard]] bool runs_across_nodes() const { return member_.runs_across_nodes(); }
  [[nodiscard]] NetworkReport network() const;
  [[nodiscard]] const Ticket& ticket() const { return member_.ticket; }
  [[nodiscard]] std::shared_ptr<const Seats> seats() const { return member_.seats.current(); }
  [[nodiscard]] std::shared_ptr<const SharedSeats> shared_seats() const { return member_.seats.shared(); }
  [[nodiscard]] i32 num_seats() const { return num_seats_; }
  [[nodiscard]] i32 local_experts_of(i32 seats) const {
    return seats == num_seats_ ? own_seats_ : placement_of(seats).experts_on(comm().rank);
  }
  [[nodiscard]] Counters counters();
  [[nodiscard]] std::shared_ptr<void> take_from_arena(i64 bytes);
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

  // What a route counts as its experts. Throws `InvalidValue`.
  [[nodiscard]] i32 seats_for(std::optional<i64> experts) const;

  // For steps. The table covers the exchange's own seats. Another number of them is dealt in consecutive
  // blocks.
  [[nodiscard]] Placement placement_of(i32 seats) const {
    const PlacementTable& table = comm().window().head().tables.placement;
    const bool own = seats == num_seats_;
    return {own ? &table : nullptr, seats, comm().ranks, own ? seats - num_experts_ : 0, &table.masked[0]};
  }

 private:
  void throw_own_failure(const Launch& launch);
  void check_for_interrupt();
  void throw_failure(void* stream);
  [[noreturn]] void throw_agreed_failure();
  void settle_hooks(void* stream);
  std::shared_ptr<std::byte> retained_window();
  [[nodiscard]] Outcome failure() const;
  [[nodiscard]] bool has_halted() const { return failure() >= Outcome::kAborted || watchdog_->halted(); }
  [[nodiscard]] ControlBlock& control_block() const { return member_.own_control_block(); }

  // In carrying_on.cc.
  [[noreturn]] void throw_halt(void* stream);
  [[nodiscard]] std::exception_ptr error_for(const Cause& cause, bool carried_on) const;
  void refuse_capture(void* stream) const;
  void meet_at_rest(const Signature& signature, void* stream, FunctionRef<void()> checks);
  void drain_all(void* stream) const;
  void reconfigure();
  void enter(Generation next);

  // In shrinking.cc.
  void require_shrink() const;
  [[nodiscard]] bool is_left_out();
  void leave_out(const std::vector<int>& ranks, void* stream);
  bool members_come_to_regroup();
  void await_return_of(std::vector<int> ranks);
  void rejoin();

  InterruptCheck interrupt_check_;
  Membership member_;
  mutable std::mutex members_mutex_;  // held to change who they are, and by other threads to read that
  std::unique_ptr<Watchdog> watchdog_;
  OpenHooks hooks_;
  Unanswered unanswered_;
  std::shared_ptr<std::byte> retained_window_;
  Device device_;
  u64 identity_;
  i32 num_experts_;
  i32 num_seats_;
  i32 own_seats_;
  bool masks_lost_ranks_;
  const char* call_name_ = "";
  u64 counts_awaited_ = 0;
  i64 refusals_ = 0;
  bool told_of_halt_ = false;
  bool own_fault_ = false;  // the rank gave up because it was interrupted or closed
};

}  // namespace ferry
