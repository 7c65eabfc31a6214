#include "transport/net/nic.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "core/folders.h"
#include "core/text.h"
#include "ferry/system.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

// That of all the cores that this process may use; -1 if they have several.
int own_numa_node(const fs::path& sysfs) {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return -1;
  std::set<int> nodes;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    for (const std::string& name : names_in(sysfs / str_cat("devices/system/cpu/cpu", core))) {
      if (name.starts_with("node")) nodes.insert(std::stoi(name.substr(4)));
    }
  }
  return nodes.size() == 1 ? *nodes.begin() : -1;
}

Locality locality_of(const fs::path& device, const fs::path& sysfs) {
  std::error_code error;
  const fs::path path = fs::relative(device, sysfs / "devices", error);
  return {number_in<int>(device / "numa_node").value_or(-1),
          path.string().starts_with("pci") ? path : fs::path()};
}

// 0 for nothing in common, 1 for a NUMA node, and more for each level of PCIe.
i64 nearness(const Locality& a, const Locality& b) {
  const i64 levels = std::distance(a.pci_path.begin(), std::ranges::mismatch(a.pci_path, b.pci_path).in1);
  return levels > 0 ? 1 + levels : a.numa_node >= 0 && a.numa_node == b.numa_node ? 1 : 0;
}

}  // namespace

std::vector<RdmaPort> rdma_ports(const fs::path& sysfs) {
  constexpr int kActive = 4;
  std::vector<RdmaPort> infiniband;
  std::vector<RdmaPort> others;
  for (const std::string& name : names_in(sysfs / "class/infiniband")) {
    const fs::path device = sysfs / "class/infiniband" / name;
    for (const std::string& port : names_in(device / "ports")) {
      if (number_in<int>(device / "ports" / port / "state") != kActive) continue;
      std::string link;
      std::ifstream(device / "ports" / port / "link_layer") >> link;
      (link == "InfiniBand" ? infiniband : others)
          .push_back({str_cat(name, ":", port), locality_of(device / "device", sysfs)});
    }
  }
  return infiniband.empty() ? others : infiniband;
}

Locality Locality::of_rank(const std::string& pci_address, const fs::path& sysfs) {
  const fs::path card = sysfs / "bus/pci/devices" / pci_address;
  std::error_code error;
  return !pci_address.empty() && fs::exists(card, error) ? locality_of(card, sysfs)
                                                         : Locality{own_numa_node(sysfs)};
}

Nic choose_nic(int place, std::vector<RdmaPort> ports, const Locality& own, const std::string& interface) {
  std::istringstream listed(env_text("FERRY_NIC").value_or(""));
  std::vector<std::string> names;
  for (std::string name; std::getline(listed >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    if (!name.empty()) names.push_back(name);
  }
  if (!names.empty()) return {names[place % names.size()], "FERRY_NIC names it"};
  if (const auto devices = env_text("UCX_NET_DEVICES")) return {*devices, "UCX_NET_DEVICES names it"};
  if (ports.empty()) return {interface, "this host has no RDMA port that is up", Nic::Origin::kFallback};

  i64 best = 0;
  for (const RdmaPort& port : ports) best = max(best, nearness(own, port.locality));
  std::erase_if(ports, [&](const RdmaPort& port) { return nearness(own, port.locality) < best; });
  return {ports[place % ports.size()].name,
          best > 1    ? "it is the nearest to the rank's GPU on PCIe"
          : best == 1 ? str_cat("it is on the rank's NUMA node, ", own.numa_node)
                      : "the ranks take the ports in turn",
          Nic::Origin::kNearest};
}

NicInfo nic_for(int place) {
  place = max(place, 0);
  const std::vector<GpuInfo> gpus = cuda_info().gpus;
  const Locality own = Locality::of_rank(place < std::ssize(gpus) ? gpus[place].pci_address : "");
  const Nic nic = choose_nic(place, rdma_ports(), own, "");
  return {nic.name, nic.reason, nic.is_rdma()};
}

}  // namespace ferry
