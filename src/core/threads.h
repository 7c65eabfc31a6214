#pragma once

#include <pthread.h>

#include <csignal>

namespace ferry {

// Names the calling thread, and leaves all signals to the program's own threads.
inline void become_background_thread(const char* name) {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), name);
}

}  // namespace ferry
