#pragma once

#include <cstring>
#include <span>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/base.h"

// Ways to read and write whole cache lines.
namespace ferry::cpu {

inline constexpr i32 kLineBytes = 64;

// The hardware's own prefetcher starts anew in each page.
FERRY_HD void read_ahead(const std::byte* data) {
  constexpr i64 kDistance = 1024;
  __builtin_prefetch(data + kDistance);
}

// A row's ragged ends are ordinary stores, and non-temporal ones would queue behind their misses.
FERRY_HD void fetch_ends(const std::byte* out, i64 bytes) {
  __builtin_prefetch(out, 1);
  __builtin_prefetch(out + bytes - 1, 1);
}

struct CachedStore {
  FERRY_HD static i64 head_bytes(const std::byte* /*out*/) { return 0; }
  FERRY_HD static void line(std::byte* out, const void* from) { std::memcpy(out, from, kLineBytes); }
};

#ifdef __x86_64__
// Writes a line to memory without first reading it, and takes no room in the caches.
struct NonTemporalStore {
  // What comes before the first whole line.
  FERRY_HD static i64 head_bytes(const std::byte* out) {
    return static_cast<i64>((0 - reinterpret_cast<std::uintptr_t>(out)) % kLineBytes);
  }
};

struct NonTemporalBy16 : NonTemporalStore {
  static void line(std::byte* out, const void* from) {
    for (i32 i = 0; i < 4; ++i)
      _mm_stream_si128(reinterpret_cast<__m128i*>(out) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
  }
};

struct NonTemporalBy32 : NonTemporalStore {
  [[gnu::target("avx2")]] static void line(std::byte* out, const void* from) {
    for (i32 i = 0; i < 2; ++i)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(out) + i,
                          _mm256_loadu_si256(static_cast<const __m256i*>(from) + i));
  }
};

struct NonTemporalBy64 : NonTemporalStore {
  [[gnu::target("avx512f")]] static void line(std::byte* out, const void* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(out), _mm512_loadu_si512(from));
  }
};

using PortableNonTemporalStore = NonTemporalBy16;

// No release orders non-temporal stores, so this must come between them and any signal about them.
inline void fence_non_temporal_stores() { _mm_sfence(); }
#else
using PortableNonTemporalStore = CachedStore;

inline void fence_non_temporal_stores() {}
#endif

namespace detail {

inline constexpr i64 kCopyStride = 4 * kLineBytes;

template <class Store>
FERRY_HD void copy_stride(std::byte* out, const std::byte* in, i64 done) {
  const i64 at = done + Store::head_bytes(out);
  for (i64 line = 0; line < kCopyStride; line += kLineBytes) Store::line(out + at + line, in + at + line);
}

template <class Store>
FERRY_HD void copy_ends(std::byte* out, const std::byte* in, i64 done, i64 bytes) {
  const i64 head = min(Store::head_bytes(out), bytes);
  if (head > 0) std::memcpy(out, in, head);
  i64 at = done + head;
  for (; at + kLineBytes <= bytes; at += kLineBytes) Store::line(out + at, in + at);
  if (at < bytes) std::memcpy(out + at, in + at, bytes - at);
}

}  // namespace detail

// Serves every place in one pass, so that reads and writes overlap. Each has its own alignment.
template <class Store>
FERRY_HD void copy_lines(std::span<std::byte* const> outs, std::byte* cached_out, const std::byte* in,
                         i64 bytes) {
  for (const std::byte* out : outs) {
    if (Store::head_bytes(out) != 0 || Store::head_bytes(out + bytes) != 0) fetch_ends(out, bytes);
  }
  i64 done = 0;
  for (; done + kLineBytes + detail::kCopyStride <= bytes; done += detail::kCopyStride) {
    for (i64 line = 0; line < detail::kCopyStride; line += kLineBytes) read_ahead(in + done + line);
    if (cached_out != nullptr) detail::copy_stride<CachedStore>(cached_out, in, done);
    for (std::byte* out : outs) detail::copy_stride<Store>(out, in, done);
  }
  if (cached_out != nullptr) detail::copy_ends<CachedStore>(cached_out, in, done, bytes);
  for (std::byte* out : outs) detail::copy_ends<Store>(out, in, done, bytes);
}

}  // namespace ferry::cpu
