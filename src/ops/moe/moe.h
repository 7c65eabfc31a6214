#pragma once

#include <array>
#include <variant>

#include "comm/communicator.h"
#include "ops/moe/plan/seats.h"
#include "ops/moe/runner.h"

namespace ferry {

// The MoE operations on a communicator of their own: the placement of the experts, and what runs the steps.
class Moe final : public Operation {
 public:
  Moe(const Group& group, const ExchangeOptions& options);

  [[nodiscard]] Communicator& communicator() { return communicator_; }
  [[nodiscard]] const Communicator& communicator() const { return communicator_; }
  [[nodiscard]] const DeviceComm& comm() const { return communicator_.comm(); }
  [[nodiscard]] Runner& runner() const { return *runner_; }
  [[nodiscard]] u64 identity() const { return identity_; }
  [[nodiscard]] std::shared_ptr<const SharedSeats> shared_seats() const { return seats_.shared(); }
  [[nodiscard]] i32 num_seats() const { return num_seats_; }
  [[nodiscard]] i32 local_experts_of(const Route& route) const {
    return is_placed(route) ? own_seats_ : placement_of(route).experts_on(comm().rank);
  }

  // Whether the route follows this exchange's placement. Any other deals its experts in consecutive blocks.
  [[nodiscard]] bool is_placed(const Route& route) const {
    return !route.in_blocks && route.num_experts == num_seats_;
  }
  [[nodiscard]] bool is_placed(const Routing& routing) const {
    return !routing.extras.in_blocks &&
           routing.num_experts.value_or(options_.num_experts) == options_.num_experts;
  }

  [[nodiscard]] Placement placement_of(const Route& route) const {
    const PlacementTable& table = moe_state(comm()).placement;
    const bool own = is_placed(route);
    return {own ? &table : nullptr, route.num_experts, comm().ranks,
            own ? num_seats_ - static_cast<i32>(options_.num_experts) : 0, &table.masked[0]};
  }

  // Null for experts other than the exchange's own.
  [[nodiscard]] i64* expert_load_for(const Route& route) const {
    return is_placed(route) ? &moe_state(comm()).expert_load[0] : nullptr;
  }

  void place(const Seats& placement, void* stream);
  [[nodiscard]] Counters counters();

  // These are for inside `Communicator::call`. The second waits for the count step with that serial number.
  [[nodiscard]] u64 next_count_serial() { return ++counts_awaited_; }
  const MoeResults& await_count(u64 serial, const Launch& launch);

  // A kernel that cannot be launched has taken no step, so a refusal takes its place.
  void queue(const Launch& launch, FunctionRef<void()> launch_kernels) {
    if (communicator_.backend().runs_on_host()) return launch_kernels();
    communicator_.prepare(launch, launch_kernels);
  }

  template <class Step>
  void run_in_slots(Step step, const Launch& launch) {
    communicator_.hooks().run(launch, [&](Part part) {
      step.part = part;
      runner_->run(&step, launch);
      if (part.phase == Phase::kSend) hooked_steps_.at(part.hook) = step;
    });
  }

  Requirements requirements(int ranks) override;
  void start(Backend& backend) override;
  [[nodiscard]] SharedState shared_state() const override;
  void init_window(const Membership& member, const Generation& next) const override;
  void enter(const Membership& member, u64 state_version) override;
  void resume(Part part, const Launch& launch) override;
  void run_shrink(const ShrinkStep& step, const Launch& launch) override { runner_->run(&step, launch); }

  // In checks/errors.cc.
  [[nodiscard]] Fields fields_of(const Signature& opaque) const override;
  [[nodiscard]] std::string describe_fault(const Header& header) const override;
  void throw_if_overflowed(const Membership& member, const std::string& call) const override;

 private:
  ExchangeOptions options_;
  u64 identity_;
  int rank_;
  int group_size_;
  SeatPlan seats_;
  i32 num_seats_ = 0;
  i32 own_seats_ = 0;
  u64 counts_awaited_ = 0;
  std::unique_ptr<Runner> runner_;
  std::array<std::variant<SlotDispatchStep, CombineStep>, kMaxHooks> hooked_steps_;
  Communicator communicator_;  // last, because creating it calls the methods above
};

}  // namespace ferry
