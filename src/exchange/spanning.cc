#include "exchange/spanning.h"

#include "backends/porter.h"
#include "core/atomic.h"
#include "ferry/error.h"

namespace ferry {

Spanning::Spanning(const Membership& member, const Cards& cards, Generation& next)
    : member_(member),
      cards_(cards),
      next_(next),
      rank_(member.self.rank),
      layout_(MirrorLayout::of(std::ssize(next.topology.ranks_of(next.topology.node_of(rank_))),
                               member.self.layout.ring_bytes)),
      links_(member.self.ranks),
      docking_(member, next) {}

// Nothing listens beyond loopback unless the job needs it.
TcpAddress Spanning::own_address() const {
  const auto is_here = [&](const auto& each) {
    return each.second.get("network") == cards_.at(rank_).get("network");
  };
  return std::ranges::all_of(cards_, is_here) && std::ranges::all_of(next_.ticket.doors, is_on_loopback) &&
                 !env_text("FERRY_INTERFACE")
             ? TcpAddress::loopback()
             : TcpAddress::of_this_host();
}

// Says at once what would otherwise show as a closed firewall. UCX aborts if it runs out of descriptors.
void Spanning::make_room_for_links() const {
  constexpr i64 kKeptForEach = 3;  // a link, a board and a connection of UCX's
  constexpr i64 kForNeighbour = 2;
  constexpr i64 kForUcx = 32;  // its own over TCP, with the listeners and memory of the later stages
  constexpr i64 kForRdmaPort = 4;
  const std::vector<int> remote = next_.topology.remote_from(rank_);
  if (remote.empty()) return;
  const i64 kept = kKeptForEach * std::ssize(remote);
  // Two ranks that connect at the same time hold two connections for a moment.
  const i64 others = std::ssize(remote) + kForUcx + kForRdmaPort * std::ssize(rdma_ports()) +
                     kForNeighbour * (std::ssize(next_.members) - std::ssize(remote) - 1);
  require_descriptors(kept + others, text("the group's ", remote.size(), " ranks on other nodes need ", kept,
                                          " more open files, connecting them needs another ", others));
  if (const i64 callers = remote.end() - std::ranges::upper_bound(remote, rank_);
      callers > longest_backlog()) {
    throw ResourceError(text(callers, " of the group's ranks call this one at once, and ", host_name(),
                             " queues only ", longest_backlog(),
                             " connections; run `sysctl net.core.somaxconn=4096` there"));
  }
}

Card Spanning::open_door() {
  make_room_for_links();
  const TcpAddress any_port = own_address();
  const auto address_of = [&](const Lobby& lobby) {
    return TcpAddress{port_of(lobby.fd()), any_port.hosts}.written();
  };
  next_.door = member_.door ? member_.door : std::make_shared<Lobby>(any_port.written(), next_.ticket.token);
  Card card;
  card.set("door", member_.door ? member_.doors[rank_] : address_of(*next_.door));
  card.set("lobby", address_of(lobby_.emplace(any_port.written(), cards_.at(rank_).get("token"))));
  return card;
}

void Spanning::note_doors(const Cards& doors) {
  next_.doors.resize(member_.self.ranks);
  next_.ticket.doors.clear();
  for (const auto& [rank, card] : doors) next_.ticket.doors.push_back(next_.doors[rank] = card.get("door"));
}

// A connection is queued even before it is accepted, so no rank waits for another in this stage.
void Spanning::call_lower_ranks(const Cards& doors) {
  for (const int peer : next_.topology.remote_from(rank_)) {
    if (peer > rank_) break;
    const std::string address = doors.at(peer).get("lobby");
    links_[peer] = Lobby::call(address, cards_.at(peer).get("token"), rank_);
    if (links_[peer]) continue;
    throw ResourceError(
        text("no TCP connection leads from ", host_name(), " to rank ", peer, " on ",
             cards_.at(peer).get("host"), " (port and addresses: ", address,
             "); open the firewall between the hosts, or name an interface in FERRY_INTERFACE"),
        {rank_, peer});
  }
}

Card Spanning::open_port(SetupWait& wait) {
  const Topology& topology = next_.topology;
  const std::vector<int> remote = topology.remote_from(rank_);
  lobby_.value().fill(links_, {std::ranges::upper_bound(remote, rank_), remote.end()},
                      [&](const std::vector<int>& missing) { wait.tick(Late::of(missing)); });
  // Nodes that are parts of one host meet over loopback, which would lead to no other.
  std::string interface = "lo";
  for (const int peer : remote) {
    if (interface == "lo") interface = interface_of(links_[peer].fd());
  }
  next_.span = std::make_unique<Span>(
      Span{.rank = rank_,
           .topology = topology,
           .remote = remote,
           .homes_served = topology.homes_served_by(rank_),
           .mirrors = std::vector<Mirror>(links_.size()),
           .nic = choose_nic(topology.place_of(rank_), rdma_ports(),
                             Locality::of_rank(member_.backend->pci_address()), interface)});
  Span& span = *next_.span;

  mirrors_ = create_host_memory("ferry-mirrors", mirrors_bytes(rank_));
  place_mirrors(rank_, mirrors_.memory);
  // Even a host's window gets a mapping of its own here, because the next generation takes over its address
  // while parcels still come.
  const i64 porch_bytes = member_.self.layout.arena;
  span.porch = member_.backend->runs_on_host() ? map_host_memory(next_.window.handle, porch_bytes)
                                               : create_host_memory("ferry-porch", porch_bytes).memory;
  std::vector<std::shared_ptr<void>> memory{span.porch, mirrors_.memory};
  std::vector<Board*> boards(links_.size());
  for (const int peer : remote) {
    copy_board(peer);
    boards[peer] = next_.peers[peer].board.get();
    memory.push_back(next_.peers[peer].board);
    next_.peers[peer].link = std::move(links_[peer]);
  }
  const Inbox::Places places{rank_, topology, span.porch.get(), member_.self.layout, span.mirrors, boards};
  span.mirror_rings.resize(links_.size());
  docking_.try_to_open(places, memory);
  try {
    if (!span.port) span.port = std::make_unique<Port>(span.nic, places, memory);
  } catch (const ResourceError&) {
    if (span.nic.origin != Nic::Origin::kNearest) throw;
    span.nic = {interface, text("UCX cannot use ", span.nic.name, " (`ucx_info -d` lists what it can)"),
                Nic::Origin::kFallback};
    span.port = std::make_unique<Port>(span.nic, places, memory);
  }
  Card card;
  card.set("port", span.port->address());
  card.set("staged", span.why_staged);
  card.set("dock", docking_.bytes());
  return card;
}

void Spanning::choose_way_for_rows(const Cards& ports) { docking_.agree(ports); }

void Spanning::prepare_steps() const {
  Span& span = *next_.span;
  const WindowLayout& layout = member_.self.layout;
  Backend& backend = *member_.backend;
  const auto for_steps = [&](std::byte* memory, i64 bytes) {
    return backend.runs_on_host() ? memory : span.pinned.emplace_back(backend.pin(memory, bytes)).get();
  };
  Crossing& crossing = span.crossing;
  crossing.landing = crossing.porch = for_steps(span.porch.get(), layout.arena);
  for (const int rank : next_.members) crossing.nodes[rank] = static_cast<u8>(span.topology.node_of(rank));
  for (const int peer : span.remote) {
    const Mirror mirror{for_steps(span.mirrors[peer].base, layout_.bytes()), layout_};
    crossing.mirrors[peer] = &mirror.head();
    if (span.dock == nullptr) span.mirror_rings[peer] = mirror.ring();
    crossing.gateways[peer] = static_cast<u8>(span.gateway_to(peer));
  }
  if (backend.runs_on_host()) return;
  const i64 outbox_bytes = Outbox::bytes(member_.self.ranks, layout.slots);
  span.outbox = create_host_memory("ferry-outbox", outbox_bytes).memory;
  crossing.outbox = reinterpret_cast<Outbox*>(for_steps(span.outbox.get(), outbox_bytes));
  if (span.dock != nullptr) docking_.prepare_steps();
  span.porter = std::make_shared<Porter>(span, layout, *reinterpret_cast<Outbox*>(span.outbox.get()),
                                         member_.own_board(), member_.patience.limit_seconds);
}

void Spanning::connect(const Cards& ports) {
  const Span& span = *next_.span;
  for (const int peer : span.remote) {
    try {
      span.port->connect(peer, ports.at(peer).get("port"));
    } catch (const ResourceError& error) {
      throw ResourceError(error.what(), {rank_, peer});  // the fault may be either's
    }
  }
  if (!next_.on_fabric && span.topology.place_of(rank_) == 0) warn_of_slow_ways();
}

void Spanning::warn_of_slow_ways() const {
  const Span& span = *next_.span;
  const bool uses_tcp = span.nic.origin == Nic::Origin::kFallback;
  static std::atomic_flag has_warned;
  if (!(uses_tcp || span.is_staged_unasked) || has_warned.test_and_set()) return;
  if (!uses_tcp) {
    return warn(text("rank ", rank_,
                     ": rows to other nodes pass through host memory, which is slow, because ",
                     span.why_staged, ". To accept that without this warning, set FERRY_GPUDIRECT=0"));
  }
  warn(text("rank ", rank_, ": rows to other nodes go over TCP, which is slow, because ", span.nic.reason,
            ". The ranks are on ", span.topology.nodes(), " nodes: ", next_.why_apart,
            ". To accept TCP without this warning, set FERRY_NIC=", span.nic.name));
}

i64 Spanning::mirrors_bytes(int gateway) const {
  return greater<i64>(1, std::ssize(next_.topology.homes_served_by(gateway)) * layout_.bytes());
}

std::vector<int> Spanning::mirror_handles() const {
  std::vector handles{mirrors_.handle.get()};
  if (next_.span->dock != nullptr) handles.push_back(docking_.handle().get());
  return handles;
}

void Spanning::map_mirrors(int gateway, std::span<const Descriptor> handles, const Card& port) {
  place_mirrors(gateway, map_host_memory(handles.front(), mirrors_bytes(gateway)));
  if (next_.span->dock != nullptr)
    docking_.map_neighbours(gateway, handles.back(), static_cast<i64>(port.number("dock")));
}

void Spanning::place_mirrors(int gateway, std::shared_ptr<std::byte> memory) {
  Span& span = *next_.span;
  for (i64 number = 0; const int home : span.topology.homes_served_by(gateway))
    span.mirrors[home] = {memory.get() + number++ * layout_.bytes(), layout_};
  span.mirrors_memory.push_back(std::move(memory));
}

// A member that stays keeps its copy, as it does its link.
void Spanning::copy_board(int rank) {
  Peer& peer = next_.peers[rank];
  if (member_.is_member(rank)) {
    peer.board = member_.peers[rank].board;
    return;
  }
  const Card& card = cards_.at(rank);
  // Bulletins fill only a few pages of a copy, and a rank may hold hundreds.
  peer = Peer::with_board(create_sparse_host_memory(kBoardName, kBoardBytes), rank, member_.self.ranks,
                          card.get("host"), static_cast<i32>(card.number("pid")), {});
  peer.board->is_copy = 1;
  store_release(peer.board->format, Board::kFormat);
}

}  // namespace ferry
