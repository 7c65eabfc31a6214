#pragma once

#include "device/cuda/mbarrier.cuh"

namespace ferry::gpu {

// A warp's part of shared memory that only the TMA engine touches, which spares it `RowBuffer`'s fences.
// It needs `kHasBulkCopy`. Addresses and sizes are multiples of 16 bytes.
class BulkBuffer {
 public:
  // The block's threads must have finished with `data`.
  __device__ BulkBuffer(std::byte* data, Mbarrier* mbarrier) : data_(data), mbarrier_(mbarrier) {
    if (this_lane() == 0) mbarrier_->init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }

  // Starts once earlier stores have read the buffer, and follows any signal that a lane has acquired.
  __device__ void load(const std::byte* from, i32 bytes, CachePolicy policy) const {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>());
    __syncwarp();
    if (this_lane() != 0) return;
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
    bulk_load(data_, from, bytes, mbarrier_->word(), policy);
    mbarrier_->arrive();
  }

  // Waits for the load, and starts a copy to the `to` of every lane where that is not null.
  __device__ void store_each(std::byte* to, i32 bytes, CachePolicy policy) {
    mbarrier_->wait(phase_);
    phase_ ^= 1;
    if (to != nullptr) bulk_store(to, data_, bytes, policy);
    cuda::ptx::cp_async_bulk_commit_group();
  }

  // Waits until this lane's stores have been made, so that its release covers them.
  __device__ static void flush() {
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>());
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }

 private:
  std::byte* data_;
  Mbarrier* mbarrier_;
  u32 phase_ = 0;
};

}  // namespace ferry::gpu
