#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

#include "core/base.h"

// A word in shared memory that is 1 while its owner may be asleep. The owner sets it, fences and looks again
// before it sleeps, so either it sees a signal or the signaller sees the bell.
namespace ferry {

inline void ring_doorbell(u32& word) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const std::atomic_ref doorbell(word);
  if (doorbell.load() != 0 && doorbell.exchange(0) != 0)
    ::syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

// For less than a second.
inline void sleep_at_doorbell(u32& word, std::chrono::nanoseconds longest) {
  const timespec slice{0, longest.count()};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, 1, &slice, nullptr, 0);
}

}  // namespace ferry
