#pragma once

#include "core/atomic.h"
#include "core/base.h"

#ifdef __CUDACC__
#include "device/cuda/link_model.cuh"
#include "device/cuda/memory.cuh"
#endif

// The loads, stores and fences by which ranks order their writes to one another's memory. A CPU makes the
// relaxed ones acquire and release, which costs it nothing.
//
// All are at system scope, even between ranks that share a GPU. On an H200, device scope would save about 2
// microseconds a call at 1 token, and nothing on a large batch.
namespace ferry {

#ifdef __CUDA_ARCH__
__device__ __forceinline__ void signal_release(auto& word, auto value) {
  gpu::link_model::round_trip();
  gpu::link_model::one_way();
  gpu::system_word(word).store(value, cuda::memory_order_release);
}
__device__ __forceinline__ void signal_relaxed(auto& word, auto value) {
  gpu::link_model::one_way();
  gpu::system_word(word).store(value, cuda::memory_order_relaxed);
}
__device__ __forceinline__ auto read_relaxed(const auto& word) {
  return gpu::system_word(word).load(cuda::memory_order_relaxed);
}
__device__ __forceinline__ auto read_acquire(const auto& word) {
  return gpu::system_word(word).load(cuda::memory_order_acquire);
}
__device__ __forceinline__ void fence_system() { __threadfence_system(); }
#else
FERRY_HD void signal_release(auto& word, auto value) { store_release(word, value); }
FERRY_HD void signal_relaxed(auto& word, auto value) { store_release(word, value); }
FERRY_HD auto read_relaxed(const auto& word) { return load_acquire(word); }
FERRY_HD auto read_acquire(const auto& word) { return load_acquire(word); }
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
