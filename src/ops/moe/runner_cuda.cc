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
    std::visit([&](const auto* each) { enqueue(*each, widened(config_for(where), *each)); }, step);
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
    return {config, {.bulk = config.bulk}};
  }

  // A step through the slots is short, and seldom overlapped, so it takes the SMs that make it quicker. The
  // writer of ready signals needs them itself.
  template <class Step>
  [[nodiscard]] TunedConfig widened(TunedConfig config, const Step& step) const {
    if (backend_.runs_across_nodes()) return config;
    if constexpr (std::is_same_v<Step, SlotDispatchStep>) {
      config.sms = config.sms_to_decode(step.rows.route.tokens);
    } else if constexpr (std::is_same_v<Step, SourceDispatchStep> || std::is_same_v<Step, StagingJob> ||
                         std::is_same_v<Step, SourceCombineStep>) {
      config.sms =
          max(config.sms, config.decoding_sms);  // they know their work, and take no more than it needs
    } else if constexpr (std::is_same_v<Step, CombineStep>) {
      if (step.slot_use != SlotUse::kNever && step.ready_flags.signals.data == nullptr)
        config.sms = config.sms_to_decode(step.route.tokens);
    }
    return config;
  }

  void enqueue(const auto& step, const TunedConfig& config) {
    if constexpr (requires { suits_fast(step, config); }) {
      if (config.has_bulk_copy() && !backend_.runs_across_nodes() && suits_fast(step, config))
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
