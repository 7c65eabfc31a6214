#include "collective/all_gather.h"
#include "comm/cuda/step_context.cuh"
#include "device/cuda/launch.cuh"

namespace ferry::gpu {
namespace {

using GatherContext = BasicStepContext<PlainOp>;
constexpr i32 kGatherWarps = 16;
constexpr i32 kGatherPiece = AllGatherStep::kPieceBytes;
static_assert(kGatherWarps * kWarpLanes >= GatherContext::kLeastThreads &&
              kGatherPiece <= Channel<Path::kNetwork>::kMostBytes);

// Peers wait for these, so they go to whichever warps are running.
__device__ void send_pieces(const AllGatherStep& step, const GatherContext& context) {
  const DeviceComm& comm = step.comm;
  WarpWorkCounter work(comm.progress(), this_warp(), kGatherWarps, true);
  for (i32 item = 0; work.take(comm.ranks * step.pieces(), item);) {
    work.draw_next();
    const i32 peer = (comm.rank + item) % comm.ranks;
    const i32 piece = item / comm.ranks;
    __builtin_assume(peer >= 0);
    if (!context.reaches(peer)) continue;
    with_channel(comm, peer, [&](const auto& channel) {
      const Window window = channel.window();
      const RowSlot slot = window.bank(context.step_state().bank()).row_from(comm.rank, piece, kGatherPiece);
      channel.put_with_signal(slot.data, step.in + piece * kGatherPiece, step.bytes_in(piece), slot.flag(0),
                              context.number());
    });
  }
}

__device__ void receive_pieces(const AllGatherStep& step, const GatherContext& context) {
  const i32 ranks = step.comm.ranks;
  const i32 warps = static_cast<i32>(gridDim.x) * kGatherWarps;
  for (i32 item = grid_warp(kGatherWarps); item < ranks * step.pieces(); item += warps) {
    const i32 source = item % ranks;
    const i32 piece = item / ranks;
    std::byte* to = step.out.at(source, piece * kGatherPiece);
    if (!context.reaches(source)) {
      zero_bytes(to, step.bytes_in(piece));
      continue;
    }
    const RowSlot slot = context.bank_from(source).row_from(source, piece, kGatherPiece);
    if (!in_all_lanes(this_lane() != 0 || context.await_flag(slot.flag(0)))) return;
    copy_bytes(to, slot.data, step.bytes_in(piece));
  }
}

__global__ void __launch_bounds__(kGatherWarps* kWarpLanes)
    all_gather_kernel(const __grid_constant__ AllGatherStep step) {
  pdl_wait();
  const GatherContext context(step.comm, in_shared_memory<StepShared>(), static_cast<i32>(gridDim.x));
  if (context.begin([&] { return step.header; }, {.needs_bank = true}) && context.await_bank()) {
    if (context.is_leader()) context.publish();
    if ((!context.step_state().awaits_headers_before_writing() || context.handshake()) &&
        context.may_write_banks())
      send_pieces(step, context);
    if (context.handshake()) receive_pieces(step, context);
  }
  if (!context.leave(Wrote::kTables)) return;  // the last block may overwrite what the others wrote
  for (i32 rank = 0; context.outcome() != Outcome::kFine && rank < step.comm.ranks; ++rank)
    this_block().for_each(step.bytes, [&](i32 at) { step.out.row(rank)[at] = std::byte{0xFF}; });
  context.finish(0);
}

}  // namespace

template <>
void all_gather<kAcrossNodes>(const AllGatherStep& step, const LaunchConfig& config) {
  launch_kernel(kKernel<all_gather_kernel>, config, config.sms, kGatherWarps * kWarpLanes, 0, step);
}

}  // namespace ferry::gpu
