#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/throughput/combine.cuh"

namespace ferry::gpu {
namespace {

struct RingCombineState {
  StepShared context;
  RingCombineShared rings;
};

template <class Format, Extras kExtras>
__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    ring_combine_kernel(const __grid_constant__ CombineStep step, const __grid_constant__ Tuning tuning,
                        const CombineRoles roles) {
  auto& shared = in_shared_memory<RingCombineState>();
  extern __shared__ __align__(128) std::byte buffers[];
  const StepContext context(step.comm, shared.context, static_cast<i32>(gridDim.x));
  pdl_wait();
  if (context.begin([&] { return header_of(step, *step.route.head, 0); })) {
    combine_through_rings<Format, kExtras>(step, tuning, roles, context, shared.rings, buffers);
  }
  if (context.leave(Wrote::kOnlyRows)) finish_combine(step, context);
}

// Across nodes one kernel has all extras, to save on compiling.
template <Extras kExtras, class Format = BFloat16>
auto* kernel_with() {
  return kKernel<ring_combine_kernel<Format, kAcrossNodes ? Extras::kAll : kExtras>>;
}

template <Extras kExtras>
auto* kernel_with(DType dtype) {
  return for_dtype(dtype, kernel_with<kExtras>(), kernel_with<kExtras, Float16>(),
                   kernel_with<kExtras, Float32>());
}

// Extras are usual only with bfloat16.
auto* kernel_for(DType dtype, Extras extras) {
  if (dtype == DType::kBFloat16) {
    if (extras == Extras::kSideByRank) return kernel_with<Extras::kSideByRank>();
    if (extras == Extras::kSideByExpert) return kernel_with<Extras::kSideByExpert>();
    if (extras == Extras::kSideBySlot) return kernel_with<Extras::kSideBySlot>();
  }
  return extras == Extras::kNone ? kernel_with<Extras::kNone>(dtype) : kernel_with<Extras::kAll>(dtype);
}

}  // namespace

template <>
void Kernels<kAcrossNodes>::launch_in_rings(const CombineStep& step, const TunedConfig& config) {
  constexpr i32 kManyTerms = 4;
  const Tuning tuning =
      min(step.route.topk, step.comm.ranks) < kManyTerms
          ? config.tuning
          : config.tuning.for_narrow_rows(step.format.panel(0).value_bytes, config.sms, step.side.width != 0);
  const auto roles = CombineRoles::deal(step, tuning, kMoverWarps - kForwardRequestWarps,
                                        dynamic_shared_bytes<RingCombineState>(config.shared_bytes));
  launch_kernel(kernel_for(moe_signature(step.header).dtype, extras_of(step)), config, config.sms,
                kMoverWarps * kWarpLanes, roles.senders * step.ring.slot_bytes, step, tuning, roles);
}

}  // namespace ferry::gpu
