#include "transport/net/rdma_ports.h"

#include <sched.h>

#include <map>

#include "core/folders.h"
#include "core/text.h"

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

std::string link_layer_of(const fs::path& device, const fs::path& port) {
  std::error_code error;
  if (fs::read_symlink(device / "driver", error).filename() == "efa") return std::string(kEfa);
  std::string layer;
  std::ifstream(port / "link_layer") >> layer;
  return layer == "InfiniBand" ? layer : layer == "Ethernet" ? "RoCE" : "RDMA";
}

// A B200 or B300 board manages its NVSwitches through InfiniBand ports. Only root may read this mark; for
// other users the ports' low rate puts them last. The firmware is slow to answer, so it is asked once.
bool manages_nvswitches(const fs::path& device) {
  thread_local std::map<fs::path, bool> known;
  const auto [entry, is_new] = known.try_emplace(device);
  if (is_new) {
    const std::string product_data = str_cat(std::ifstream(device / "vpd", std::ios::binary).rdbuf());
    entry->second = product_data.find("SMDL=SW_MNG") != std::string::npos;
  }
  return entry->second;
}

}  // namespace

Locality Locality::of_rank(const std::string& pci_address, const fs::path& sysfs) {
  const fs::path card = sysfs / "bus/pci/devices" / pci_address;
  std::error_code error;
  return !pci_address.empty() && fs::exists(card, error) ? locality_of(card, sysfs)
                                                         : Locality{own_numa_node(sysfs)};
}

std::vector<RdmaPort> rdma_ports(const fs::path& sysfs) {
  constexpr int kActive = 4;
  std::vector<RdmaPort> ports;
  for (const std::string& name : names_in(sysfs / "class/infiniband")) {
    const fs::path folder = sysfs / "class/infiniband" / name;
    const fs::path device = folder / "device";
    for (const std::string& number : names_in(folder / "ports")) {
      const fs::path port = folder / "ports" / number;
      const std::string link_layer = link_layer_of(device, port);
      if (link_layer == "InfiniBand" && manages_nvswitches(device)) continue;
      ports.push_back({str_cat(name, ":", number), link_layer, number_in<int>(port / "rate").value_or(0),
                       locality_of(device, sysfs), number_in<int>(port / "state") == kActive});
    }
  }
  return ports;
}

}  // namespace ferry
