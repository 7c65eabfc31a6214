#pragma once

#include <thread>

#include "core/timeouts.h"

namespace ferry {

// Paces a thread that nothing can wake. It spins after work, and sleeps longer the longer that none has come.
class Poller {
 public:
  explicit Poller(std::chrono::microseconds longest_sleep) : longest_sleep_(longest_sleep) {}

  void pause(bool found_work) {
    constexpr std::chrono::microseconds kSpin{1000};
    if (found_work) {
      last_work_ = Clock::now();
    } else if (const std::chrono::nanoseconds idle = Clock::now() - last_work_; idle < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(idle / 16, longest_sleep_));
    }
  }

 private:
  std::chrono::nanoseconds longest_sleep_;
  Clock::time_point last_work_ = Clock::now();
};

}  // namespace ferry
