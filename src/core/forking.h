#pragma once

#include <pthread.h>
#include <unistd.h>

#include <mutex>

namespace ferry {

// `getpid` without the system call, which would be a twentieth of a small call's time on the host.
inline pid_t this_process() {
  static pid_t process = (::pthread_atfork(nullptr, nullptr, [] { process = ::getpid(); }), ::getpid());
  return process;
}

// The process's one list of things that a forked child must let go of, which `Items::drop_in_child` does.
template <class Items>
class NotInherited {
 public:
  // No fork begins while one of these lives.
  NotInherited() : lock_(shared().mutex) {}

  Items* operator->() const { return &shared().items; }

 private:
  struct Shared {
    std::mutex mutex;
    Items items;
  };

  // Never destroyed, because items are given back until the process ends.
  static Shared& shared() {
    static auto* const kShared = new Shared;
    [[maybe_unused]] static const int kIsRegistered =
        ::pthread_atfork([] { kShared->mutex.lock(); }, [] { kShared->mutex.unlock(); },
                         [] {
                           kShared->items.drop_in_child();
                           kShared->mutex.unlock();
                         });
    return *kShared;
  }

  std::lock_guard<std::mutex> lock_;
};

}  // namespace ferry
