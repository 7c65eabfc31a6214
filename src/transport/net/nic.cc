#include "transport/net/nic.h"

#include <algorithm>

#include "core/name_filter.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "transport/net/locked_memory.h"

namespace ferry {
namespace {

// Of those that are up.
std::vector<RdmaPort> passing(const NameFilter& filter, std::vector<RdmaPort> ports) {
  std::erase_if(ports, [&](const RdmaPort& port) { return !port.is_up || !filter.passes(port.name); });
  return ports;
}

Nic named(const std::string& name, const std::string& variable) {
  Nic nic{name, variable + " names it"};
  if (!nic.is_rdma()) nic.link_layer = kTcp;
  return nic;
}

Nic tcp_because(const std::string& reason) { return {"", reason, Nic::Origin::kFallback, std::string(kTcp)}; }

// Ports for storage and management are slower than those for the GPUs, and may be as near. So a port with
// under half the best rate comes last. Among the others nearness counts, and then the rate.
Nic rate(const RdmaPort& port, const Locality& own, int best_gbps) {
  const std::filesystem::path& path = own.pci_path;
  const auto pci_levels =
      static_cast<int>(std::distance(path.begin(), std::ranges::mismatch(path, port.locality.pci_path).in1));
  const bool shares_numa_node = own.numa_node >= 0 && own.numa_node == port.locality.numa_node;
  const bool is_fast = port.gbps == 0 || 2 * port.gbps >= best_gbps;
  return {port.name,
          pci_levels > 0     ? "it is the nearest to the rank's GPU on PCIe"
          : shares_numa_node ? str_cat("it is on the rank's NUMA node, ", own.numa_node)
                             : "the ranks take the ports in turn",
          Nic::Origin::kChosen,
          port.link_layer,
          port.gbps,
          {is_fast ? 1 : 0, pci_levels, shares_numa_node ? 1 : 0, port.gbps}};
}

// Ranks take equal ports in turn. `setting` is what has narrowed the ports down, if anything has.
std::vector<Nic> ranked(int place, const std::vector<RdmaPort>& ports, const Locality& own,
                        const std::string& setting = {}) {
  int best_gbps = 0;
  for (const RdmaPort& port : ports) best_gbps = max(best_gbps, port.gbps);
  std::map<std::pair<std::vector<int>, std::string>, std::vector<Nic>, std::greater<>> equals;
  for (const RdmaPort& port : ports) {
    Nic nic = rate(port, own, best_gbps);
    if (!setting.empty()) nic.reason += ", of those that " + setting + " allows";
    equals[{nic.merit, nic.link_layer}].push_back(nic);
  }
  std::vector<Nic> nics;
  for (const auto& [merit, each] : equals)
    std::ranges::rotate_copy(each, each.begin() + place % std::ssize(each), std::back_inserter(nics));
  nics.push_back(tcp_because(setting.empty() ? "this host has no RDMA port that is up"
                                             : setting + " allows no RDMA port that is up"));
  return nics;
}

// Of a list of whole names a node's ranks take one each. Any other value is a filter, as NCCL's are.
std::vector<Nic> by_ferry_nic(const std::string& value, int place, const std::vector<RdmaPort>& ports,
                              const Locality& own) {
  const std::vector<std::string> names = split(value, ',');
  if (!value.starts_with('^') && !value.starts_with('=')) {
    const std::string& name = names[place % names.size()];
    const NameFilter whole("=" + name);
    const auto is_it = [&](const RdmaPort& port) { return whole.passes(port.name); };
    if (const auto first = std::ranges::find_if(ports, is_it); first != ports.end()) {
      const std::vector<RdmaPort> up = passing(whole, ports);
      const RdmaPort& port = up.empty() ? *first : up[0];
      return {{port.name, str_cat("FERRY_NIC names it", up.empty() ? ", though it is down" : ""),
               Nic::Origin::kNamed, port.link_layer, port.gbps}};
    }
    const bool is_prefix = name.find(':') == std::string::npos && !passing(NameFilter(name), ports).empty();
    if (!is_prefix) return {named(name, "FERRY_NIC")};
  }
  return ranked(place, passing(NameFilter(value), ports), own, "FERRY_NIC");
}

// Clouds' recipes for MPI name only an interface there, which says nothing of what the user wants of Ferry.
std::vector<Nic> by_ucx_net_devices(const std::string& value, int place, const std::vector<RdmaPort>& ports,
                                    const Locality& own) {
  const bool excludes = value.starts_with('^');
  const auto allowed = passing(NameFilter(excludes ? "^=" + value.substr(1) : "=" + value), ports);
  if (excludes || !allowed.empty()) return ranked(place, allowed, own, "UCX_NET_DEVICES");
  Nic nic = named(value, "UCX_NET_DEVICES");
  if (!nic.is_rdma() && !ports.empty()) {
    nic.reason = str_cat("UCX_NET_DEVICES is ", value, ", though the RDMA port ", ports[0].name,
                         " is up (unset it, or name the ports in FERRY_NIC)");
    nic.origin = Nic::Origin::kFallback;
  }
  return {nic};
}

std::string link_layers_in(const LinkOffer& offer) {
  std::vector<std::string> layers;
  for (const auto& [layer, merit] : offer) layers.push_back(layer);
  return joined(layers, ", ", " or ");
}

// The first rank that has an offer, and the first whose link layers are others.
std::vector<int> first_to_differ(const std::map<int, LinkOffer>& offers) {
  std::vector<int> ranks;
  for (const auto& [rank, offer] : offers) {
    if (offer.empty() || ranks.size() == 2) continue;
    if (ranks.empty() || link_layers_in(offer) != link_layers_in(offers.at(ranks[0]))) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<Nic> nic_candidates(int place, std::vector<RdmaPort> ports, const Locality& own) {
  if (const std::string value = env_text("FERRY_NIC").value_or(""); !split(value, ',').empty())
    return by_ferry_nic(value, place, ports, own);
  std::erase_if(ports, [](const RdmaPort& port) { return !port.is_up; });
  if (const std::string value = env_text("UCX_NET_DEVICES").value_or("all"); value != "all")
    return by_ucx_net_devices(value, place, ports, own);
  if (const auto value = env_text("NCCL_IB_HCA"); value && !ports.empty())
    return ranked(place, passing(NameFilter(*value), std::move(ports)), own, "NCCL_IB_HCA");
  return ranked(place, ports, own);
}

// Of two link layers with equal ports, that with more of them is the one meant for the GPUs.
LinkOffer link_offer(const std::vector<Nic>& candidates) {
  LinkOffer offer;
  for (const Nic& nic : candidates) {
    if (nic.link_layer.empty() || offer.contains(nic.link_layer)) continue;
    const auto is_equal = [&](const Nic& other) {
      return other.link_layer == nic.link_layer && other.merit == nic.merit;
    };
    std::vector<int>& merit = offer[nic.link_layer] = nic.merit;
    if (!merit.empty()) merit.push_back(static_cast<int>(std::ranges::count_if(candidates, is_equal)));
  }
  return offer;
}

std::vector<std::string> common_link_layers(const std::map<int, LinkOffer>& offers) {
  std::optional<LinkOffer> common;
  for (const auto& [rank, offer] : offers) {
    if (offer.empty()) continue;
    if (!common) common = offer;
    std::erase_if(*common, [&](const auto& each) { return !offer.contains(each.first); });
    for (auto& [layer, merit] : *common) merit = std::min(merit, offer.at(layer));
  }
  if (!common) return {""};
  if (common->empty()) {
    throw ResourceError(str_cat("the ranks have no kind of NIC in common: ", difference_between(offers),
                                "; give them the same kind with FERRY_NIC"),
                        first_to_differ(offers));
  }
  std::vector<std::string> layers;
  for (const auto& [layer, merit] : *common) layers.push_back(layer);
  std::ranges::sort(layers, [&](const std::string& a, const std::string& b) {
    return common->at(a) != common->at(b) ? common->at(a) > common->at(b) : a < b;
  });
  return layers;
}

std::string difference_between(const std::map<int, LinkOffer>& offers) {
  std::vector<std::string> parts;
  for (const int rank : first_to_differ(offers))
    parts.push_back(str_cat("rank ", rank, " has ", link_layers_in(offers.at(rank))));
  return joined(parts, ", and ");
}

NicInfo nic_for(int place) {
  place = max(place, 0);
  const std::vector<GpuInfo> gpus = cuda_info().gpus;
  const Locality own = Locality::of_rank(place < std::ssize(gpus) ? gpus[place].pci_address : "");
  const std::vector<Nic> nics = nic_candidates(place, rdma_ports(), own);
  const std::string link_layer = common_link_layers({{0, link_offer(nics)}}).front();
  const Nic& nic = *std::ranges::find(nics, link_layer, &Nic::link_layer);
  return {nic.name, nic.reason, nic.is_rdma(), nic.is_rdma() ? lack_of_locked_memory() : ""};
}

}  // namespace ferry
