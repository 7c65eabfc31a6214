#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

// Python ends a daemon thread that asks for the lock during shutdown by unwinding it, which would abort the
// process from inside a destructor. With these, such a thread sleeps until the process has exited.
namespace ferry {
namespace detail {

// The thread's state while it is inside `Unlocked`.
inline thread_local PyThreadState* released_state = nullptr;

// Not inlined, because a function that may not throw runs no destructors before it terminates.
[[gnu::noinline]] inline void take_lock(PyThreadState* state) {
  struct Sleeper {
    bool unwound = true;
    ~Sleeper() {
      while (unwound) ::pause();
    }
  };
  Sleeper sleeper;
  PyEval_RestoreThread(state);
  sleeper.unwound = false;
}

}  // namespace detail

class Unlocked {
 public:
  Unlocked() { detail::released_state = PyEval_SaveThread(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { detail::take_lock(std::exchange(detail::released_state, nullptr)); }
};

template <class Work>
auto unlocked(const Work& work) {
  const Unlocked released;
  return work();
}

// For a callback. It does nothing if the thread holds the lock already.
class Locked {
 public:
  Locked() : state_(std::exchange(detail::released_state, nullptr)) {
    if (state_ != nullptr) detail::take_lock(state_);
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() {
    if (state_ != nullptr) detail::released_state = PyEval_SaveThread();
  }

 private:
  PyThreadState* state_;
};

}  // namespace ferry
