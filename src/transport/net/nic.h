#pragma once

#include <map>
#include <string>
#include <vector>

#include "transport/net/rdma_ports.h"

// Which NIC a rank sends through. Each rank lists what it could use, and all take one link layer.
namespace ferry {

inline constexpr std::string_view kTcp = "TCP";

struct Nic {
  enum class Origin {
    kNamed,     // by the user, so no other may take its place
    kChosen,    // among the RDMA ports
    kFallback,  // TCP that nobody asked of Ferry, which gets a warning
  };

  // As UCX has it: "mlx5_0:1", or for TCP "eth0". Several have commas between them. Empty for TCP on the
  // interface that leads to the peers, until that is known.
  std::string name;
  std::string reason;  // for the choice
  Origin origin = Origin::kNamed;
  std::string link_layer;  // an `RdmaPort`'s or `kTcp`; empty for a port that this host does not list
  int gbps = 0;            // if unknown
  std::vector<int> merit;  // the greater is the better

  [[nodiscard]] bool is_rdma() const { return name.find(':') != std::string::npos; }
};

// For the rank in `place` on its node, the best first. They end with TCP, unless FERRY_NIC names one.
std::vector<Nic> nic_candidates(int place, std::vector<RdmaPort> ports, const Locality& own);

// What a rank tells its peers: the merit of each link layer that it has. Empty if it goes with any.
using LinkOffer = std::map<std::string, std::vector<int>>;
LinkOffer link_offer(const std::vector<Nic>& candidates);

// Those that all the ranks have, by their merit on the rank where that is least. One empty name if all go
// with any. Throws `ResourceError` if there is none.
std::vector<std::string> common_link_layers(const std::map<int, LinkOffer>& offers);

// "rank 0 has InfiniBand or TCP, and rank 8 has TCP", of the first two ranks whose offers differ.
std::string difference_between(const std::map<int, LinkOffer>& offers);

}  // namespace ferry
