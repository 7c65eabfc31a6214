#pragma once

#include "device/addend.h"
#include "device/cuda/mbarrier.cuh"

namespace ferry::gpu {

// One warp's part of shared memory. A block keeps as many rows in flight as it has buffers. Aligned copies
// use the TMA engine where there is one; other copies go through the lanes.
//
// The order of use is: `wait_store_read`; load any number of times, or write to `data`; settle; store any
// number of times.
class RowBuffer {
 public:
  __device__ RowBuffer(std::byte* data, Mbarrier* mbarrier, bool bulk)
      : data_(data), mbarrier_(mbarrier), bulk_(bulk) {
    if (kHasBulkCopy && this_lane() == 0) mbarrier_->init(1);
  }

  [[nodiscard]] __device__ std::byte* data() const { return data_; }

  // Waits until earlier stores have read the buffer.
  __device__ void wait_store_read() const {
    if constexpr (kHasBulkCopy) {
      cuda::ptx::cp_async_bulk_commit_group();
      cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>());
    }
    // Orders the lanes' own reads of the buffer, and the barrier's set-up, before the next bulk load.
    fence_shared();
  }

  // Orders bulk copies after a signal that a lane has acquired.
  __device__ static void fence_async_proxy() { fence_global(); }

  // Starts to bring `columns` values to `offset` in the buffer.
  __device__ void load(const Addend& row, i32 columns, i32 element_bytes, CachePolicy policy,
                       i32 offset = 0) const {
    std::byte* to = data_ + offset;
    if (const i32 bytes = columns * element_bytes;
        row.stride == element_bytes && fits_bulk(row.data, bytes)) {
      if (this_lane() == 0) bulk_load(to, row.data, bytes, mbarrier_->word(), policy);
      return;
    }
    stage_columns(to, row.data, columns, element_bytes, row.stride);
  }

  // The same for a row and an offset of each lane's own. A lane with no row has null data.
  __device__ void load_each(const Addend& row, i32 columns, i32 element_bytes, CachePolicy policy,
                            i32 offset) const {
    const bool in_bulk =
        row.data != nullptr && row.stride == element_bytes && fits_bulk(row.data, columns * element_bytes);
    if (in_bulk) bulk_load(data_ + offset, row.data, columns * element_bytes, mbarrier_->word(), policy);
    __syncwarp();
    for_each_lane(row.data != nullptr && !in_bulk, [&](i32 lane) {
      stage_columns(data_ + __shfl_sync(kAllLanes, offset, lane), pointer_in_lane(row.data, lane), columns,
                    element_bytes, __shfl_sync(kAllLanes, row.stride, lane));
    });
  }

  // Waits for the contents, and makes them visible to every lane and to bulk stores.
  __device__ void settle() {
    if constexpr (kHasBulkCopy) {
      if (this_lane() == 0) mbarrier_->arrive();
      mbarrier_->wait(phase_);
      phase_ ^= 1;
    }
    await_staged();
    fence_shared();
  }

  __device__ void store(std::byte* to, i32 bytes, CachePolicy policy) const {
    if (fits_bulk(to, bytes)) {
      if (this_lane() == 0) bulk_store(to, data_, bytes, policy);
      return;
    }
    copy_bytes(to, data_, bytes);
  }

  // To the `to` of every lane where that is not null.
  __device__ void store_each(std::byte* to, i32 bytes, CachePolicy policy) const {
    const bool in_bulk = to != nullptr && fits_bulk(to, bytes);
    if (in_bulk) bulk_store(to, data_, bytes, policy);
    for_each_lane(to != nullptr && !in_bulk,
                  [&](i32 lane) { copy_bytes(pointer_in_lane(to, lane), data_, bytes); });
  }

  // Waits until all stores have been made, so that a release by any lane covers them.
  __device__ void flush() const {
    if constexpr (kHasBulkCopy) {
      cuda::ptx::cp_async_bulk_commit_group();
      cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>());
    }
    fence_global();
  }

 private:
  [[nodiscard]] __device__ bool fits_bulk(const std::byte* global, i32 bytes) const {
    return kHasBulkCopy && bulk_ && (low_bits(global) | bytes) % 16 == 0;
  }

  __device__ static void fence_shared() {
    if constexpr (kHasBulkCopy) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
  }

  __device__ static void fence_global() {
    if constexpr (kHasBulkCopy) cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
    __syncwarp();
  }

  std::byte* data_;
  Mbarrier* mbarrier_;
  bool bulk_;
  u32 phase_ = 0;
};

}  // namespace ferry::gpu
