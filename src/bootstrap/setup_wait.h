#pragma once

#include <string>
#include <vector>

#include "core/timeouts.h"
#include "ferry/group.h"

namespace ferry {

// The ranks that a wait is for.
struct Late {
  std::vector<int> ranks;
  std::string description;  // with hosts and pids, where they are known

  static Late of(const std::vector<int>& ranks) { return {ranks, ranks_text(ranks)}; }
};

// For waits once all ranks have come, which a short limit for steps must not cut off.
Timeouts once_all_have_come(Timeouts timeouts);

// Marks this thread as creating an `Exchange`, for the groups of `from_env` and `from_ticket`. No argument
// could tell them, since they are called through any all-gather that the caller has put around them.
class Creation {
 public:
  struct Round {
    Timeouts timeouts;
    bool creates;
    bool is_first;  // of a creation
  };

  explicit Creation(std::optional<double> timeout_seconds);
  Creation(const Creation&) = delete;
  Creation& operator=(const Creation&) = delete;
  ~Creation();

  // Once in each all-gather, whether or not it is part of a creation.
  static Round next_round();

 private:
  std::optional<double> timeout_seconds_;
  bool has_begun_ = false;
  Creation* outer_;
};

// One wait for peers, outside any step.
class SetupWait {
 public:
  static constexpr const char* kHasExited = "has exited; its own output says why";

  SetupWait(int rank, std::string purpose, Timeouts timeouts, InterruptCheck interrupt_check);

  // Call between polls. Looks for interrupts, warns once about `late`, and throws `PeerTimeout` at the limit.
  void tick(const Late& late);

  [[noreturn]] void timed_out(const Late& late) const;

  // Throws `PeerLost`.
  [[noreturn]] void lost(int peer, const std::string& state) const;

 private:
  [[nodiscard]] std::string complaint(const Late& late) const;

  int rank_;
  std::string purpose_;
  Timeouts timeouts_;
  InterruptCheck interrupt_check_;
  WaitClock clock_;
  double waited_ = 0;
  bool warned_ = false;
};

}  // namespace ferry
