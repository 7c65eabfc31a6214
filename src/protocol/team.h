#pragma once

#include "core/base.h"

namespace ferry {

// The threads that run a piece of shared code together: a block or a grid on the GPU, one thread on the CPU.
struct Team {
  i32 index = 0;
  i32 size = 1;

  // The same threads, numbered from another of them, so that several short jobs run side by side.
  [[nodiscard]] FERRY_HD Team turned(i32 eighths) const {
    return {(index + size - size / 8 * eighths) % size, size};
  }

#ifdef __CUDA_ARCH__
  // For a block only.
  __device__ static void sync() { __syncthreads(); }

  // Updates of words that several of the threads may make at once.
  __device__ static void set_bits(u32& word, u32 bits) { atomicOr(&word, bits); }
  __device__ static void add(i32& word, i32 value) { atomicAdd(&word, value); }
  __device__ static void add(i64& word, i64 value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&word), value);
  }
  __device__ static void lower_to(i32& word, i32 value) { atomicMin(&word, value); }
  __device__ static i32 exchange(i32& word, i32 value) { return atomicExch(&word, value); }
#else
  static void sync() {}
  static void set_bits(u32& word, u32 bits) { word |= bits; }
  static void add(i32& word, i32 value) { word += value; }
  static void add(i64& word, i64 value) { word += value; }
  static void lower_to(i32& word, i32 value) { word = lesser(word, value); }

  static i32 exchange(i32& word, i32 value) {
    const i32 old = word;
    word = value;
    return old;
  }
#endif
};

}  // namespace ferry
