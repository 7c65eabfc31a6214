#include "device/cuda/load_kernel.cuh"
#include "device/cuda/warp.cuh"
#include "ops/moe/kernels.h"

namespace ferry::gpu {
namespace {

constexpr i32 kThreads = 1024;

__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ SurveyJob job) {
  survey(this_block(), job, in_shared_memory<SurveyCounts>());
}

__global__ void __launch_bounds__(kThreads) listing_kernel(const __grid_constant__ ListingJob job) {
  list_experts(BlockGroup::whole_grid().threads(), job);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) route_check_kernel(const __grid_constant__ Job job) {
  pdl_wait();
  pdl_launch_dependents();
  check_route(BlockGroup::whole_grid().threads(), job);
}

template <class Job>
cudaError_t launch_route_check(const Job& job, i32 threads, const TunedConfig& config, cudaStream_t stream) {
  const i32 blocks = min(config.sms, max(1, ceil_div(threads, kThreads)));
  return launch_overlapped(route_check_kernel<Job>, config, blocks, kThreads, 0, stream, job);
}

}  // namespace

cudaError_t load_survey_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, survey_kernel, listing_kernel, route_check_kernel<ChecksumJob>,
                      route_check_kernel<ArrivalsJob>);
}

cudaError_t launch(const SurveyJob& job, const TunedConfig& /*config*/, cudaStream_t stream) {
  survey_kernel<<<1, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

cudaError_t launch(const ListingJob& job, const TunedConfig& config, cudaStream_t stream) {
  listing_kernel<<<config.sms, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

cudaError_t launch(const ChecksumJob& job, const TunedConfig& config, cudaStream_t stream) {
  return launch_route_check(job, job.items() * kWarpLanes, config, stream);
}

cudaError_t launch(const ArrivalsJob& job, const TunedConfig& config, cudaStream_t stream) {
  return launch_route_check(job, job.table_rows, config, stream);
}

}  // namespace ferry::gpu
