#pragma once

#include <bit>

#include "core/atomic.h"
#include "transport/net/endpoint.h"

namespace ferry {

class SendProxy;

// What a rank holds of the other nodes, in a generation that spans several.
struct NetContext {
  int rank = 0;
  Topology topology;
  std::vector<int> remote;                     // the members on other nodes
  std::vector<int> homes_served;               // those of them whose gateway this rank is
  std::vector<ForwardBuffer> forward_buffers;  // by remote rank: this node's
  std::vector<std::shared_ptr<std::byte>> forward_buffers_memory;
  std::shared_ptr<std::byte> staging_window;  // a window up to its arena, in which remote ranks write
  Nic nic;
  std::unique_ptr<NetEndpoint> endpoint;
  NetDeviceState net_state;
  std::vector<std::byte*> forward_buffer_rings;  // by remote rank, as steps address them

  // On a GPU.
  std::string why_staged;  // why rows pass through host memory
  bool is_staged_unasked = false;
  std::byte* send_region = nullptr;         // if they do not
  std::vector<i64> ring_in_send_region_of;  // by gateway: where this rank's forwarding buffer has its ring
  std::shared_ptr<std::byte> fifo;
  std::vector<std::shared_ptr<std::byte>> pinned;
  std::shared_ptr<SendProxy> send_proxy;

  [[nodiscard]] u64 end_of_step_from(int peer) const {
    return load_acquire(reinterpret_cast<const WindowHead*>(staging_window.get())->end_of_step[peer]);
  }

  [[nodiscard]] bool is_remote(int peer) const { return topology.are_apart(rank, peer); }

  // What `WindowHead::windows` holds for a remote `peer`, whose window is not mapped here. The address is
  // forged so that the window's ring falls on the peer's forwarding buffer, and steps read and write any
  // rank's ring alike. Nothing else in that window may be touched: a place outside the ring serves only as an
  // offset, which a CPU's `Channel` sends to the peer. The address is never null, so `DeviceComm::reaches`
  // holds for the peer.
  [[nodiscard]] std::byte* nominal_window_of(int peer, const WindowLayout& layout) const {
    return std::bit_cast<std::byte*>(std::bit_cast<i64>(forward_buffer_rings[peer]) - layout.ring);
  }

  // The gateway for this rank's rows on the node of a remote `peer`, and the one here for the rows of `home`.
  [[nodiscard]] int gateway_to(int peer) const { return topology.gateway(rank, topology.node_of(peer)); }
  [[nodiscard]] int gateway_for(int home) const { return topology.gateway(home, topology.node_of(rank)); }
};

}  // namespace ferry
