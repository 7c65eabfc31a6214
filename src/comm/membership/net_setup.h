#pragma once

#include "bootstrap/tcp.h"
#include "comm/membership/membership.h"

namespace ferry {

// `infos` are those with which the members introduced themselves. Only the first generation decides
// this; its ticket tells the later ones.
bool any_expects_other_nodes(const PeerInfos& infos);

// The stages that joining gains when the members are on several nodes. Each returns what the peers need for
// the next.
class NetSetup {
 public:
  NetSetup(const Membership& member, const PeerInfos& infos, Generation& next);

  // All that is left to do in an exchange that is on one node for now, for its replacements' sake.
  PeerInfo open_rejoin_listener();
  void note_rejoin_addresses(PeerInfos listeners);

  void call_lower_ranks();
  void accept_higher_ranks(SetupWait& wait);

  // In nic_setup.cc. Each call of the first tries the next link layer, until all ranks have opened a NIC.
  PeerInfo open_nic();
  bool all_opened(const PeerInfos& endpoints);
  void connect() const;
  // Has no field once all the remote ranks have answered. Throws `ResourceError` for a dead path.
  PeerInfo await_answers(const Timeouts& timeouts, const InterruptCheck& interrupt_check);
  void warn_of_slow_ways() const;

  void choose_way_for_rows(PeerInfos endpoints);
  void prepare_steps() const;

  // What holds this rank's forwarding buffers, and a local peer's.
  [[nodiscard]] std::vector<int> forward_buffer_handles() const;
  void map_forward_buffers(int gateway, std::span<const Descriptor> handles);

 private:
  void make_room_for_links() const;
  [[nodiscard]] TcpAddress own_address() const;
  [[nodiscard]] i64 forward_buffers_bytes(int gateway) const;
  void place_forward_buffers(int gateway, std::shared_ptr<std::byte> memory);
  void copy_control_block(int rank);
  [[nodiscard]] std::byte* for_steps(std::byte* host_memory, i64 bytes) const;

  // In nic_setup.cc.
  void offer_link_layers(PeerInfo& info);
  void agree_on_link_layers();
  void open_endpoint();
  [[nodiscard]] std::string path_to(int peer) const;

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
  std::string interface_ = "lo";  // that leads to the remote ranks
  std::vector<Nic> candidates_;
  std::vector<std::string> link_layers_;  // still to be tried
  std::string why_not_rdma_;              // though this rank has a port
  PeerInfos endpoints_;
  std::vector<int> silent_;  // the peers that had not answered in the last round
  double silent_seconds_ = 0;
  bool has_failed_ = false;  // the connections to those
  Mapping send_region_;
  bool on_gpu_ = true;  // or else, in tests, pinned host memory stands in, which any UCX can reach
};

}  // namespace ferry
