#include "comm/cpu/backend.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/runner.h"

namespace ferry {
namespace cpu {
namespace {

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(const CpuBackend& backend) : tools_{backend.waiting()} {}

  void enter(const Membership& member) override {
    const bool stages = tools_.waiting.net != nullptr;
    tools_.staged_metadata.resize(stages ? member.comm.ranks * member.comm.layout.slots.metadata_bytes : 0);
  }

  void run(const CountStep& step, const Launch& /*launch*/) override { count(step, tools_); }
  void run(const IndexStep& step, const Launch& /*launch*/) override { index(step, tools_); }
  void run(const DispatchStep& step, const Launch& /*launch*/) override {
    dispatch_through_rings(step, tools_);
  }
  void run(const SlotDispatchStep& step, const Launch& /*launch*/) override {
    dispatch_through_slots(step, tools_);
  }

  void run(const CombineStep& step, const Launch& /*launch*/) override {
    if (step.slot_use == SlotUse::kAlways || step.in_slots(*step.route.head))
      return combine_through_slots(step, tools_);
    combine_through_rings(step, tools_);
  }

  void run(const ShrinkStep& step, const Launch& /*launch*/) override {
    StepContext(step.comm, tools_.waiting, {.signature = {.opcode = Opcode::kShrink}}, step.part)
        .take(step, [&](i32 peer) { forget_experts_of(step.comm, peer); });
  }

  void run(const ChecksumJob& job, const Launch& /*launch*/) override { check_route({}, job); }
  void run(const ArrivalsJob& job, const Launch& /*launch*/) override { check_route({}, job); }

 private:
  Tools tools_;
};

}  // namespace
}  // namespace cpu

void Runner::run_alone(const ReduceJob& job, const Launch& /*launch*/) {
  const cpu::IeeeArithmetic ieee;
  const cpu::RowWriter& writer = cpu::RowMath::choose().cached;
  for (i32 token = 0; token < job.tokens; ++token) {
    std::array<Addend, kMaxTopk> addends{};
    std::size_t count = 0;
    for (i32 slot = 0; slot < job.topk; ++slot) {
      if (const Addend addend = job.addend(token, slot); addend.data != nullptr) addends.at(count++) = addend;
    }
    writer.sum(job.dtype, {addends.data(), count}, job.columns, job.out.row(token));
  }
}

std::unique_ptr<Runner> make_cpu_runner(Backend& backend) {
  return std::make_unique<cpu::CpuRunner>(dynamic_cast<cpu::CpuBackend&>(backend));
}

}  // namespace ferry
