#pragma once

#include "core/thread_group.h"
#include "ops/moe/plan/placement.h"
#include "protocol/device_comm.h"

// What the MoE operations keep in the regions that the communicator reserves for them.
namespace ferry {

// A histogram has one column for each seat (rows bound there), then one for each rank (tokens bound there).
inline constexpr int kMaxHistogramColumns = kMaxExperts + kMaxRanks;
static_assert(kMaxHistogramColumns * sizeof(i32) == kHeaderPayloadBytes);

FERRY_HD i32* histogram_in(const Window& window, u64 step, int from) {
  return reinterpret_cast<i32*>(window.header_payload(step, from));
}

// What a count step leaves for the step that follows it. Only the owner touches it.
struct Counted {
  i32 bases[kMaxHistogramColumns];  // where this rank's first row or token lands, for each column
  i32 counts[kMaxExperts];          // rows for each local expert
  i32 offsets[kMaxExperts + 1];     // where each local expert's group starts
  i32 capacities[kMaxRanks];        // each rank's
  i32 source_begin[kMaxRanks + 1];  // the first arrival from each rank
  u32 sum_of_token_bases;
  u32 sum_of_source_begins;
  i32 rows;
  i32 needed;
  i32 overflow;
};

// In the window, so that a captured graph holds none of these values.
struct MoeState {
  PlacementTable placement;
  Counted counted;
  alignas(128) i64
      expert_load[kMaxExperts];  // rows that each local expert has received; the user may zero it
};

FERRY_HD MoeState& moe_state(const Window& window) {
  return *reinterpret_cast<MoeState*>(window.operation_state());
}
FERRY_HD MoeState& moe_state(const DeviceComm& comm) { return moe_state(comm.window()); }

// For an exchange that shrinks, which has no replicas.
FERRY_HD void forget_experts_of(const DeviceComm& comm, i32 peer) {
  PlacementTable& table = moe_state(comm).placement;
  for_range(0, table.first_seat[comm.ranks], 1, [&](i32 expert) {
    if (table.seat_of[expert].rank == peer) table.seat_of[expert] = {};
  });
  table.masked[peer] = 1;
}

// In the control block, for the host.
struct MoeResults {
  i32 needed[kMaxRanks];  // after an overflow

  // The result of a count. `count_serial` is written last.
  u64 count_serial;
  i32 arrivals;
  i32 rows;
  i32 counts[kMaxExperts];
};
static_assert(sizeof(MoeResults) <= ControlBlock::kResultBytes);

FERRY_HD MoeResults& moe_results(ControlBlock& control_block) {
  return *reinterpret_cast<MoeResults*>(&control_block.results);
}

}  // namespace ferry
