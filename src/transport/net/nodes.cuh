#pragma once

#include "device/cuda/memory.cuh"
#include "transport/net/send_region.h"

namespace ferry::gpu {

// Where a kernel finds what ranks on other nodes have sent. In the kernels for one node, no rank is remote.
class Nodes {
 public:
  __device__ explicit Nodes(const DeviceComm& comm) : comm_(comm) {}

  [[nodiscard]] __device__ bool are_several() const { return kAcrossNodes && net_state().fifo != nullptr; }
  [[nodiscard]] __device__ i32 node_of(i32 rank) const { return net_state().nodes[rank]; }
  [[nodiscard]] __device__ ProxyFifo& fifo() const { return *net_state().fifo; }
  [[nodiscard]] __device__ std::byte* send_region() const { return net_state().send_region; }
  [[nodiscard]] __device__ bool use_gpudirect() const { return kAcrossNodes && send_region() != nullptr; }
  [[nodiscard]] __device__ Window staging_window() const {
    return {net_state().staging_window, comm_.layout};
  }

  // False for a number that is no rank.
  [[nodiscard]] __device__ bool is_remote(i32 rank) const {
    return kAcrossNodes && rank >= 0 && rank < comm_.ranks && net_state().forward_buffers[rank] != nullptr;
  }

  // These take a remote rank.
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it forgets that `is_remote` has checked the rank
  [[nodiscard]] __device__ i32 gateway_to(i32 rank) const { return net_state().gateways[rank]; }
  [[nodiscard]] __device__ ForwardBufferHead& forward_buffer_of(i32 rank) const {
    return *net_state().forward_buffers[rank];
  }

  // The windows in which `peer` signals to this rank, and in which its rows land.
  [[nodiscard]] __device__ Window window_from(i32 peer) const {
    return is_remote(peer) ? staging_window() : comm_.window();
  }
  [[nodiscard]] __device__ Window recv_window_for(i32 peer) const {
    return {is_remote(peer) ? net_state().recv_region : comm_.base, comm_.layout};
  }

  [[nodiscard]] __device__ u64 draw_sum() const {
    return system_word(net_state().sums_drawn).fetch_add(1, cuda::memory_order_relaxed);
  }

  [[nodiscard]] __device__ u64& invitation(i32 home, i32 slot) const {
    return is_remote(home) ? forward_buffer_of(home).invited[slot] : comm_.window().invite(home, slot);
  }

  // Waits until the endpoint has every work batch so far, which takes no peer.
  __device__ void await_handover() const {
    const u64 begun = work_batches();
    while (system_word(fifo().handed_over).load(cuda::memory_order_relaxed) < begun) __nanosleep(100);
  }

  // In place of that: tells the send proxy that they belong to a step which counts as finished.
  __device__ void leave_to_proxy() const {
    system_word(fifo().owed).store(work_batches(), cuda::memory_order_relaxed);
  }

  // By a warp: calls `visit(rank, is_remote)` for one rank in each lane, until all have had their turn.
  template <class Visit>
  __device__ void for_each_rank(Visit visit) const {
    for_range(0, comm_.ranks, kWarpLanes, [&](i32 first) {
      visit(min(first + this_lane(), comm_.ranks - 1), is_remote(first + this_lane()));
    });
  }

 private:
  [[nodiscard]] __device__ NetDeviceState& net_state() const { return comm_.window().head().net_state; }
  [[nodiscard]] __device__ u64 work_batches() const {
    return system_word(net_state().work_batches).load(cuda::memory_order_relaxed);
  }

  const DeviceComm& comm_;
};

// One work batch, which a whole warp writes. Later work batches wait behind it, so the warp must wait for no
// peer until it has sent it. In each method, lanes for which `wanted` holds add an order. A place in a peer's
// window is named by the same place in this rank's.
class WorkBatchWriter {
 public:
  __device__ explicit WorkBatchWriter(const DeviceComm& comm)
      : comm_(comm), fifo_(Nodes(comm).fifo()), send_region_(Nodes(comm).send_region()) {
    u64 number = 0;
    if (this_lane() == 0) number = take_number();
    __syncwarp();
    number_ = __shfl_sync(kAllLanes, number, 0);
  }

  [[nodiscard]] __device__ std::byte* content() const { return work_batch().content; }

  // Where the work batch's rows go.
  [[nodiscard]] __device__ std::byte* send_buffer() const {
    return send_region_ == nullptr ? content() : send_region_ + SendRegionLayout::send_buffer(number_);
  }

  // `from` is in the proxy FIFO.
  __device__ void put(bool wanted, i32 peer, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {WireOp::kPut, peer, comm_.window().offset_of(place)}, from, bytes, nullptr);
  }

  // In these two it is in the send buffer.
  __device__ void put_rows(bool wanted, i32 peer, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {WireOp::kPut, peer, comm_.window().offset_of(place)}, from, bytes, send_region_);
  }

  __device__ void forward(bool wanted, i32 gateway, const void* place, const void* from, i64 bytes) {
    add_bytes(wanted, {WireOp::kForward, gateway, comm_.window().offset_of(place) - comm_.layout.ring}, from,
              bytes, send_region_);
  }

  __device__ void signal(bool wanted, i32 peer, const u64& word, u64 value) {
    add(wanted, {WireOp::kSignal, peer, comm_.window().offset_of(&word), value});
  }

  __device__ void forward_request(bool wanted, i32 gateway, const ForwardRequest& forward_request) {
    add(wanted, {WireOp::kForwardRequest, gateway, packed(forward_request), forward_request.side_columns});
  }

  __device__ void add(bool wanted, const WorkRequest& request) {
    const u32 lanes = __ballot_sync(kAllLanes, wanted);
    if (wanted) work_batch().requests[num_requests_ + count_bits_below(lanes, this_lane())] = request;
    num_requests_ += __popc(lanes);
  }

  // In place of orders.
  [[nodiscard]] __device__ GatewayArgs& gateway_args() {
    num_requests_ = WorkBatch::kHoldsGatewayArgs;
    return *reinterpret_cast<GatewayArgs*>(content());
  }

  // Releases all that the warp wrote.
  __device__ void send() const {
    __syncwarp();
    if (this_lane() == 0) {
      work_batch().num_requests = num_requests_;
      system_word(work_batch().posted).store(number_ + 1, cuda::memory_order_release);
    }
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ WorkBatch& work_batch() const {
    return fifo_.work_batches[number_ % ProxyFifo::kWorkBatches];
  }

  // The send proxy waits for nothing but earlier work batches and their puts, so room always comes. Only the
  // first in line asks the host, because reads of one word there are served one after another.
  [[nodiscard]] __device__ u64 take_number() const {
    NetDeviceState& net_state = comm_.window().head().net_state;
    const u64 number = system_word(net_state.work_batches).fetch_add(1, cuda::memory_order_relaxed);
    const auto known = system_word(net_state.work_batches_taken);
    for (u64 taken = 0;
         number >= (taken = known.load(cuda::memory_order_acquire)) + ProxyFifo::kWorkBatches;) {
      if (number == taken + ProxyFifo::kWorkBatches)
        known.fetch_max(system_word(fifo_.taken).load(cuda::memory_order_acquire),
                        cuda::memory_order_release);
      __nanosleep(100);
    }
    return number;
  }

  __device__ void add_bytes(bool wanted, WorkRequest request, const void* from, i64 bytes,
                            const std::byte* send_region) {
    request.in_send_region = send_region != nullptr;
    request.word = ferry::bit_cast<u64>(from) -
                   ferry::bit_cast<u64>(request.in_send_region ? send_region : fifo_.start());
    request.bytes = static_cast<i32>(bytes);
    add(wanted && bytes > 0, request);
  }

  const DeviceComm& comm_;
  ProxyFifo& fifo_;
  std::byte* send_region_;
  u64 number_ = 0;
  i32 num_requests_ = 0;
};

}  // namespace ferry::gpu
