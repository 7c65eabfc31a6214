#pragma once

#include "backends/cuda/device/memory.cuh"
#include "protocol/peer_view.h"

namespace ferry::gpu {

// One warp's panel of shared memory. A block keeps as many rows in flight as it has buffers. Aligned copies
// use the TMA engine where there is one, and lane 0 issues them all; other copies go through registers.
//
// The order of use is: reclaim; load, or write to `data`; settle; store any number of times.
class RowBuffer {
 public:
  __device__ RowBuffer(std::byte* data, u64* landed, bool bulk)
      : data_(data), landed_(landed), bulk_(FERRY_HAS_BULK_COPY && bulk) {
#if FERRY_HAS_BULK_COPY
    if (this_lane() == 0) cuda::ptx::mbarrier_init(landed_, 1);
#endif
  }

  [[nodiscard]] __device__ std::byte* data() const { return data_; }

  // Waits until earlier stores have read the buffer.
  __device__ void reclaim() const {
#if FERRY_HAS_BULK_COPY
    if (this_lane() == 0) {
      cuda::ptx::cp_async_bulk_commit_group();
      cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>());
    }
#endif
    // Orders the lanes' own reads of the buffer, and the barrier's set-up, before the next bulk load.
    fence_shared();
  }

  // Orders bulk copies after a signal that a lane has acquired.
  __device__ static void follow_signal() { fence_global(); }

  __device__ void load(const std::byte* from, i32 bytes, CachePolicy policy) {
#if FERRY_HAS_BULK_COPY
    if (fits_bulk(from, bytes)) {
      loading_ = true;
      if (this_lane() != 0) return;
      cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                           cuda::ptx::space_shared, landed_, static_cast<u32>(bytes));
      return bulk_load(data_, from, bytes, landed_, policy);
    }
#endif
    copy_bytes(data_, from, bytes);
  }

  __device__ void load_columns(const Addend& row, const Panel& panel, i32 element_bytes, CachePolicy policy) {
    if (row.stride == element_bytes) return load(row.data, panel.value_bytes, policy);
    copy_elements(data_, row.data, panel.columns, element_bytes, row.stride);
  }

  // Waits for the contents, and makes them visible to every lane and to bulk stores.
  __device__ void settle() {
#if FERRY_HAS_BULK_COPY
    if (loading_) {
      while (!cuda::ptx::mbarrier_try_wait_parity(landed_, phase_)) {
      }
      phase_ ^= 1;
      loading_ = false;
    }
#endif
    fence_shared();
  }

  __device__ void store(std::byte* to, i32 bytes, CachePolicy policy) const {
#if FERRY_HAS_BULK_COPY
    if (fits_bulk(to, bytes)) {
      if (this_lane() == 0) bulk_store(to, data_, bytes, policy);
      return;
    }
#endif
    copy_bytes(to, data_, bytes);
  }

  // Waits until all stores have been made, so that a release by any lane covers them.
  __device__ void flush() const {
#if FERRY_HAS_BULK_COPY
    if (this_lane() == 0) {
      cuda::ptx::cp_async_bulk_commit_group();
      cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>());
    }
#endif
    fence_global();
  }

 private:
  [[nodiscard]] __device__ bool fits_bulk(const std::byte* global, i32 bytes) const {
    return bulk_ && (low_bits(global) | bytes) % 16 == 0;
  }

  __device__ static void fence_shared() {
#if FERRY_HAS_BULK_COPY
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
    __syncwarp();
  }

  __device__ static void fence_global() {
#if FERRY_HAS_BULK_COPY
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
#endif
    __syncwarp();
  }

  std::byte* data_;
  u64* landed_;
  bool bulk_;
  bool loading_ = false;
  u32 phase_ = 0;
};

}  // namespace ferry::gpu
