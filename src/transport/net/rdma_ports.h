#pragma once

#include <filesystem>
#include <string>
#include <vector>

// What Linux says of this host's RDMA ports, and of where they and a rank lie.
namespace ferry {

struct Locality {
  int numa_node = -1;              // if unknown
  std::filesystem::path pci_path;  // from its root complex on, through any switches; empty for a process

  // Of the GPU at `pci_address`. If that is empty or unknown, of the cores that this process may use.
  static Locality of_rank(const std::string& pci_address, const std::filesystem::path& sysfs = "/sys");
};

// The link layer whose transports in UCX raise no events.
inline constexpr std::string_view kEfa = "EFA";

struct RdmaPort {
  std::string name;        // as UCX has it: "mlx5_0:1"
  std::string link_layer;  // "InfiniBand", "RoCE", `kEfa`, or "RDMA" for any other
  int gbps = 0;            // if unknown
  Locality locality;
  bool is_up = false;
};

// Those that are meant for other hosts, by name.
std::vector<RdmaPort> rdma_ports(const std::filesystem::path& sysfs = "/sys");

}  // namespace ferry
