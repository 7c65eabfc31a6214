#include "comm/cpu/backend.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/runner.h"

namespace ferry {
namespace cpu {
namespace {

void take(const ChecksumJob& job, Tools& /*tools*/) { check_route({}, job); }
void take(const ArrivalsJob& job, Tools& /*tools*/) { check_route({}, job); }

void take(const CombineStep& step, Tools& tools) {
  const bool in_slots = step.slot_use == SlotUse::kAlways || step.in_slots(*step.route.head);
  (in_slots ? combine_through_slots : combine_through_rings)(step, tools);
}

void take(const ShrinkStep& step, Tools& tools) {
  StepContext(step.comm, tools.waiting, {.signature = {.opcode = Opcode::kShrink}}, step.part)
      .take(step, [&](i32 peer) { forget_experts_of(step.comm, peer); });
}

void run_job(const ListingJob& job) { list_experts({}, job); }

void run_job(const SurveyJob& job) {
  SurveyCounts counts;  // NOLINT(cppcoreguidelines-pro-type-member-init): the survey clears what it uses
  survey({}, job, counts, 0, job.tokens);
}

void run_job(const ReduceJob& job) {
  const IeeeArithmetic ieee;
  const RowWriter& writer = RowMath::choose().cached;
  for (i32 token = 0; token < job.tokens; ++token) {
    std::array<Addend, kMaxTopk> addends{};
    std::size_t count = 0;
    for (i32 slot = 0; slot < job.topk; ++slot) {
      if (const Addend addend = job.addend(token, slot); addend.data != nullptr) addends.at(count++) = addend;
    }
    writer.sum(job.dtype, {addends.data(), count}, job.columns, job.out.row(token));
  }
}

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(const CpuBackend& backend) : tools_{backend.waiting()} {}

  void enter(const Membership& member) override {
    const bool stages = tools_.waiting.net != nullptr;
    tools_.staged_metadata.resize(stages ? member.comm.ranks * member.comm.layout.slots.metadata_bytes : 0);
  }

  void run(AnyStep step, const Launch& /*launch*/) override {
    std::visit([&](const auto* each) { take(*each, tools_); }, step);
  }

 private:
  Tools tools_;
};

}  // namespace
}  // namespace cpu

void Runner::run_alone(const LocalJob& job, const Launch& /*launch*/) {
  std::visit([](const auto& each) { cpu::run_job(each); }, job);
}

std::unique_ptr<Runner> make_cpu_runner(Backend& backend) {
  return std::make_unique<cpu::CpuRunner>(dynamic_cast<cpu::CpuBackend&>(backend));
}

}  // namespace ferry
