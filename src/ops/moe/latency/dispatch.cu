#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/latency/dispatch.cuh"
#include "ops/moe/latency/fallback_blocks.cuh"
#include "ops/moe/plan/count.cuh"
#include "ops/moe/plan/index.cuh"
#include "ops/moe/throughput/dispatch.cuh"

namespace ferry::gpu {
namespace {

struct Shared {
  SlotDispatchShared slots;
  BlockGroup block_group;
};

// How the three steps of the rings are taken here, if they must be.
struct Retry {
  union RingShared {
    IndexShared index;
    RingDispatchShared rows;
  };
  static constexpr i32 kSharedBytes = round_up<i32>(sizeof(RingShared), 128);
  static_assert(kSlotDispatchWarps >= kPlannerWarps);

  i32 counting_warps;
  DispatchRoles roles;
};

// A peer's batch was too large for the slots, so this rank goes along with it through the rings. Doing that
// here spares every other call three launches that would do nothing.
__device__ __noinline__ void dispatch_again(const SlotDispatchStep& step, const Tuning& tuning, Retry retry,
                                            bool last_out, Shared& shared, std::byte* memory) {
  auto& rings = *reinterpret_cast<Retry::RingShared*>(memory);
  std::byte* scratch = memory + Retry::kSharedBytes;
  const FallbackBlocks fallback(step.rows.comm.progress(), shared.block_group);
  const u64 number = shared.slots.context.step_state.number;
  const bool retries = shared.slots.context.outcome == Outcome::kRetry;
  __syncthreads();
  if (last_out && retries) {
    take_count_step(step.count, retry.counting_warps, BlockGroup::alone(), rings.index.context, scratch);
    __syncthreads();
    take_index_step(step.index, BlockGroup::alone(), rings.index);
  }
  if (last_out) fallback.call(number, retries);
  if (retries && (last_out || fallback.await_call(number)))
    dispatch_through_rings(step.rows, tuning, retry.roles, shared.block_group, rings.rows, scratch);
}

__global__ void __launch_bounds__(kSlotDispatchWarps* kWarpLanes, 1)
    slot_dispatch_kernel(const __grid_constant__ SlotDispatchShape shape,
                         const __grid_constant__ Tuning tuning, const __grid_constant__ SlotDispatchStep step,
                         const Retry retry) {
  auto& shared = in_shared_memory<Shared>();
  extern __shared__ __align__(128) std::byte memory[];
  SlotDispatch dispatch(step, shape, tuning, shared.slots, memory);
  dispatch.run();
  if (dispatch.context().outcome() == Outcome::kRetry)
    FallbackBlocks(step.rows.comm.progress(), shared.block_group).opt_in();
  const bool last_out = dispatch.leave();
  // Blocks may have opted in before the last was aborted.
  if (const Outcome outcome = dispatch.context().outcome();
      outcome == Outcome::kRetry || (last_out && outcome == Outcome::kAborted)) {
    dispatch_again(step, tuning, retry, last_out, shared, memory);
  }
}

}  // namespace

template <>
void Kernels<kAcrossNodes>::launch(const SlotDispatchStep& step, const TunedConfig& config) {
  const RowFormat& format = step.rows.format;
  const i32 room = dynamic_shared_bytes<Shared>(config.shared_bytes);
  require_shared_memory(MetadataWriter::shared_bytes(step), room);
  const i32 prefix_sums_bytes =
      round_up(PrefixSums::bytes(step.count.placement, step.rows.route.local_experts), 128);
  const i32 buffer_bytes = (room - prefix_sums_bytes) / kSlotDispatchWarps & ~127;
  // A work batch holds a piece's scales too.
  const ChunkShift pieces =
      ChunkShift::to_fit(format, buffer_bytes, kAcrossNodes || step.rows.cast.cast != Cast::kNone);
  const SlotDispatchShape shape{
      prefix_sums_bytes, buffer_bytes,
      pieces.for_warps(step.rows.route.tokens, max(1, config.sms - 1) * kSlotDispatchWarps), pieces};
  const Retry retry{
      counting_warps(step.count, room - Retry::kSharedBytes),
      DispatchRoles::deal(step.rows, config.tuning, kSlotDispatchWarps, room - Retry::kSharedBytes)};
  SlotDispatchStep sized = step;
  sized.header.piece_columns = format.halved(shape.piece_bits).panel_columns;
  sized.header.exposure = config.tuning.exposure_for(step);
  launch_kernel(kKernel<slot_dispatch_kernel>, config, blocks_for(step.part, config),
                kSlotDispatchWarps * kWarpLanes, room, shape, config.tuning, sized, retry);
}

}  // namespace ferry::gpu
