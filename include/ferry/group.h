#pragma once

#include <functional>
#include <string>
#include <vector>

namespace ferry {

// Called now and then by a thread that waits for a peer. It may throw to end the wait.
using InterruptCheck = std::function<void()>;

// The ranks that take part, and a way to swap a few bytes among them while an `Exchange` is being built.
class Group {
 public:
  // Collective: takes this rank's blob and returns every rank's, in rank order.
  using AllGather = std::function<std::vector<std::string>(const std::string&)>;

  Group(int rank, int size, AllGather all_gather);

  // Collective. The group that `ferry run`, torchrun, mpirun or srun started; with no launcher, one rank.
  static Group from_env(const InterruptCheck& interrupt_check = {});

  // For a process that replaces a masked rank. `ticket` is the exchange's. Creating an `Exchange` with this
  // group waits until the other ranks admit it.
  static Group from_ticket(const std::string& ticket, int rank, const InterruptCheck& interrupt_check = {});

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& blob) const;

 private:
  int rank_;
  int size_;
  AllGather all_gather_;
};

}  // namespace ferry
