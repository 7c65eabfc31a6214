#include "comm/cuda/backend.h"
#include "memory/cuda_driver.h"
#include "ops/moe/kernels.h"
#include "ops/moe/runner.h"

namespace ferry {
namespace gpu {
namespace {

class CudaRunner final : public Runner {
 public:
  explicit CudaRunner(CudaBackend& backend) : backend_(backend) {
    for (auto* load : {Kernels<false>::load, Kernels<true>::load, load_fast_kernels, load_survey_kernels,
                       load_reduce_kernels})
      backend.load(load);
  }

  void run(const SlotDispatchStep& step, const Launch& launch) override { enqueue(step, launch); }
  void run(const CountStep& step, const Launch& launch) override { enqueue(step, launch); }
  void run(const IndexStep& step, const Launch& launch) override { enqueue(step, launch); }
  void run(const DispatchStep& step, const Launch& launch) override { enqueue(step, launch); }
  void run(const ShrinkStep& step, const Launch& launch) override { enqueue(step, launch); }
  void run(const ChecksumJob& job, const Launch& launch) override { enqueue_job(job, launch); }
  void run(const ArrivalsJob& job, const Launch& launch) override { enqueue_job(job, launch); }
  void run_alone(const SurveyJob& job, const Launch& launch) override { enqueue_alone(job, launch); }
  void run_alone(const ListingJob& job, const Launch& launch) override { enqueue_alone(job, launch); }
  void run_alone(const ReduceJob& job, const Launch& launch) override { enqueue_alone(job, launch); }

  void run(const CombineStep& step, const Launch& launch) override {
    CombineStep sized = step;
    if (!backend_.runs_across_nodes() && !step.route.sums_on_each_rank())
      sized.ring = part_for_l2(step.ring, step.comm.layout.ring_bytes);
    enqueue(sized, launch);
  }

 private:
  [[nodiscard]] TunedConfig config_for(const Launch& where) const {
    const LaunchConfig config = backend_.config_for(where);
    return {config, Tuning::for_sms(config.sms, config.bulk)};
  }

  template <class Step>
  void enqueue(const Step& step, const Launch& where) {
    const TunedConfig config = config_for(where);
    cudaStream_t stream = as_stream(where.stream);
    if constexpr (requires { suits_fast(step, config); }) {
      // Both come with the code for sm_90, which the fast kernels need.
      const bool has_fast = config.bulk && config.has_dependent_launch;
      if (has_fast && !backend_.runs_across_nodes() && suits_fast(step, config))
        return check_cuda(launch_fast(step, config, stream), "launch a kernel");
    }
    check_cuda(backend_.needs_network_kernels() ? Kernels<true>::launch(step, config, stream)
                                                : Kernels<false>::launch(step, config, stream),
               "launch a kernel");
  }

  template <class Job>
  void enqueue_job(const Job& job, const Launch& where) {
    check_cuda(launch(job, config_for(where), as_stream(where.stream)), "launch a kernel");
  }

  template <class Job>
  void enqueue_alone(const Job& job, const Launch& where) {
    backend_.call(where, [&] {
      backend_.follow_allocations(where);
      enqueue_job(job, where);
    });
  }

  CudaBackend& backend_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Runner> make_cuda_runner(Backend& backend) {
  return std::make_unique<gpu::CudaRunner>(dynamic_cast<gpu::CudaBackend&>(backend));
}

}  // namespace ferry
