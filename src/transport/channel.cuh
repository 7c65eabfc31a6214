#pragma once

#include "transport/net/nodes.cuh"
#include "transport/signals.h"

namespace ferry::gpu {

enum class Path { kMapped, kNetwork };

// What a kernel holds for one peer. Places are addresses in `window()`, and what is sent through one channel
// takes effect in its order. A whole warp makes a put.
template <Path>
class Channel;

template <>
class Channel<Path::kMapped> {
 public:
  __device__ explicit Channel(const Window& window) : window_(window) {}

  [[nodiscard]] __device__ const Window& window() const { return window_; }
  [[nodiscard]] __device__ static bool is_mapped() { return true; }

  // By one thread. Releases all that the thread has seen written. Pairs with `has_reached`.
  __device__ void signal(u64& word, u64 value) const { signal_release(word, value); }

  // For a signal that follows only reads, whose values have arrived. That spares it a fence.
  __device__ void signal_read(u64& word, u64 value) const { signal_relaxed(word, value); }

  __device__ void put_with_signal(std::byte* place, const std::byte* from, i32 bytes, u64& word,
                                  u64 value) const {
    copy_bytes(place, from, bytes);
    __syncwarp();
    if (this_lane() == 0) signal(word, value);
  }

 private:
  Window window_;
};

// Through the send proxy. `WorkBatchWriter` names a place by the same one in this rank's window.
template <>
class Channel<Path::kNetwork> {
 public:
  static constexpr i32 kMostBytes = WorkBatch::kBytes;  // in one put

  __device__ Channel(const DeviceComm& comm, i32 peer) : comm_(comm), peer_(peer) {}

  [[nodiscard]] __device__ Window window() const { return comm_.window(); }

  __device__ void put_with_signal(std::byte* place, const std::byte* from, i32 bytes, u64& word,
                                  u64 value) const {
    WorkBatchWriter batch(comm_);
    copy_bytes(batch.send_buffer(), from, bytes);
    batch.put_rows(this_lane() == 0, peer_, place, batch.send_buffer(), bytes);
    batch.signal(this_lane() == 0, peer_, word, value);
    batch.send();
  }

 private:
  const DeviceComm& comm_;
  i32 peer_;
};

// Calls `use` with the peer's channel. The kernels for one node hold no code for the network.
template <class Use>
__device__ void with_channel(const DeviceComm& comm, i32 peer, Use use) {
  if (Nodes(comm).is_remote(peer)) return use(Channel<Path::kNetwork>(comm, peer));
  use(Channel<Path::kMapped>(comm.window_of(peer)));
}

}  // namespace ferry::gpu
