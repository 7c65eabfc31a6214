#pragma once

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <optional>

namespace ferry {

// Names the calling thread, and leaves all signals to the program's own threads.
inline void become_background_thread(const char* name) {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), name);
}

// How many the calling thread may run on. Empty if Linux does not say.
inline std::optional<int> allowed_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return std::nullopt;
  return CPU_COUNT(&allowed);
}

}  // namespace ferry
