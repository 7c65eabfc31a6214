#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/throughput/combine.cuh"

namespace ferry::gpu {
namespace {

struct RingCombineState {
  StepShared context;
  RingCombineShared rings;
};

template <class Format, bool kUsual = false>
__global__ void __launch_bounds__(kMoverWarps* kWarpLanes, 1)
    ring_combine_kernel(const __grid_constant__ CombineStep step, const __grid_constant__ Tuning tuning,
                        const __grid_constant__ CombineRoles roles) {
  auto& shared = *kept_address(&in_shared_memory<RingCombineState>());
  extern __shared__ __align__(128) std::byte buffers[];
  const StepContext context(step.comm, shared.context, static_cast<i32>(gridDim.x));
  pdl_wait();
  if (context.begin([&] { return header_of(step, *step.route.head, 0); }))
    combine_through_rings<Format, kUsual>(step, tuning, roles, context, shared.rings, kept_address(buffers));
  if (context.leave(Wrote::kOnlyRows)) finish_combine(step, context);
}

// The usual call has a kernel with no code for the other cases. With that code, although it is skipped, 16
// SMs gain little over 8 when ranks fill an H100; instruction fetches are the likely cause. It also costs
// registers. After changing a combine, check for spills with `-Xptxas -v`.
bool is_usual(const CombineStep& step, const TunedConfig& config, const CombineRoles& roles) {
  const RowFormat& format = step.format;
  return config.has_bulk_copy() && format.panels == 1 &&
         format.whole().value_bytes <= roles.sums.stage_bytes() && step.num_biases == 0 && !step.widens &&
         step.node_ranks == 0 && step.in.has_vector_rows(format.hidden, format.element_bytes) &&
         step.out.has_vector_rows(format.hidden, format.element_bytes);
}

auto* kernel_for(const CombineStep& step, const TunedConfig& config, const CombineRoles& roles) {
  const DType dtype = moe_signature(step.header).dtype;
  if (!kAcrossNodes && dtype == DType::kBFloat16 && is_usual(step, config, roles))
    return kKernel<ring_combine_kernel<BFloat16, !kAcrossNodes>>;
  return for_dtype(dtype, kKernel<ring_combine_kernel<BFloat16>>, kKernel<ring_combine_kernel<Float16>>,
                   kKernel<ring_combine_kernel<Float32>>);
}

}  // namespace

template <>
void Kernels<kAcrossNodes>::launch_in_rings(const CombineStep& step, const TunedConfig& config) {
  CombineStep sized = step;
  sized.header.exposure = Tuning::if_aligned(step.header.exposure);
  const auto roles = CombineRoles::deal(sized, config, kMoverWarps - kForwardRequestWarps,
                                        dynamic_shared_bytes<RingCombineState>(config.shared_bytes));
  launch_kernel(kernel_for(sized, config, roles), config, config.sms, kMoverWarps * kWarpLanes,
                roles.buffer_bytes(), sized, config.tuning, roles);
}

}  // namespace ferry::gpu
