#pragma once

#include <vector>

#include "core/function_ref.h"

namespace ferry {

// Which ranks share memory. A node is a set of ranks that can all map one another's windows.
class Topology {
 public:
  Topology() = default;

  // Each of the `members`, which are rising, joins the first node from which nothing keeps it `apart`, which
  // takes the lower rank first.
  Topology(int ranks, const std::vector<int>& members, FunctionRef<bool(int, int)> apart);

  [[nodiscard]] int nodes() const { return static_cast<int>(ranks_of_.size()); }
  [[nodiscard]] int node_of(int rank) const { return node_of_[rank]; }  // -1 if it is masked
  [[nodiscard]] const std::vector<int>& nodes_by_rank() const { return node_of_; }
  [[nodiscard]] const std::vector<int>& ranks_of(int node) const { return ranks_of_[node]; }
  [[nodiscard]] int place_of(int rank) const { return place_of_[rank]; }  // among its node's ranks

  [[nodiscard]] bool are_apart(int rank, int peer) const {
    return node_of_[rank] >= 0 && node_of_[peer] >= 0 && node_of_[rank] != node_of_[peer];
  }
  [[nodiscard]] std::vector<int> remote_from(int rank) const;

  // The rank of another `node` through which the rows of `home` enter it and leave it. Between equal nodes
  // that is the rank in the same place, whose NIC is on the same rail; otherwise homes are dealt in turn.
  [[nodiscard]] int gateway(int home, int node) const;
  [[nodiscard]] std::vector<int> homes_served_by(int rank) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> place_of_;
  std::vector<int> ranks_before_;  // by node
  std::vector<std::vector<int>> ranks_of_;
};

}  // namespace ferry
