#pragma once

#include <string>
#include <vector>

#include "core/patience.h"
#include "ferry/group.h"

namespace ferry {

// The ranks that a wait is for.
struct Late {
  std::vector<int> ranks;
  std::string description;  // with hosts and pids, where they are known

  static Late of(const std::vector<int>& ranks) { return {ranks, ranks_text(ranks)}; }
};

// One wait for peers, outside any step.
class SetupWait {
 public:
  SetupWait(int rank, std::string purpose, Patience patience, InterruptCheck interrupt_check);

  // Call between polls. Looks for interrupts, warns once about `late`, and throws `PeerTimeout` at the limit.
  void tick(const Late& late);

  [[noreturn]] void timed_out(const Late& late) const;

  // Throws `PeerLost`.
  [[noreturn]] void lost(int peer) const;

 private:
  [[nodiscard]] std::string complaint(const Late& late) const;

  int rank_;
  std::string purpose_;
  Patience patience_;
  InterruptCheck interrupt_check_;
  WaitClock clock_;
  double waited_ = 0;
  bool warned_ = false;
};

}  // namespace ferry
