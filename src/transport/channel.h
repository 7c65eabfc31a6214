#pragma once

#include <bitset>
#include <cstring>

#include "protocol/device_comm.h"
#include "transport/net/context.h"
#include "transport/signals.h"

namespace ferry::cpu {

// What a CPU step holds for one peer: its mapped window, or the network. Places are addresses in `window()`,
// and what is sent through one channel takes effect in its order.
class Channel {
 public:
  // `net` is null if the peer's window is mapped. Waking a peer and sending a message are system calls, so
  // the caller wakes those that have been `signalled`, and flushes the endpoint, when it sees fit.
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

  // For a signal that follows only reads. A release costs a CPU nothing.
  void signal_read(u64& word, u64 value) const { signal(word, value); }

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

}  // namespace ferry::cpu
