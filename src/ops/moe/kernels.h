#pragma once

#include <cuda_runtime_api.h>

#include "comm/shrink_step.h"
#include "ops/moe/compat/route_check_jobs.h"
#include "ops/moe/compat/survey.h"
#include "ops/moe/steps.h"
#include "ops/moe/tuning.h"

namespace ferry::gpu {

// The kernels that take steps. Their sources are compiled twice, so that an exchange on one node pays nothing
// for the network.
template <bool kForSeveralNodes>
class Kernels {
 public:
  // Loads them into the current context and raises their limit of shared memory. A first launch would do that
  // under the context's lock, and could then wait for a kernel that is waiting for a peer.
  static cudaError_t load(i32 shared_bytes) {
    for (auto* load_some :
         {load_empty, load_ring_dispatch, load_slot_dispatch, load_ring_combine, load_slot_combine}) {
      if (const cudaError_t result = load_some(shared_bytes); result != cudaSuccess) return result;
    }
    return cudaSuccess;
  }

  static cudaError_t launch(const EmptyStep& step, const LaunchConfig& config, cudaStream_t stream);
  static cudaError_t launch(const ShrinkStep& step, const LaunchConfig& config, cudaStream_t stream);
  static cudaError_t launch(const SlotDispatchStep& step, const LaunchConfig& config, cudaStream_t stream);
  static cudaError_t launch(const CountStep& step, const LaunchConfig& config, cudaStream_t stream);
  static cudaError_t launch(const IndexStep& step, const LaunchConfig& config, cudaStream_t stream);
  static cudaError_t launch(const DispatchStep& step, const LaunchConfig& config, cudaStream_t stream);

  static cudaError_t launch(const CombineStep& step, const LaunchConfig& config, cudaStream_t stream) {
    return (step.slot_use == SlotUse::kNever ? launch_in_rings : launch_in_slots)(step, config, stream);
  }

 private:
  static cudaError_t load_empty(i32 shared_bytes);
  static cudaError_t load_ring_dispatch(i32 shared_bytes);
  static cudaError_t load_slot_dispatch(i32 shared_bytes);
  static cudaError_t load_ring_combine(i32 shared_bytes);
  static cudaError_t load_slot_combine(i32 shared_bytes);
  static cudaError_t launch_in_rings(const CombineStep& step, const LaunchConfig& config,
                                     cudaStream_t stream);
  static cudaError_t launch_in_slots(const CombineStep& step, const LaunchConfig& config,
                                     cudaStream_t stream);
};

inline i32 blocks_for(const Part& part, const LaunchConfig& config) {
  return part.sends() || part.receives() ? config.sms : 1;
}

// For one node, and sm_90 or later.
cudaError_t load_fast_kernels(i32 shared_bytes);
// By the code that was loaded, and not by the card: a newer card also runs what was compiled for an older
// one.
bool kernels_are_for_sm90();
bool suits_fast(const SlotDispatchStep& step, const LaunchConfig& config);
bool suits_fast(const CombineStep& step, const LaunchConfig& config);
cudaError_t launch_fast(const SlotDispatchStep& step, const LaunchConfig& config, cudaStream_t stream);
cudaError_t launch_fast(const CombineStep& step, const LaunchConfig& config, cudaStream_t stream);

cudaError_t load_survey_kernels(i32 shared_bytes);
cudaError_t launch(const SurveyJob& job, const LaunchConfig& config, cudaStream_t stream);
cudaError_t launch(const ListingJob& job, const LaunchConfig& config, cudaStream_t stream);
cudaError_t launch(const ChecksumJob& job, const LaunchConfig& config, cudaStream_t stream);
cudaError_t launch(const ArrivalsJob& job, const LaunchConfig& config, cudaStream_t stream);

}  // namespace ferry::gpu
