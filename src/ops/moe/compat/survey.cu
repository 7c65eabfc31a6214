#include "device/cuda/launch.cuh"
#include "device/cuda/warp.cuh"
#include "ops/moe/kernels.h"

namespace ferry::gpu {
namespace {

constexpr i32 kThreads = 1024;

__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ SurveyJob job) {
  const auto start_of = [&](u32 block) { return static_cast<i32>(i64{job.tokens} * block / gridDim.x); };
  pdl_wait();
  survey(this_block(), job, in_shared_memory<SurveyCounts>(), start_of(blockIdx.x), start_of(blockIdx.x + 1));
}

__global__ void __launch_bounds__(kThreads) listing_kernel(const __grid_constant__ ListingJob job) {
  pdl_wait();
  list_experts(BlockGroup::whole_grid().threads(), job);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) route_check_kernel(const __grid_constant__ Job job) {
  pdl_wait();
  pdl_launch_dependents();
  check_route(BlockGroup::whole_grid().threads(), job);
}

template <class Job>
void launch_route_check(const Job& job, i32 threads, const TunedConfig& config) {
  const i32 blocks = min(config.sms, max(1, ceil_div(threads, kThreads)));
  launch_kernel(kKernel<route_check_kernel<Job>>, config, blocks, kThreads, 0, job);
}

}  // namespace

void launch(const SurveyJob& job, const TunedConfig& config) {
  // Several blocks need a launch before them, with no tokens, to clear the totals. Only many tokens repay
  // that.
  constexpr i32 kBlockTokens = 256;
  const i32 blocks = job.tokens <= kThreads ? 1 : min(config.sms, job.tokens / kBlockTokens);
  if (blocks > 1) {
    SurveyJob clearing = job;
    clearing.tokens = 0;
    launch_kernel(kKernel<survey_kernel>, config, 1, kThreads, 0, clearing);
  }
  launch_kernel(kKernel<survey_kernel>, config, blocks, kThreads, 0, job);
}

void launch(const ListingJob& job, const TunedConfig& config) {
  launch_kernel(kKernel<listing_kernel>, config, config.sms, kThreads, 0, job);
}

void launch(const ChecksumJob& job, const TunedConfig& config) {
  launch_route_check(job, job.items() * kWarpLanes, config);
}

void launch(const ArrivalsJob& job, const TunedConfig& config) {
  launch_route_check(job, job.table_rows, config);
}

}  // namespace ferry::gpu
