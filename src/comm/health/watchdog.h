#pragma once

#include <mutex>
#include <thread>

#include "comm/health/remote_monitor.h"

namespace ferry {

// A thread that watches one generation's links and control blocks, and the clock, and sets the abort word
// when a step cannot end. It makes no CUDA call and takes no lock of the caller's.
class Watchdog {
 public:
  explicit Watchdog(const Membership& member);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  // Ends the thread, so that the membership may change.
  void stop();

  // Ends this rank's waits and its steps in this generation, and tells its peers. Returns why.
  const Cause& halt();

  // The same through this rank's own fault, which also takes it out of the exchange.
  void give_up(const std::string& reason);

  [[nodiscard]] bool halted() const { return halted_; }

  // Looks at the control blocks now. True if any member has halted, or has gone and cannot just be left out.
  bool sees_trouble();

  // Reads the heartbeats that have come from other nodes, which the thread may not have got to yet.
  void catch_up();

 private:
  void watch();
  void await_trouble();

  // These need the lock.
  void read_links();
  bool read_link(int peer);
  bool look();
  void await_news_of_the_lost(std::unique_lock<std::mutex>& lock);
  bool exclude(int peer);
  void note_activity();
  void check_clock(double seconds_passed);
  [[nodiscard]] std::vector<int> late_ranks(u64 step, double silence) const;
  bool mask_late(std::vector<int> late, const std::string& complaint);
  void halt_for(Cause cause);
  void leave(const std::string& reason);

  const Membership& member_;
  ControlBlock& own_;
  ControlBlocks control_blocks_;
  std::optional<RemoteMonitor> remote_monitor_;
  Descriptor stop_;
  std::mutex mutex_;
  Cause cause_;
  std::atomic<bool> halted_ = false;

  std::vector<int> links_;                                    // by peer; -1 once it has ended
  std::vector<std::optional<Clock::time_point>> hung_up_at_;  // by peer
  u64 timed_step_ = 0;
  u64 timed_progress_ = 0;
  double waited_ = 0;
  bool warned_ = false;

  std::thread thread_;
};

}  // namespace ferry
