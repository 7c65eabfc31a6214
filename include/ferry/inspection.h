#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the flight recorders of running exchanges hold. Times are nanoseconds on the host's monotonic clock.
namespace ferry {

// A call as its host made it.
struct CallEvent {
  std::uint64_t number = 0;
  std::string name;
  std::string details;  // as in "128 tokens of 7168 bfloat16, padded layout"
  std::string error;    // the class of what it threw
  std::int64_t begin = 0;
  std::int64_t end = 0;  // 0 while it lasts
};

// A step as its device took it, in a graph replay too. Steps of one number meet one another.
struct StepEvent {
  std::uint64_t number = 0;
  std::string name;
  std::string outcome;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct RankReport {
  int rank = 0;
  int pid = 0;
  std::string host;
  std::string device;
  // "running", "waiting", "creating", "regrouping", "halted", "silent", "closed", "dead", "gave up",
  // "masked" or "cut off"
  std::string state;
  std::uint64_t finished = 0;    // its last step
  std::uint64_t waiting_in = 0;  // the step that is held up, or 0
  std::string waiting_step;      // that step's name
  bool gated = false;            // it waits for its own ready signals
  std::vector<int> waits_for;    // or, if it has halted, the ranks that it blames
  std::vector<CallEvent> calls;  // oldest first
  std::vector<StepEvent> steps;
};

struct ExchangeReport {
  std::string name;  // empty while it is being created
  int size = 0;
  std::vector<RankReport> ranks;  // those that were found
};

// The exchanges that this user's processes on this host hold, or those of one process. It only reads, and
// works on processes that are stuck or stopped.
[[nodiscard]] std::vector<ExchangeReport> inspect_exchanges(int pid = 0);

}  // namespace ferry
