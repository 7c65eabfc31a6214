#include "transport/net/topology.h"

#include <algorithm>
#include <utility>

#include "core/ranks.h"

namespace ferry {

Topology::Topology(int ranks, const std::vector<int>& members, FunctionRef<bool(int, int)> apart)
    : node_of_(ranks, -1), place_of_(ranks, -1) {
  for (const int rank : members) {
    auto node = std::ranges::find_if(ranks_of_, [&](const std::vector<int>& others) {
      return std::ranges::none_of(others, [&](int other) { return apart(other, rank); });
    });
    if (node == ranks_of_.end()) node = ranks_of_.emplace(node);
    node_of_[rank] = static_cast<int>(node - ranks_of_.begin());
    place_of_[rank] = static_cast<int>(node->size());
    node->push_back(rank);
  }
  for (int before = 0; const std::vector<int>& node : ranks_of_)
    ranks_before_.push_back(std::exchange(before, before + static_cast<int>(node.size())));
}

std::vector<int> Topology::remote_from(int rank) const {
  return ranks_where(static_cast<int>(node_of_.size()), [&](int peer) { return are_apart(rank, peer); });
}

int Topology::gateway(int home, int node) const {
  const std::vector<int>& ranks = ranks_of_[node];
  return ranks[(ranks_before_[node_of_[home]] + place_of_[home]) % ranks.size()];
}

std::vector<int> Topology::homes_served_by(int rank) const {
  std::vector<int> homes = remote_from(rank);
  std::erase_if(homes, [&](int home) { return gateway(home, node_of_[rank]) != rank; });
  return homes;
}

}  // namespace ferry
