#pragma once

#ifdef __CUDACC__
#include <cuda/atomic>
#include <cuda/ptx>
#endif

#include "core/atomic.h"
#include "core/base.h"

// The loads, stores and fences by which ranks order their writes to one another's memory, at system scope. A
// CPU makes the relaxed ones acquire and release, which costs it nothing.
namespace ferry {

#ifdef __CUDA_ARCH__
template <class T>
__device__ __forceinline__ void signal_release(T& word, std::type_identity_t<T> value) {
  cuda::atomic_ref<T, cuda::thread_scope_system>(word).store(value, cuda::memory_order_release);
}

template <class T>
__device__ __forceinline__ void signal_relaxed(T& word, std::type_identity_t<T> value) {
  cuda::atomic_ref<T, cuda::thread_scope_system>(word).store(value, cuda::memory_order_relaxed);
}

template <class T>
__device__ __forceinline__ T read_relaxed(const T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(const_cast<T&>(word))
      .load(cuda::memory_order_relaxed);
}

template <class T>
__device__ __forceinline__ T read_acquire(const T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(const_cast<T&>(word))
      .load(cuda::memory_order_acquire);
}

__device__ __forceinline__ void fence_system() { __threadfence_system(); }
#else
template <class T>
FERRY_HD void signal_release(T& word, std::type_identity_t<T> value) {
  store_release(word, value);
}

template <class T>
FERRY_HD void signal_relaxed(T& word, std::type_identity_t<T> value) {
  store_release(word, value);
}

template <class T>
FERRY_HD T read_relaxed(const T& word) {
  return load_acquire(word);
}

template <class T>
FERRY_HD T read_acquire(const T& word) {
  return load_acquire(word);
}

FERRY_HD void fence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
#endif

// Acquires if the word has reached `value`. On a GPU that empties the SM's L1 cache, which a poll that finds
// nothing should leave to the warps that work.
FERRY_HD bool has_reached(const u64& word, u64 value) {
#if __CUDA_ARCH__ >= 900 && __cccl_ptx_isa >= 860
  if (read_relaxed(word) < value) return false;
  asm volatile("fence.acquire.sys;" ::: "memory");
  return true;
#else
  return read_acquire(word) >= value;
#endif
}

}  // namespace ferry
