#pragma once

#include <memory>

#include "exchange/hooks.h"
#include "exchange/membership.h"
#include "exchange/watchdog.h"
#include "window/arena.h"

namespace ferry {

// An open exchange as one rank holds it: its resources, and the rules by which a call starts and fails.
class Endpoint {
 public:
  Endpoint(const Group& group, const ExchangeOptions& options);

  // Runs one collective call. An error that an earlier call met is thrown first, in place of this call.
  void call(const char* name, const Launch& launch, FunctionRef<void()> body);

  // Inside `call`: runs checks and allocations. If they throw, the peers are told before this rank is.
  void prepare(const Launch& launch, FunctionRef<void()> work);

  // Inside `call`: takes the place of the step that the peers expect.
  void refuse(const std::string& reason, const Launch& launch);

  // Inside `call`: waits for the count step that has this serial number.
  const Board& await_count(u64 serial, const Launch& launch);

  void receive(const Hook& hook, const Launch& launch);
  void check(void* stream);

  // Waits until no kernel uses the windows, and throws an error that has not been thrown yet.
  void finish_queued_calls();

  [[nodiscard]] u64 next_count_serial() { return ++counts_awaited_; }
  [[nodiscard]] const Self& self() const { return member_.self; }
  [[nodiscard]] Backend& backend() const { return *member_.backend; }
  [[nodiscard]] OpenHooks& hooks() { return hooks_; }
  [[nodiscard]] Arena& arena() const { return *arena_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] u64 identity() const { return identity_; }
  [[nodiscard]] i32 num_experts() const { return num_experts_; }
  [[nodiscard]] i64 window_bytes() const { return member_.window_bytes; }
  [[nodiscard]] const PlacementTable& placement() const { return *member_.placement; }
  [[nodiscard]] i32 local_experts_of(i32 experts) const {
    return placement_of(experts, placement()).experts_on(self().rank);
  }
  [[nodiscard]] Counters counters() const;

  // The table covers the exchange's own experts. A call with another number of them deals consecutive blocks.
  [[nodiscard]] Placement placement_of(i32 experts, const PlacementTable& table) const {
    return {experts == num_experts_ ? &table : nullptr, experts, self().ranks};
  }

 private:
  void throw_own_failure(const Launch& launch);
  void check_for_interrupt();
  void throw_failure(std::optional<void*> stream);
  [[nodiscard]] Outcome failure() const;
  [[nodiscard]] Board& board() const { return *member_.boards[member_.self.rank]; }

  InterruptCheck interrupt_check_;
  Membership member_;
  Watchdog watchdog_;
  OpenHooks hooks_;
  std::shared_ptr<Arena> arena_;
  Device device_;
  u64 identity_;
  i32 num_experts_;
  const char* call_name_ = "";
  u64 counts_awaited_ = 0;
  i32 refusals_ = 0;
  bool broken_ = false;  // an error that ends the exchange has been thrown
};

}  // namespace ferry
