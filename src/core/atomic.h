#pragma once

#include <atomic>

// For host code that shares plain words with other processes and with kernels.
namespace ferry {

template <class T>
T load_acquire(const T& word) {
  return std::atomic_ref<T>(const_cast<T&>(word)).load(std::memory_order_acquire);
}

template <class T>
void store_release(T& word, std::type_identity_t<T> value) {
  std::atomic_ref<T>(word).store(value, std::memory_order_release);
}

template <class T>
void raise_to(T& word, std::type_identity_t<T> value) {
  const std::atomic_ref shared(word);
  for (T seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
  }
}

inline void pause_briefly() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace ferry
