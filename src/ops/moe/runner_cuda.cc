#include "comm/cuda/backend.h"
#include "ops/moe/kernels.h"
#include "ops/moe/runner.h"

namespace ferry {
namespace gpu {
namespace {

class CudaRunner final : public Runner {
 public:
  explicit CudaRunner(CudaBackend& backend) : backend_(backend) {}

  void run(AnyStep step, const Launch& where) override {
    std::visit([&](const auto* each) { enqueue(fitted(*each), config_for(where)); }, step);
  }

  void run_alone(const LocalJob& job, const Launch& where) override {
    backend_.call(where, [&] {
      backend_.follow_allocations(where);
      std::visit([&](const auto& each) { launch(each, config_for(where)); }, job);
    });
  }

 private:
  [[nodiscard]] TunedConfig config_for(const Launch& where) const {
    const LaunchConfig config = backend_.config_for(where);
    return {config, Tuning::for_sms(config.sms, config.bulk)};
  }

  template <class Step>
  static const Step& fitted(const Step& step) {
    return step;  // NOLINT(bugprone-return-const-ref-from-parameter): used at once, and large to copy
  }
  [[nodiscard]] CombineStep fitted(CombineStep step) const {
    if (!backend_.runs_across_nodes() && !step.route.sums_on_each_rank())
      step.ring = part_for_l2(step.ring, step.comm.layout.ring_bytes);
    return step;
  }

  void enqueue(const auto& step, const TunedConfig& config) {
    if constexpr (requires { suits_fast(step, config); }) {
      // Both come with the code for sm_90, which the fast kernels need.
      const bool has_fast = config.bulk && config.has_dependent_launch;
      if (has_fast && !backend_.runs_across_nodes() && suits_fast(step, config))
        return launch_fast(step, config);
    }
    if constexpr (requires { launch(step, config); }) {
      launch(step, config);
    } else {
      backend_.needs_network_kernels() ? Kernels<true>::launch(step, config)
                                       : Kernels<false>::launch(step, config);
    }
  }

  CudaBackend& backend_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Runner> make_cuda_runner(Backend& backend) {
  return std::make_unique<gpu::CudaRunner>(dynamic_cast<gpu::CudaBackend&>(backend));
}

}  // namespace ferry
