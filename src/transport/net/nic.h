#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace ferry {

// A device as UCX names it: "mlx5_0:1", or for TCP "eth0". Several have commas between them.
struct Nic {
  enum class Origin { kNamed, kNearest, kFallback };

  std::string name;
  std::string reason;  // for the choice
  Origin origin = Origin::kNamed;

  [[nodiscard]] bool is_rdma() const { return name == "all" || name.find(':') != std::string::npos; }
};

// Where a device or a process lies in its host.
struct Locality {
  int numa_node = -1;              // if unknown
  std::filesystem::path pci_path;  // from its root complex on, through any switches; empty for a process

  // Of the GPU at `pci_address`. If that is empty or unknown, of the cores that this process may use.
  static Locality of_rank(const std::string& pci_address, const std::filesystem::path& sysfs = "/sys");
};

struct RdmaPort {
  std::string name;
  Locality locality;
};

// Those that are up, by name. Every rank must reach every other, so InfiniBand ports hide any others.
std::vector<RdmaPort> rdma_ports(const std::filesystem::path& sysfs = "/sys");

// For the rank in `place` on its node: what FERRY_NIC or UCX_NET_DEVICES says, or else one of the nearest
// `ports`, which the ranks take in turn, or else TCP on `interface`.
Nic choose_nic(int place, std::vector<RdmaPort> ports, const Locality& own, const std::string& interface);

}  // namespace ferry
