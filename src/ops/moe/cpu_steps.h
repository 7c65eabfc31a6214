#pragma once

#include "comm/cpu/step_context.h"
#include "device/cpu/row_math.h"
#include "device/cpu/staging.h"
#include "ops/moe/peer_view.h"
#include "ops/moe/source/steps.h"

namespace ferry::cpu {

// What steps work with, taken once so that none of them allocates.
struct Tools {
  const Waiting& waiting;
  const RowMath& math = RowMath::choose();
  CountScratch counts;
  Staging dispatch_staging;
  Staging combine_staging;
  PeerView peers[kMaxRanks];
  std::vector<std::byte> staged_metadata;  // of the metadata blocks for remote ranks
  alignas(64) std::byte spare_panel[kMaxPanelBytes];
  alignas(64) std::byte node_sums[kMaxTopk * kMaxPanelBytes];
};

void take(const CountStep& step, Tools& tools);
void take(const IndexStep& step, Tools& tools);
void take(const DispatchStep& step, Tools& tools);
void take(const SlotDispatchStep& step, Tools& tools);
void take(const SourceDispatchStep& step, Tools& tools);
void take(const StagingJob& job, Tools& tools);
void take(const SourceCombineStep& step, Tools& tools);
void combine_through_rings(const CombineStep& step, Tools& tools);
void combine_through_slots(const CombineStep& step, Tools& tools);

}  // namespace ferry::cpu
