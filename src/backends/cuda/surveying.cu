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

}  // namespace

cudaError_t load_surveying_kernels(i32 shared_bytes) {
  return load_kernels(shared_bytes, survey_kernel, listing_kernel);
}

cudaError_t launch(const SurveyJob& job, const Budget& /*budget*/, cudaStream_t stream) {
  survey_kernel<<<1, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

cudaError_t launch(const ListingJob& job, const Budget& budget, cudaStream_t stream) {
  listing_kernel<<<budget.sms, kThreads, 0, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
