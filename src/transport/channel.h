#pragma once

#include <bitset>
#include <cstring>

#include "protocol/device_comm.h"
#include "transport/net/context.h"
#include "transport/peer/doorbell.h"
#include "transport/signals.h"

namespace ferry::cpu {

// What a CPU step holds for one peer: its mapped window, or the network. Places are addresses in `window()`,
// and what is sent through one channel takes effect in its order.
class Channel {
 public:
  // `net` is null if the peer's window is mapped.
  Channel(const DeviceComm& comm, int peer, const NetContext* net, std::bitset<kMaxRanks>& signalled)
      : window_(comm.window_of(peer)), peer_(peer), net_(net), signalled_(signalled) {}

  [[nodiscard]] const Window& window() const { return window_; }
  [[nodiscard]] bool is_mapped() const { return net_ == nullptr; }

  // A put whose values the caller writes to the result, before it sends anything else to the peer.
  template <class T>
  [[nodiscard]] T* reserve(T* place, i64 count) const {
    if (is_mapped()) return place;
    const i64 bytes = count * i64{sizeof(T)};
    return reinterpret_cast<T*>(
        net_->endpoint->message_for(peer_, bytes).add_bytes(WireOp::kPut, window_.offset_of(place), bytes));
  }

  void put(void* place, const void* from, i64 bytes) const {
    std::memcpy(reserve(static_cast<std::byte*>(place), bytes), from, bytes);
  }

  // Releases the earlier puts. Pairs with `has_reached`.
  void signal(u64& word, u64 value) const {
    if (!is_mapped())
      return net_->endpoint->message_for(peer_).add(WireOp::kSignal, window_.offset_of(&word), value);
    signal_release(word, value);
    signalled_.set(peer_);
  }

  void put_with_signal(void* place, const void* from, i64 bytes, u64& word, u64 value) const {
    put(place, from, bytes);
    signal(word, value);
  }

 private:
  Window window_;
  int peer_;
  const NetContext* net_;
  std::bitset<kMaxRanks>& signalled_;
};

// A step's channels. Waking a peer and sending a message are system calls, so both wait until they are asked
// for.
class Channels {
 public:
  // `net` is null on one node.
  Channels(const DeviceComm& comm, const NetContext* net) : comm_(comm), net_(net) {}

  [[nodiscard]] bool is_remote(int peer) const { return net_ != nullptr && net_->is_remote(peer); }
  [[nodiscard]] Channel operator[](int peer) {
    return {comm_, peer, is_remote(peer) ? net_ : nullptr, signalled_};
  }
  [[nodiscard]] std::bitset<kMaxRanks>& signalled() { return signalled_; }

  void wake_local_peers() {
    if (signalled_.none()) return;
    for (int peer = 0; peer < comm_.ranks; ++peer) {
      if (signalled_[peer] && peer != comm_.rank) ring_doorbell(comm_.window_of(peer).head().doorbell);
    }
    signalled_.reset();
  }

  void flush() {
    wake_local_peers();
    if (net_ != nullptr) net_->endpoint->flush();
  }

 private:
  const DeviceComm& comm_;
  const NetContext* net_;
  std::bitset<kMaxRanks> signalled_;
};

}  // namespace ferry::cpu
