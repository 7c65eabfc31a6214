#pragma once

#include "core/atomic.h"
#include "network/port.h"

namespace ferry {

class Porter;

// What a rank holds of the other nodes, in a generation that spans several.
struct Span {
  int rank = 0;
  Topology topology;
  std::vector<int> remote;        // the members on other nodes
  std::vector<int> homes_served;  // those of them whose gateway this rank is
  std::vector<Mirror> mirrors;    // by remote rank: this node's
  std::vector<std::shared_ptr<std::byte>> mirrors_memory;
  std::shared_ptr<std::byte> porch;  // a window up to its arena, in which remote ranks write
  Nic nic;
  std::unique_ptr<Port> port;
  Crossing crossing;
  std::vector<std::byte*> mirror_rings;  // by remote rank, as steps address them

  // On a GPU.
  std::string why_staged;  // why rows pass through host memory
  bool is_staged_unasked = false;
  std::byte* dock = nullptr;         // if they do not
  std::vector<i64> ring_in_dock_of;  // by gateway: where this rank's mirror has its ring
  std::shared_ptr<std::byte> outbox;
  std::vector<std::shared_ptr<std::byte>> pinned;
  std::shared_ptr<Porter> porter;

  [[nodiscard]] u64 served_by(int peer) const {
    return load_acquire(reinterpret_cast<const WindowHead*>(porch.get())->served[peer]);
  }

  [[nodiscard]] bool is_remote(int peer) const { return topology.are_apart(rank, peer); }

  // The gateway for this rank's rows on the node of a remote `peer`, and the one here for the rows of `home`.
  [[nodiscard]] int gateway_to(int peer) const { return topology.gateway(rank, topology.node_of(peer)); }
  [[nodiscard]] int gateway_for(int home) const { return topology.gateway(home, topology.node_of(rank)); }
};

}  // namespace ferry
