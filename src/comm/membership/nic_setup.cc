// How the members agree on a link layer, open their NICs, and prove that each reaches every other.

#include "comm/membership/net_setup.h"
#include "core/ranks.h"
#include "core/threads.h"
#include "ferry/error.h"
#include "ferry/system.h"

namespace ferry {
namespace {

constexpr std::string_view kOffered = "link layer ";

}  // namespace

void NetSetup::offer_link_layers(PeerInfo& info) {
  candidates_ = nic_candidates(next_.topology.place_of(rank_), rdma_ports(),
                               Locality::of_rank(member_.backend->pci_address()));
  // In an NVLink domain the network carries only news of faults, and the ports' rails may not all be joined.
  if (next_.on_fabric) candidates_ = {candidates_.back()};
  // A replacement that has no RDMA is turned away, and does not slow the whole group down.
  const bool admits = !std::ranges::includes(member_.members, next_.members);
  if (admits && member_.net && member_.net->nic.is_rdma() && candidates_.size() > 1) candidates_.pop_back();
  for (const auto& [layer, merit] : link_offer(candidates_))
    info.set(str_cat(kOffered, layer), joined(merit, " "));
}

void NetSetup::agree_on_link_layers() {
  std::map<int, LinkOffer> offers;
  for (const auto& [rank, info] : listeners_) {
    for (const auto& [name, merit] : info.fields()) {
      if (name.starts_with(kOffered)) offers[rank][name.substr(kOffered.size())] = parse_ints(merit);
    }
  }
  link_layers_ = common_link_layers(offers);
  if (candidates_.size() > 1) why_not_rdma_ = difference_between(offers);
}

PeerInfo NetSetup::open_nic() {
  NetContext& net = *next_.net;
  const std::string layer = link_layers_.front();
  link_layers_.erase(link_layers_.begin());
  PeerInfo info;
  for (const Nic& nic : candidates_) {
    if (!nic.link_layer.empty() && nic.link_layer != layer) continue;
    net.nic = nic;
    if (nic.name.empty()) {
      net.nic.name = interface_;
      if (!why_not_rdma_.empty()) net.nic.reason = why_not_rdma_;
    }
    try {
      open_endpoint();
    } catch (const UnusableNic& error) {
      if (nic.origin != Nic::Origin::kChosen) throw;
      if (info.get("unusable").empty()) info.set("unusable", error.what());
      continue;
    }
    info = {};
    info.set("nic", net.nic.name);
    info.set("endpoint", net.endpoint->address());
    info.set("staged", net.why_staged);
    info.set("send region", send_region_.bytes);
    return info;
  }
  if (link_layers_.empty()) throw ResourceError(info.get("unusable"));
  return info;
}

void NetSetup::open_endpoint() {
  NetContext& net = *next_.net;
  net.endpoint.reset();
  std::vector<std::shared_ptr<void>> memory{net.staging_window, forward_buffers_.memory};
  std::vector<ControlBlock*> control_blocks(member_.comm.ranks);
  for (const int peer : net.remote) {
    control_blocks[peer] = next_.peers[peer].control_block.get();
    memory.push_back(next_.peers[peer].control_block);
  }
  const MessageHandler::Places places{
      rank_,         net.topology, net.staging_window.get(), member_.comm.layout, net.forward_buffers,
      control_blocks};
  try_gpudirect(places, memory);
  if (!net.endpoint) net.endpoint = std::make_unique<NetEndpoint>(net.nic, places, memory);
}

bool NetSetup::all_opened(const PeerInfos& endpoints) {
  const auto failed =
      std::ranges::find_if(endpoints, [](const auto& each) { return !each.second.get("unusable").empty(); });
  if (failed == endpoints.end()) return true;
  why_not_rdma_ = str_cat("on rank ", failed->first, ", ", failed->second.get("unusable"));
  return false;
}

void NetSetup::connect() const {
  const NetContext& net = *next_.net;
  for (const int peer : net.remote) {
    try {
      net.endpoint->connect(peer, endpoints_.at(peer).get("endpoint"));
    } catch (const ResourceError& error) {
      throw ResourceError(str_cat(path_to(peer), ": ", error.what()), {rank_, peer});  // it may be either's
    }
  }
  net.endpoint->ask_for_acks();
}

// Only the time in here counts as silence. A peer that is slow or stopped holds up the round between two
// calls, and one that has died or failed ends it.
PeerInfo NetSetup::await_answers(const Timeouts& timeouts, const InterruptCheck& interrupt_check) {
  constexpr double kSecondsInARound = 0.5;
  NetEndpoint& endpoint = *next_.net->endpoint;
  const double limit = min(link_timeout_seconds(), timeouts.limit_seconds);
  if (!silent_.empty() && (silent_seconds_ >= limit || has_failed_)) {
    throw ResourceError(str_cat(path_to(silent_[0]), ", though TCP joins their hosts: ",
                                has_failed_ ? "UCX has given up" : str_cat("no answer came in ", limit, " s"),
                                ". Check the fabric between the two, or choose other NICs with FERRY_NIC"),
                        {rank_, silent_[0]});
  }
  const auto start = Clock::now();
  std::vector<int> silent = endpoint.await_acks();
  for (; !silent.empty() && seconds_since(start) < kSecondsInARound; silent = endpoint.await_acks())
    if (interrupt_check) interrupt_check();
  silent_seconds_ = kSecondsInARound + (silent == silent_ ? silent_seconds_ : 0);
  const std::vector<NetEndpoint::Connection> connections = endpoint.connections();
  const std::vector<int> failed =
      ranks_where(member_.comm.ranks, [&](int peer) { return connections[peer].has_failed; });
  has_failed_ = !failed.empty();
  silent_ = has_failed_ ? failed : silent;
  PeerInfo info;
  if (!silent_.empty()) info.set("silent", silent_[0]);
  return info;
}

std::string NetSetup::path_to(int peer) const {
  const auto end = [&](int rank) {
    return str_cat(endpoints_.at(rank).get("nic"), " of rank ", rank, " on ", infos_.at(rank).get("host"));
  };
  return str_cat("no path leads from ", end(rank_), " to ", end(peer));
}

void NetSetup::warn_of_slow_ways() const {
  const NetContext& net = *next_.net;
  if (next_.on_fabric || net.topology.place_of(rank_) != 0) return;
  std::vector<std::string> warnings;
  if (net.nic.origin == Nic::Origin::kFallback) {
    warnings.push_back(str_cat("rows to other nodes go over TCP, which is slow, because ", net.nic.reason,
                               ". The ranks are on ", net.topology.nodes(), " nodes: ", next_.why_apart,
                               ". To accept TCP without this warning, set FERRY_NIC=", net.nic.name));
  } else if (net.is_staged_unasked) {
    warnings.push_back(str_cat("rows to other nodes pass through host memory, which is slow, because ",
                               net.why_staged,
                               ". To accept that without this warning, set FERRY_GPUDIRECT=0"));
  }
  const int needed = cores_across_nodes(!member_.backend->runs_on_host());
  if (const int cores = allowed_cores().value_or(needed); net.nic.is_rdma() && cores < needed) {
    warnings.push_back(str_cat("across nodes a rank keeps ", needed, " cores busy, and this one may use ",
                               cores, ". Give it more, as with `srun --cpus-per-task ", needed,
                               "` or `mpirun --bind-to none`"));
  }
  static std::atomic_flag has_warned;
  if (warnings.empty() || has_warned.test_and_set()) return;
  for (const std::string& warning : warnings) warn(str_cat("rank ", rank_, ": ", warning));
}

}  // namespace ferry
