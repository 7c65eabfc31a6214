#pragma once

#include <exception>
#include <mutex>
#include <thread>

#include "exchange/membership.h"

namespace ferry {

// A thread that watches the links to the peers, and the clock, and sets the abort word when a step cannot
// end. It makes no CUDA call and takes no lock of the caller's.
class Watchdog {
 public:
  explicit Watchdog(const Membership& member);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  // Tells the peers that this rank has left.
  ~Watchdog();

  // Ends this rank's waits and leaves the exchange for good. The first error given is the one that is kept.
  void give_up(std::exception_ptr error);

  [[nodiscard]] bool gave_up() const;

  // Why a step was aborted.
  [[noreturn]] void throw_cause(const char* call);

 private:
  void watch();
  void note_departure(int peer);
  void check_order();
  void check_clock();
  [[nodiscard]] u64 last_step_of(int rank) const;
  [[nodiscard]] std::string describe(const std::vector<int>& peers) const;
  [[nodiscard]] Board& board(int rank) const { return *member_.boards[rank]; }

  const Membership& member_;
  Descriptor stop_;
  std::mutex mutex_;
  std::vector<int> departed_;
  std::exception_ptr cause_;

  u64 timed_step_ = 0;
  Clock::time_point timed_since_;
  bool warned_ = false;

  std::thread thread_;
};

}  // namespace ferry
