#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "device/cuda/warp.cuh"

// Loads, stores and bulk copies that carry an L2 policy, which `cuda::ptx` does not offer for all of them.
namespace ferry::gpu {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopy = true;
#else
constexpr bool kHasBulkCopy = false;
#endif

// On sm_120 a bulk copy that names the cluster's memory becomes a call into the driver's code. Compilers
// before CUDA 12.8 know neither that card nor the other name.
#if CUDART_VERSION >= 12080
#define FERRY_OWN_SHARED "shared::cta"
#else
#define FERRY_OWN_SHARED "shared::cluster"
#endif

inline constexpr i32 kLineBytes = 128;

template <class T>
__device__ __forceinline__ cuda::atomic_ref<T, cuda::thread_scope_system> system_word(const T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(const_cast<T&>(word));
}

// A word of shared memory by which a block's warps signal one another.
template <class T>
__device__ __forceinline__ cuda::atomic_ref<T, cuda::thread_scope_block> block_word(T& word) {
  __builtin_assume(__isShared(static_cast<void*>(&word)));
  return cuda::atomic_ref<T, cuda::thread_scope_block>(word);
}

// Between two polls, so that the warps that work get the SM's issue slots.
__device__ __forceinline__ void pause_polling() { __nanosleep(20); }

// Starts to bring a sector into the SM's L1 cache.
__device__ __forceinline__ void prefetch_nearby(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// The same for a range, by a warp.
__device__ __forceinline__ void prefetch_nearby(const void* global, i32 bytes) {
  constexpr i32 kSectorBytes = 32;
  for_range(this_lane() * kSectorBytes, bytes, kWarpLanes * kSectorBytes,
            [&](i32 at) { prefetch_nearby(static_cast<const std::byte*>(global) + at); });
}

// The same for a short row in each lane. A null matrix has none.
__device__ __forceinline__ void prefetch_rows(const Matrix& matrix, i32 first, i32 rows, i32 columns) {
  if (matrix.data == nullptr || this_lane() >= rows || columns == 0) return;
  prefetch_nearby(matrix.at(first + this_lane(), 0));
  prefetch_nearby(matrix.at(first + this_lane(), columns - 1));
}

struct CachePolicy {
  u64 bits;

  __device__ static CachePolicy of(L2Policy keep) {
    u64 normal = 0;
    u64 briefly = 0;
    u64 lasting = 0;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(briefly));
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(lasting));
    return {keep == L2Policy::kEvictFirst ? briefly : keep == L2Policy::kEvictLast ? lasting : normal};
  }

  // Column-major scales share each sector among eight rows, so they should stay in L2 until all have come. On
  // an H100 that saves 5 to 10% of a dispatch of 128 tokens.
  __device__ static CachePolicy for_scales(bool to_outputs, const Matrix& outputs) {
    return of(to_outputs && outputs.column_stride > sizeof(u32) ? L2Policy::kEvictLast : L2Policy::kNormal);
  }
};

__device__ __forceinline__ u32 low_bits(const void* pointer) {
  return static_cast<u32>(reinterpret_cast<u64>(pointer));
}

// With no branch, so that a run of these is issued back to back.
__device__ __forceinline__ void load_vector_if(bool wanted, uint4& value, const std::byte* global,
                                               CachePolicy policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(global), "l"(policy.bits), "r"(static_cast<u32>(wanted)));
}

// `value`, but only once all of `loaded` have come. To save registers the assembler may otherwise start some
// loads after a sum that waits for the first, which doubles the wait. It must not know that `offset` is >= 0.
// After changing a sum, check with `cuobjdump` that its loads stay together, and with `-Xptxas -v` that it
// spills no register.
template <i32 kCount>
__device__ __forceinline__ float after_loads(float value, const uint4 (&loaded)[kCount], i32 offset) {
  u32 bits = 0;
#pragma unroll
  for (const uint4& vector : loaded) bits |= vector.x;
  return __uint_as_float(__float_as_uint(value) | (bits & static_cast<u32>(offset >> 31)));
}

__device__ __forceinline__ void store_vector(std::byte* global, uint4 value, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(global), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy.bits)
               : "memory");
}

// With no branch.
__device__ __forceinline__ void store_vector_if(bool wanted, std::byte* global, uint4 value,
                                                CachePolicy policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "@p st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5; }" ::"l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy.bits), "r"(static_cast<u32>(wanted))
      : "memory");
}

__device__ __forceinline__ void store_word(std::byte* global, u32 value, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.u32 [%0], %1, %2;" ::"l"(global), "r"(value), "l"(policy.bits)
               : "memory");
}

// Tells L2 that a whole line will not be read again, which saves writing it back to memory.
__device__ __forceinline__ void discard_line(const std::byte* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

__device__ __forceinline__ u32 shared_address(const void* shared) {
  return static_cast<u32>(__cvta_generic_to_shared(shared));
}

// The same place in shared memory. The assembler otherwise saves the register that would hold its address,
// and works it out at each use from a special register, which is slow to read.
template <class T>
__device__ __forceinline__ T* kept_address(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
}

__device__ __forceinline__ void bulk_load(std::byte* shared, const std::byte* global, i32 bytes,
                                          u64* mbarrier, CachePolicy policy) {
  if constexpr (!kHasBulkCopy) return;
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)),
               "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk." FERRY_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
               "[%3], %4;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(mbarrier)), "l"(policy.bits)
               : "memory");
}

__device__ __forceinline__ void bulk_store(std::byte* global, const std::byte* shared, i32 bytes,
                                           CachePolicy policy) {
  if constexpr (!kHasBulkCopy) return;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes), "l"(policy.bits)
               : "memory");
}

// A warp copies `count` words, `stride` bytes apart at the source, with `kBatch` loads in flight in each
// lane.
template <class Word, i32 kBatch>
__device__ __forceinline__ void copy_words(std::byte* to, const std::byte* from, i32 count, i64 stride) {
#pragma unroll 1
  for (i32 first = this_lane(); first < count; first += kBatch * kWarpLanes) {
    Word batch[kBatch];
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      batch[i] = *reinterpret_cast<const Word*>(from + min(first + i * kWarpLanes, count - 1) * stride);
    }
#pragma unroll
    for (i32 i = 0; i < kBatch; ++i) {
      if (first + i * kWarpLanes < count) reinterpret_cast<Word*>(to)[first + i * kWarpLanes] = batch[i];
    }
  }
}

// A warp copies `count` elements of 1, 2 or 4 bytes, `stride` bytes apart at the source.
__device__ __forceinline__ void copy_elements(std::byte* to, const std::byte* from, i32 count, i32 width,
                                              i64 stride) {
  if (width == 4) return copy_words<u32, 2>(to, from, count, stride);
  if (width == 2) return copy_words<u16, 2>(to, from, count, stride);
  copy_words<u8, 2>(to, from, count, stride);
}

// A warp copies bytes in the widest words that the two addresses allow.
inline __device__ __noinline__ void copy_bytes(std::byte* to, const std::byte* from, i32 bytes) {
  const u32 misalignment = low_bits(to) | low_bits(from);
  const i32 shift = misalignment % 16 == 0 ? 4 : __ffs(static_cast<i32>(misalignment | 4)) - 1;
  if (shift == 4) {
    copy_words<uint4, 4>(to, from, bytes >> 4, 16);
  } else {
    copy_elements(to, from, bytes >> shift, 1 << shift, 1 << shift);
  }
  const i32 tail = (bytes >> shift << shift) + this_lane();
  if (tail < bytes) to[tail] = from[tail];
}

// A warp starts to copy aligned vectors to shared memory. Pairs with `await_staged`.
__device__ __forceinline__ void stage_vectors(std::byte* shared, const std::byte* global, i32 bytes) {
  for_range(16 * this_lane(), bytes, 16 * kWarpLanes, [&](i32 at) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared + at)),
                 "l"(global + at)
                 : "memory");
  });
}

// The same for any values, `stride` bytes apart.
inline __device__ __noinline__ void stage_columns(std::byte* shared, const std::byte* global, i32 count,
                                                  i32 width, i32 stride) {
  if (stride != width) return copy_elements(shared, global, count, width, stride);
  const i32 whole = low_bits(global) % 16 == 0 ? count * width & ~15 : 0;
  stage_vectors(shared, global, whole);
  copy_bytes(shared + whole, global + whole, count * width - whole);
}

__device__ __forceinline__ void await_staged() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One lane writes the first `count` bytes of a vector.
inline __device__ __noinline__ void store_bytes(std::byte* to, uint4 vector, i32 count) {
  for_range(0, count, 1, [&](i32 at) {
    const u32 word = at < 8 ? (at < 4 ? vector.x : vector.y) : (at < 12 ? vector.z : vector.w);
    to[at] = static_cast<std::byte>(word >> (at % 4 * 8));
  });
}

// As much of a vector as a row has left, at any address.
__device__ __forceinline__ void store_vector_part(std::byte* to, uint4 vector, i32 bytes_left,
                                                  CachePolicy policy) {
  if (bytes_left >= 16 && low_bits(to) % 16 == 0) {
    store_vector(to, vector, policy);
  } else if (bytes_left > 0) {
    store_bytes(to, vector, min(16, bytes_left));
  }
}

// By a warp.
__device__ __forceinline__ void zero_bytes(std::byte* to, i32 bytes) {
  const i32 vectors = low_bits(to) % 16 == 0 ? bytes / 16 : 0;
  for (i32 at = this_lane(); at < vectors; at += kWarpLanes) reinterpret_cast<uint4*>(to)[at] = {};
  for (i32 at = 16 * vectors + this_lane(); at < bytes; at += kWarpLanes) to[at] = {};
}

}  // namespace ferry::gpu
