#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <utility>

#include "core/text.h"

namespace ferry {

using Clock = std::chrono::steady_clock;

// The longest that a waiting thread sleeps before it looks for interrupts and lost peers.
inline constexpr std::chrono::milliseconds kWaitSlice{50};

inline i64 nanoseconds_now() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// For news that is on its way. The caller goes on whether or not it has come.
template <class HasCome>
void await_briefly(double most_seconds, Clock::duration pause, HasCome has_come) {
  for (const auto start = Clock::now(); !has_come() && seconds_since(start) < most_seconds;)
    std::this_thread::sleep_for(pause);
}

// Times a wait that takes a turn in every slice. Time in which this process was stopped is left out.
class WaitClock {
 public:
  double seconds_since_last_turn() {
    const auto now = Clock::now();
    const auto passed = std::min<Clock::duration>(now - std::exchange(last_turn_, now), 4 * kWaitSlice);
    return std::chrono::duration<double>(passed).count();
  }

 private:
  Clock::time_point last_turn_ = Clock::now();
};

// A slow peer is not a dead peer: a wait warns once, and gives up only much later.
struct Timeouts {
  double warn_seconds;
  double limit_seconds;
  const char* setting = "FERRY_TIMEOUT";  // what raises the limit

  static Timeouts from_env() {
    return {env_number("FERRY_WARN_AFTER", 0).value_or(30),
            env_number("FERRY_TIMEOUT", 0.001).value_or(1800)};
  }
};

// How long a host or a NIC may be silent before it counts as cut off.
inline double link_timeout_seconds() { return env_number("FERRY_LINK_TIMEOUT", 1).value_or(20); }

inline void warn(const std::string& message) { (void)std::fprintf(stderr, "ferry: %s\n", message.c_str()); }

}  // namespace ferry
