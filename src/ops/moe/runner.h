#pragma once

#include "comm/membership/membership.h"
#include "ops/moe/compat/route_check_jobs.h"
#include "ops/moe/compat/survey.h"

namespace ferry {

// Runs MoE steps on one kind of device.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  virtual void enter(const Membership& /*member*/) {}

  // Calls that need no peer. By default they run on the host.
  virtual void run_alone(const SurveyJob& job, const Launch& /*launch*/) {
    SurveyCounts counts;  // NOLINT(cppcoreguidelines-pro-type-member-init): the survey clears what it uses
    survey({}, job, counts);
  }
  virtual void run_alone(const ListingJob& job, const Launch& /*launch*/) { list_experts({}, job); }
  virtual void run_alone(const ReduceJob& job, const Launch& launch);

  // Only inside `Backend::call`.
  virtual void run(const SlotDispatchStep& step, const Launch& launch) = 0;
  virtual void run(const CountStep& step, const Launch& launch) = 0;
  virtual void run(const IndexStep& step, const Launch& launch) = 0;
  virtual void run(const DispatchStep& step, const Launch& launch) = 0;
  virtual void run(const CombineStep& step, const Launch& launch) = 0;
  virtual void run(const ShrinkStep& step, const Launch& launch) = 0;
  virtual void run(const ChecksumJob& job, const Launch& launch) = 0;
  virtual void run(const ArrivalsJob& job, const Launch& launch) = 0;
};

// The backend must be of that kind.
std::unique_ptr<Runner> make_cpu_runner(Backend& backend);
std::unique_ptr<Runner> make_cuda_runner(Backend& backend);

}  // namespace ferry
