#pragma once

#include <cuda_runtime_api.h>

#include "comm/shrink_step.h"
#include "ops/moe/compat/route_check_jobs.h"
#include "ops/moe/compat/survey.h"
#include "ops/moe/steps.h"
#include "ops/moe/tuning.h"

namespace ferry::gpu {

// The kernels that take MoE steps. See `CudaBackend::needs_network_kernels` and `CudaBackend::load`.
template <bool kForSeveralNodes>
class Kernels {
 public:
  static cudaError_t load(i32 shared_bytes) {
    for (auto* load_some :
         {load_shrink, load_ring_dispatch, load_slot_dispatch, load_ring_combine, load_slot_combine}) {
      if (const cudaError_t result = load_some(shared_bytes); result != cudaSuccess) return result;
    }
    return cudaSuccess;
  }

  static cudaError_t launch(const ShrinkStep& step, const TunedConfig& config, cudaStream_t stream);
  static cudaError_t launch(const SlotDispatchStep& step, const TunedConfig& config, cudaStream_t stream);
  static cudaError_t launch(const CountStep& step, const TunedConfig& config, cudaStream_t stream);
  static cudaError_t launch(const IndexStep& step, const TunedConfig& config, cudaStream_t stream);
  static cudaError_t launch(const DispatchStep& step, const TunedConfig& config, cudaStream_t stream);

  static cudaError_t launch(const CombineStep& step, const TunedConfig& config, cudaStream_t stream) {
    return (step.slot_use == SlotUse::kNever ? launch_in_rings : launch_in_slots)(step, config, stream);
  }

 private:
  static cudaError_t load_shrink(i32 shared_bytes);
  static cudaError_t load_ring_dispatch(i32 shared_bytes);
  static cudaError_t load_slot_dispatch(i32 shared_bytes);
  static cudaError_t load_ring_combine(i32 shared_bytes);
  static cudaError_t load_slot_combine(i32 shared_bytes);
  static cudaError_t launch_in_rings(const CombineStep& step, const TunedConfig& config, cudaStream_t stream);
  static cudaError_t launch_in_slots(const CombineStep& step, const TunedConfig& config, cudaStream_t stream);
};

inline i32 blocks_for(const Part& part, const TunedConfig& config) {
  return part.sends() || part.receives() ? config.sms : 1;
}

// For one node, and sm_90 or later.
cudaError_t load_fast_kernels(i32 shared_bytes);
bool suits_fast(const SlotDispatchStep& step, const TunedConfig& config);
bool suits_fast(const CombineStep& step, const TunedConfig& config);
cudaError_t launch_fast(const SlotDispatchStep& step, const TunedConfig& config, cudaStream_t stream);
cudaError_t launch_fast(const CombineStep& step, const TunedConfig& config, cudaStream_t stream);

cudaError_t load_survey_kernels(i32 shared_bytes);
cudaError_t launch(const SurveyJob& job, const TunedConfig& config, cudaStream_t stream);
cudaError_t launch(const ListingJob& job, const TunedConfig& config, cudaStream_t stream);
cudaError_t launch(const ChecksumJob& job, const TunedConfig& config, cudaStream_t stream);
cudaError_t launch(const ArrivalsJob& job, const TunedConfig& config, cudaStream_t stream);

cudaError_t load_reduce_kernels(i32 shared_bytes);
cudaError_t launch(const ReduceJob& job, const TunedConfig& config, cudaStream_t stream);

}  // namespace ferry::gpu
