#include "comm/membership/net_setup.h"

#include "ferry/error.h"
#include "transport/net/send_proxy.h"

namespace ferry {

bool any_expects_other_nodes(const PeerInfos& infos) {
  const auto is_new = [](const auto& each) { return each.second.get("generation") == "0"; };
  const auto expects = [](const auto& each) { return !each.second.get("expects other nodes").empty(); };
  return std::ranges::all_of(infos, is_new) && std::ranges::any_of(infos, expects);
}

NetSetup::NetSetup(const Membership& member, const PeerInfos& infos, Generation& next)
    : member_(member),
      infos_(infos),
      next_(next),
      rank_(member.comm.rank),
      layout_(ForwardBufferLayout::of(std::ssize(next.topology.ranks_of(next.topology.node_of(rank_))),
                                      member.comm.layout.ring_bytes)),
      links_(member.comm.ranks) {}

// Nothing listens beyond loopback unless the job needs it.
TcpAddress NetSetup::own_address() const {
  const auto is_here = [&](const auto& each) {
    return each.second.get("network") == infos_.at(rank_).get("network");
  };
  return std::ranges::all_of(infos_, is_here) &&
                 std::ranges::all_of(next_.ticket.rejoin_addresses, is_on_loopback) &&
                 !any_expects_other_nodes(infos_) && !env_text("FERRY_INTERFACE")
             ? TcpAddress::loopback()
             : TcpAddress::of_this_host();
}

// Says at once what would otherwise show as a closed firewall. UCX aborts if it runs out of descriptors.
void NetSetup::make_room_for_links() const {
  constexpr i64 kKeptForEach = 3;  // a link, a control block and a connection of UCX's
  constexpr i64 kForLocalPeer = 2;
  constexpr i64 kForUcx = 32;  // its own over TCP, with the listeners and memory of the later stages
  constexpr i64 kForRdmaPort = 4;
  const std::vector<int> remote = next_.topology.remote_from(rank_);
  if (remote.empty()) return;
  const i64 kept = kKeptForEach * std::ssize(remote);
  // Two ranks that connect at the same time hold two connections for a moment.
  const i64 others = std::ssize(remote) + kForUcx +
                     kForRdmaPort * std::ranges::count_if(rdma_ports(), &RdmaPort::is_up) +
                     kForLocalPeer * (std::ssize(next_.members) - std::ssize(remote) - 1);
  require_descriptors(kept + others,
                      str_cat("the group's ", remote.size(), " ranks on other nodes need ", kept,
                              " more open files, connecting them needs another ", others));
  if (const i64 callers = remote.end() - std::ranges::upper_bound(remote, rank_);
      callers > longest_backlog()) {
    throw ResourceError(str_cat(callers, " of the group's ranks call this one at once, and ", host_name(),
                                " queues only ", longest_backlog(),
                                " connections; run `sysctl net.core.somaxconn=4096` there"));
  }
}

PeerInfo NetSetup::open_rejoin_listener() {
  make_room_for_links();
  const TcpAddress any_port = own_address();
  const auto address_of = [&](const Listener& listener) {
    return TcpAddress{port_of(listener.fd()), any_port.hosts}.written();
  };
  next_.rejoin_listener = member_.rejoin_listener
                              ? member_.rejoin_listener
                              : std::make_shared<Listener>(any_port.written(), next_.ticket.token);
  PeerInfo info;
  info.set("rejoin listener",
           member_.rejoin_listener ? member_.rejoin_addresses[rank_] : address_of(*next_.rejoin_listener));
  info.set("listener", address_of(listener_.emplace(any_port.written(), infos_.at(rank_).get("token"))));
  if (next_.topology.nodes() > 1) offer_link_layers(info);
  return info;
}

void NetSetup::note_rejoin_addresses(PeerInfos listeners) {
  listeners_ = std::move(listeners);
  next_.rejoin_addresses.resize(member_.comm.ranks);
  next_.ticket.rejoin_addresses.clear();
  for (const auto& [rank, info] : listeners_)
    next_.ticket.rejoin_addresses.push_back(next_.rejoin_addresses[rank] = info.get("rejoin listener"));
}

// A connection is queued even before it is accepted, so no rank waits for another in this stage.
void NetSetup::call_lower_ranks() {
  agree_on_link_layers();
  for (const int peer : next_.topology.remote_from(rank_)) {
    if (peer > rank_) break;
    const std::string address = listeners_.at(peer).get("listener");
    links_[peer] = Listener::call(address, infos_.at(peer).get("token"), rank_);
    if (links_[peer]) continue;
    throw ResourceError(
        str_cat("no TCP connection leads from ", host_name(), " to rank ", peer, " on ",
                infos_.at(peer).get("host"), " (port and addresses: ", address,
                "); open the firewall between the hosts, or name an interface in FERRY_INTERFACE"),
        {rank_, peer});
  }
}

void NetSetup::accept_higher_ranks(SetupWait& wait) {
  const Topology& topology = next_.topology;
  const std::vector<int> remote = topology.remote_from(rank_);
  listener_.value().fill(links_, {std::ranges::upper_bound(remote, rank_), remote.end()},
                         [&](const std::vector<int>& missing) { wait.tick(Late::of(missing)); });
  // Nodes that are parts of one host meet over loopback, which would lead to no other.
  for (const int peer : remote) {
    if (interface_ == "lo") interface_ = interface_of(links_[peer].fd());
  }
  next_.net =
      std::make_unique<NetContext>(NetContext{.rank = rank_,
                                              .topology = topology,
                                              .remote = remote,
                                              .homes_served = topology.homes_served_by(rank_),
                                              .forward_buffers = std::vector<ForwardBuffer>(links_.size())});
  NetContext& net = *next_.net;

  forward_buffers_ = create_host_memory("ferry-forward", forward_buffers_bytes(rank_));
  place_forward_buffers(rank_, forward_buffers_.memory);
  // Even a host's window gets a mapping of its own here, because the next generation takes over its address
  // while active messages still come.
  const i64 staging_window_bytes = member_.comm.layout.arena;
  net.staging_window = member_.backend->runs_on_host()
                           ? map_host_memory(next_.window.handle, staging_window_bytes)
                           : create_host_memory("ferry-staging", staging_window_bytes).memory;
  for (const int peer : remote) {
    copy_control_block(peer);
    next_.peers[peer].link = std::move(links_[peer]);
  }
  net.forward_buffer_rings.resize(links_.size());
}

std::byte* NetSetup::for_steps(std::byte* host_memory, i64 bytes) const {
  if (member_.backend->runs_on_host()) return host_memory;
  return next_.net->pinned.emplace_back(member_.backend->pin(host_memory, bytes)).get();
}

void NetSetup::prepare_steps() const {
  NetContext& net = *next_.net;
  const WindowLayout& layout = member_.comm.layout;
  NetDeviceState& net_state = net.net_state;
  net_state.recv_region = net_state.staging_window = for_steps(net.staging_window.get(), layout.arena);
  for (const int rank : next_.members) net_state.nodes[rank] = static_cast<u8>(net.topology.node_of(rank));
  for (const int peer : net.remote) {
    const ForwardBuffer forward_buffer{for_steps(net.forward_buffers[peer].base, layout_.bytes()), layout_};
    net_state.forward_buffers[peer] = &forward_buffer.head();
    if (net.send_region == nullptr) net.forward_buffer_rings[peer] = forward_buffer.ring();
    net_state.gateways[peer] = static_cast<u8>(net.gateway_to(peer));
  }
  if (member_.backend->runs_on_host()) return;
  const i64 fifo_bytes = ProxyFifo::bytes(member_.comm.ranks, layout.slots);
  net.fifo = create_host_memory("ferry-fifo", fifo_bytes).memory;
  net_state.fifo = reinterpret_cast<ProxyFifo*>(for_steps(net.fifo.get(), fifo_bytes));
  if (net.send_region != nullptr) {
    net_state.send_region = place_rings(rank_, send_region_.memory, send_region_.bytes);
    if (on_gpu_) net_state.recv_region = member_.comm.base;
  }
  net.send_proxy = std::make_shared<SendProxy>(net, layout, *reinterpret_cast<ProxyFifo*>(net.fifo.get()),
                                               member_.own_control_block(), member_.timeouts.limit_seconds);
}

i64 NetSetup::forward_buffers_bytes(int gateway) const {
  return max<i64>(1, std::ssize(next_.topology.homes_served_by(gateway)) * layout_.bytes());
}

std::vector<int> NetSetup::forward_buffer_handles() const {
  std::vector handles{forward_buffers_.handle.get()};
  if (next_.net->send_region != nullptr) handles.push_back(send_region_.handle.get());
  return handles;
}

void NetSetup::map_forward_buffers(int gateway, std::span<const Descriptor> handles) {
  place_forward_buffers(gateway, map_host_memory(handles.front(), forward_buffers_bytes(gateway)));
  if (next_.net->send_region != nullptr) map_send_region(gateway, handles.back());
}

void NetSetup::place_forward_buffers(int gateway, std::shared_ptr<std::byte> memory) {
  NetContext& net = *next_.net;
  for (i64 number = 0; const int home : net.topology.homes_served_by(gateway))
    net.forward_buffers[home] = {memory.get() + number++ * layout_.bytes(), layout_};
  net.forward_buffers_memory.push_back(std::move(memory));
}

// A member that stays keeps its copy, as it does its link.
void NetSetup::copy_control_block(int rank) {
  Peer& peer = next_.peers[rank];
  if (member_.is_member(rank)) {
    peer.control_block = member_.peers[rank].control_block;
    return;
  }
  const PeerInfo& info = infos_.at(rank);
  peer = Peer::with_control_block(rank, member_.comm.ranks, info.get("host"),
                                  static_cast<i32>(info.number("pid")), {}, true);
}

}  // namespace ferry
