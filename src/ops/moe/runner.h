#pragma once

#include <variant>

#include "comm/membership/membership.h"
#include "ops/moe/compat/route_check_jobs.h"
#include "ops/moe/compat/survey.h"
#include "ops/moe/source/steps.h"

namespace ferry {

using AnyStep = std::variant<const SlotDispatchStep*, const CountStep*, const IndexStep*, const DispatchStep*,
                             const CombineStep*, const ShrinkStep*, const ChecksumJob*, const ArrivalsJob*,
                             const SourceDispatchStep*, const StagingJob*, const SourceCombineStep*>;
using LocalJob = std::variant<SurveyJob, ListingJob, ReduceJob>;  // a call that needs no peer

// Runs MoE steps on one kind of device.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  virtual void enter(const Membership& /*member*/) {}
  virtual void run(AnyStep step, const Launch& launch) = 0;           // only inside `Backend::call`
  virtual void run_alone(const LocalJob& job, const Launch& launch);  // by default on the host
};

// The backend must be of that kind.
std::unique_ptr<Runner> make_cpu_runner(Backend& backend);
std::unique_ptr<Runner> make_cuda_runner(Backend& backend);

}  // namespace ferry
