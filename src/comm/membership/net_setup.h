#pragma once

#include "bootstrap/tcp.h"
#include "comm/membership/membership.h"

namespace ferry {

// The stages that joining gains when the members are on several nodes. Each returns what the peers need for
// the next.
class NetSetup {
 public:
  // `infos` are those with which the members introduced themselves.
  NetSetup(const Membership& member, const PeerInfos& infos, Generation& next);

  // All that is left to do in an exchange that has shrunk to one node, for its replacements' sake.
  PeerInfo open_rejoin_listener();
  void note_rejoin_addresses(PeerInfos listeners);

  void call_lower_ranks();
  PeerInfo open_endpoint(SetupWait& wait);
  void choose_way_for_rows(PeerInfos endpoints);
  void prepare_steps() const;
  void connect() const;

  // What holds this rank's forwarding buffers, and a local peer's.
  [[nodiscard]] std::vector<int> forward_buffer_handles() const;
  void map_forward_buffers(int gateway, std::span<const Descriptor> handles);

 private:
  void make_room_for_links() const;
  [[nodiscard]] TcpAddress own_address() const;
  [[nodiscard]] i64 forward_buffers_bytes(int gateway) const;
  void place_forward_buffers(int gateway, std::shared_ptr<std::byte> memory);
  void copy_control_block(int rank);
  void warn_of_slow_ways() const;
  [[nodiscard]] std::byte* for_steps(std::byte* host_memory, i64 bytes) const;

  // In gpudirect_setup.cc, with `choose_way_for_rows`.
  void try_gpudirect(const MessageHandler::Places& places, const std::vector<std::shared_ptr<void>>& memory);
  [[nodiscard]] DirectMemory take_direct_memory(bool may_emulate);
  void map_send_region(int gateway, const Descriptor& handle) const;
  [[nodiscard]] std::byte* place_rings(int gateway, std::shared_ptr<std::byte> send_region, i64 bytes) const;

  const Membership& member_;
  const PeerInfos& infos_;
  Generation& next_;
  int rank_;
  ForwardBufferLayout layout_;
  std::optional<Listener> listener_;
  std::vector<Socket> links_;
  Mapping forward_buffers_;
  PeerInfos listeners_;
  PeerInfos endpoints_;
  Mapping send_region_;
  bool on_gpu_ = true;  // or else, in tests, pinned host memory stands in, which any UCX can reach
};

}  // namespace ferry
