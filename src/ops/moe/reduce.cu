#include "device/cuda/launch.cuh"
#include "device/cuda/sum.cuh"
#include "ops/moe/kernels.h"

namespace ferry::gpu {
namespace {

constexpr i32 kReduceThreads = 128;

// One block for each token.
template <class Format>
__global__ void __launch_bounds__(kReduceThreads) reduce_kernel(const __grid_constant__ ReduceJob job) {
  auto& sum = in_shared_memory<RowSum>();
  pdl_wait();
  const auto token = static_cast<i32>(blockIdx.x);
  if (const i32 slot = this_thread(); slot < kWarpLanes) {
    const Addend addend = slot < job.topk ? job.addend(token, slot) : Addend{};
    const u32 present = __ballot_sync(kAllLanes, static_cast<i32>(addend.data != nullptr));
    if (addend.data != nullptr) sum.addends[count_bits_below(present, slot)] = addend;
    if (slot == 0) {
      sum.out = job.out.row(token);
      sum.count = __popc(present);
      sum.columns = job.columns;
    }
  }
  __syncthreads();
  sum_rows<Format>(this_block(), sum, CachePolicy::of(L2Policy::kEvictFirst));
}

}  // namespace

void launch(const ReduceJob& job, const TunedConfig& config) {
  auto* kernel = for_dtype(job.dtype, kKernel<reduce_kernel<BFloat16>>, kKernel<reduce_kernel<Float16>>,
                           kKernel<reduce_kernel<Float32>>);
  if (job.tokens > 0) launch_kernel(kernel, config, job.tokens, kReduceThreads, 0, job);
}

}  // namespace ferry::gpu
