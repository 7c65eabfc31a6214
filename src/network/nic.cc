#include "network/nic.h"

#include <sched.h>

#include <fstream>
#include <functional>
#include <set>

#include "core/text.h"
#include "ferry/system.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
       at.increment(error))
    names.insert(at->path().filename());
  return names;
}

int number_in(const fs::path& file) {
  int number = 0;
  return std::ifstream(file) >> number ? number : -1;
}

}  // namespace

std::vector<RdmaPort> rdma_ports(const fs::path& sysfs) {
  constexpr int kActive = 4;
  std::vector<RdmaPort> infiniband;
  std::vector<RdmaPort> others;
  for (const std::string& name : names_in(sysfs / "class/infiniband")) {
    const fs::path device = sysfs / "class/infiniband" / name;
    for (const std::string& port : names_in(device / "ports")) {
      if (number_in(device / "ports" / port / "state") != kActive) continue;
      std::string link;
      std::ifstream(device / "ports" / port / "link_layer") >> link;
      (link == "InfiniBand" ? infiniband : others)
          .push_back({text(name, ":", port), number_in(device / "device/numa_node")});
    }
  }
  return infiniband.empty() ? others : infiniband;
}

int own_numa_node(const fs::path& sysfs) {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return -1;
  std::set<int> nodes;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    for (const std::string& name : names_in(sysfs / text("devices/system/cpu/cpu", core))) {
      if (name.starts_with("node")) nodes.insert(std::stoi(name.substr(4)));
    }
  }
  return nodes.size() == 1 ? *nodes.begin() : -1;
}

Nic choose_nic(int place, std::vector<RdmaPort> ports, int numa_node, const std::string& interface) {
  std::istringstream listed(env_text("FERRY_NIC").value_or(""));
  std::vector<std::string> names;
  for (std::string name; std::getline(listed >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    if (!name.empty()) names.push_back(name);
  }
  if (!names.empty()) return {names[place % names.size()], "FERRY_NIC names it"};
  if (const auto devices = env_text("UCX_NET_DEVICES")) return {*devices, "UCX_NET_DEVICES names it"};
  if (ports.empty()) return {interface, "this host has no RDMA port that is up", Nic::Origin::kFallback};

  const auto is_near = [&](const RdmaPort& port) { return numa_node >= 0 && port.numa_node == numa_node; };
  const bool any_near = std::ranges::any_of(ports, is_near);
  if (any_near) std::erase_if(ports, std::not_fn(is_near));
  return {ports[place % ports.size()].name,
          any_near ? text("it is on the rank's NUMA node, ", numa_node) : "the ranks take the ports in turn",
          Nic::Origin::kNearest};
}

NicInfo nic_for(int place) {
  const Nic nic = choose_nic(greater(place, 0), rdma_ports(), own_numa_node(), "");
  return {nic.name, nic.reason, nic.is_rdma()};
}

}  // namespace ferry
