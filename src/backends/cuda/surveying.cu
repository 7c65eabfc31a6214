#include "backends/cuda/device/warp.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"

namespace ferry::gpu {
namespace {

constexpr i32 kThreads = 1024;

__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ SurveyJob job) {
  survey(this_block(), job, in_shared_memory<SurveyCounts>());
}

__global__ void __launch_bounds__(kThreads) listing_kernel(const __grid_constant__ ListingJob job) {
  list_experts(Crew::whole_grid().threads(), job);
}

template <class Job>
__global__ void __launch_bounds__(kThreads) route_check_kernel(const __grid_constant__ Job job) {
  await_previous_kernel();
  let_next_kernel_launch();
  check_route(Crew::whole_grid().threads(), job);
}

template <class Job>
cudaError_t launch_route_check(const Job& job, i32 threads, const Budget& budget, cudaStream_t stream) {
  const i32 blocks = lesser(budget.sms, greater(1, ceil_div(threads, kThreads)));
  return launch_overlapped(route_check_kernel<Job>, budget, blocks, kThreads, 0, stream, job);
}

}  // namespace

cudaError_t load_surveying_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, survey_kernel, listing_kernel, route_check_kernel<ChecksumJob>,
                      route_check_kernel<ArrivalsJob>);
}

cudaError_t launch(const SurveyJob& job, const Budget& /*budget*/, cudaStream_t stream) {
  survey_kernel<<<1, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

cudaError_t launch(const ListingJob& job, const Budget& budget, cudaStream_t stream) {
  listing_kernel<<<budget.sms, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

cudaError_t launch(const ChecksumJob& job, const Budget& budget, cudaStream_t stream) {
  return launch_route_check(job, job.items() * kWarpLanes, budget, stream);
}

cudaError_t launch(const ArrivalsJob& job, const Budget& budget, cudaStream_t stream) {
  return launch_route_check(job, job.table_rows, budget, stream);
}

}  // namespace ferry::gpu
