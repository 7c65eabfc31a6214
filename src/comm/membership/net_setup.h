#pragma once

#include <map>

#include "bootstrap/tcp.h"
#include "comm/membership/gpudirect_setup.h"

namespace ferry {

// The stages that joining gains when the members are on several nodes. Each returns what the peers need for
// the next.
class NetSetup {
 public:
  // `infos` are those with which the members introduced themselves.
  NetSetup(const Membership& member, const PeerInfos& infos, Generation& next);

  // All that is left to do in an exchange that has shrunk to one node, for its replacements' sake.
  PeerInfo open_rejoin_listener();
  void note_rejoin_addresses(const PeerInfos& rejoin_addresses);

  void call_lower_ranks(const PeerInfos& rejoin_addresses);
  PeerInfo open_endpoint(SetupWait& wait);
  void choose_way_for_rows(const PeerInfos& endpoints);
  void prepare_steps() const;
  void connect(const PeerInfos& endpoints);

  // What holds this rank's forwarding buffers, and a local peer's.
  [[nodiscard]] std::vector<int> forward_buffer_handles() const;
  void map_forward_buffers(int gateway, std::span<const Descriptor> handles, const PeerInfo& endpoint);

 private:
  void make_room_for_links() const;
  [[nodiscard]] TcpAddress own_address() const;
  [[nodiscard]] i64 forward_buffers_bytes(int gateway) const;
  void place_forward_buffers(int gateway, std::shared_ptr<std::byte> memory);
  void copy_control_block(int rank);
  void warn_of_slow_ways() const;

  const Membership& member_;
  const PeerInfos& infos_;
  Generation& next_;
  int rank_;
  ForwardBufferLayout layout_;
  std::optional<Listener> listener_;
  std::vector<Socket> links_;
  Mapping forward_buffers_;
  GpuDirectSetup gpudirect_;
};

}  // namespace ferry
