#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {
namespace {

struct Shared {
  MeetingState meeting;
  i32 tiles_of[kMaxRanks];
  TileShare shares[kPlannerWarps][kMaxRanks];
};

__device__ void describe_tiles(const IndexStep& step, const Meeting& meeting, TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_home_item, step.route.tiles);
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool free = true;
    for (i32 peer = this_lane(); peer < self.ranks && !step.ring.first_lap(tile); peer += kWarpLanes) {
      free = free && meeting.wait(self.window().reply(peer, slot), tile - step.ring.slots);
    }
    if (!in_all_lanes(free)) return;

    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes)
      shares[peer] = describe_share(step, tile, peer);
    __syncwarp();
    if (this_lane() < step.route.tokens_in(tile)) describe_token(step, tile, this_lane(), shares);
    __syncwarp();
    for (i32 peer = this_lane(); peer < self.ranks; peer += kWarpLanes) {
      meeting.signal_written(meeting.window_of(peer).invite(self.rank, slot), tile);
    }
  }
}

__device__ void read_tiles(const IndexStep& step, const Meeting& meeting, const i32* tiles_of,
                           TileShare* shares) {
  const Self& self = step.self;
  Tickets tickets(self.progress().next_expert_item, meeting.most_items());
  for (i32 tile = 0; tickets.take(tile); tickets.draw_next()) {
    const i32 slot = step.ring.slot(tile);
    bool described = true;
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      described =
          described && (tile >= tiles_of[source] || meeting.wait(self.window().invite(source, slot), tile));
      if (described) shares[source] = read_share(step, tile, source, tiles_of[source]);
    }
    if (!in_all_lanes(described)) return;

    read_token(step, tile, this_lane(), shares);
    __syncwarp();
    for (i32 source = this_lane(); source < self.ranks; source += kWarpLanes) {
      if (tile + step.ring.slots >= tiles_of[source]) continue;
      meeting.signal_read(meeting.window_of(source).reply(self.rank, slot), tile);
    }
  }
}

// Half of each block's warps describe this rank's tiles, and half read the peers'.
__global__ void __launch_bounds__(kPlannerWarps* kWarpLanes)
    index_kernel(const __grid_constant__ IndexStep step) {
  auto& shared = in_shared_memory<Shared>();
  const Meeting meeting(step.self, shared.meeting);
  if (meeting.open([&] { return step.header; },
                   [&](i32 peer, const Header& header) { shared.tiles_of[peer] = header.panel_items; })) {
    const i32 warp = this_warp();
    if (warp % 2 == 0) {
      describe_tiles(step, meeting, shared.shares[warp]);
    } else {
      read_tiles(step, meeting, shared.tiles_of, shared.shares[warp]);
    }
    write_totals(this_grid(), step, meeting.number());
  }
  if (!meeting.leave()) return;
  if (!meeting.all_fine()) spoil(this_block(), step);
  meeting.finish(1);
}

}  // namespace

cudaError_t load_index_kernels(i32 shared_bytes) { return load_kernels(shared_bytes, index_kernel); }

cudaError_t launch(const IndexStep& step, const Budget& budget, cudaStream_t stream) {
  index_kernel<<<budget.sms, kPlannerWarps * kWarpLanes, 0, stream>>>(step);
  return cudaGetLastError();
}

}  // namespace ferry::gpu
