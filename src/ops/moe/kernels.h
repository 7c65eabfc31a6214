#pragma once

#include "comm/shrink_step.h"
#include "ops/moe/compat/route_check_jobs.h"
#include "ops/moe/compat/survey.h"
#include "ops/moe/source/steps.h"
#include "ops/moe/tuning.h"

namespace ferry::gpu {

// The kernels that take MoE steps. See `CudaBackend::needs_network_kernels`.
template <bool kForSeveralNodes>
struct Kernels {
  static void launch(const ShrinkStep& step, const TunedConfig& config);
  static void launch(const SlotDispatchStep& step, const TunedConfig& config);
  static void launch(const CountStep& step, const TunedConfig& config);
  static void launch(const IndexStep& step, const TunedConfig& config);
  static void launch(const DispatchStep& step, const TunedConfig& config);
  static void launch(const CombineStep& step, const TunedConfig& config) {
    (step.slot_use == SlotUse::kNever ? launch_in_rings : launch_in_slots)(step, config);
  }
  static void launch_in_rings(const CombineStep& step, const TunedConfig& config);
  static void launch_in_slots(const CombineStep& step, const TunedConfig& config);
};

inline i32 blocks_for(const Part& part, const TunedConfig& config) {
  return part.sends() || part.receives() ? config.sms : 1;
}

// For one node, and sm_90 or later.
bool suits_fast(const SlotDispatchStep& step, const TunedConfig& config);
bool suits_fast(const CombineStep& step, const TunedConfig& config);
void launch_fast(const SlotDispatchStep& step, const TunedConfig& config);
void launch_fast(const CombineStep& step, const TunedConfig& config);

// For one node.
void launch(const SourceDispatchStep& step, const TunedConfig& config);
void launch(const SourceCombineStep& step, const TunedConfig& config);

// These wait for no peer.
void launch(const StagingJob& job, const TunedConfig& config);
void launch(const SurveyJob& job, const TunedConfig& config);
void launch(const ListingJob& job, const TunedConfig& config);
void launch(const ChecksumJob& job, const TunedConfig& config);
void launch(const ArrivalsJob& job, const TunedConfig& config);
void launch(const ReduceJob& job, const TunedConfig& config);

}  // namespace ferry::gpu
