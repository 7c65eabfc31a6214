#pragma once

#include "transport/signals.h"

namespace ferry::gpu {

// Takes the system fence, which lasts about 2 microseconds, off a block's sending warps. A sender posts a
// signal and goes on. One warp collects all that have been posted, fences once, and writes them. The queue
// lives in shared memory. On an H200 one fence serves about six rows.
class SignalQueue {
 public:
  // Block. A barrier must follow.
  __device__ void open(i32 senders) {
    if (this_thread() == 0) open_senders_ = senders;
    if (this_thread() < kWarpLanes) entries_[this_thread()].word = nullptr;
  }

  // What one sending warp holds. The senders share the entries out among them.
  class Sender {
   public:
    __device__ Sender(SignalQueue& queue, i32 number, i32 senders)
        : queue_(queue), number_(number), senders_(senders), entry_(number) {}

    // By a warp. The signal releases all that its first lane has seen written.
    __device__ void post(u64& word, u64 value) {
      Entry& entry = queue_.entries_[entry_];
      while (block_word(entry.word).load(cuda::memory_order_acquire) != nullptr) [[unlikely]]
        pause_polling();
      __syncwarp();
      if (this_lane() == 0) {
        entry.value = value;
        block_word(entry.word).store(&word, cuda::memory_order_release);
      }
      entry_ = entry_ + senders_ < kWarpLanes ? entry_ + senders_ : number_;
    }

    __device__ void close() const {
      if (this_lane() == 0) block_word(queue_.open_senders_).fetch_sub(1, cuda::memory_order_release);
    }

   private:
    SignalQueue& queue_;
    i32 number_;
    i32 senders_;
    i32 entry_;
  };

  // By a warp, until every sender has closed. Lane i serves entry i.
  __device__ void serve() {
    constexpr u32 kIdleNanoseconds = 100;
    Entry& entry = entries_[this_lane()];
    while (true) {
      const bool is_closed = block_word(open_senders_).load(cuda::memory_order_acquire) == 0;
      u64* word = block_word(entry.word).load(cuda::memory_order_acquire);
      if (__all_sync(kAllLanes, word == nullptr)) {
        if (__all_sync(kAllLanes, is_closed)) return;
        __nanosleep(kIdleNanoseconds);
      } else if (word != nullptr) {
        const u64 value = entry.value;
        block_word(entry.word).store(nullptr, cuda::memory_order_release);
        signal_release(*word, value);
      }
    }
  }

 private:
  struct Entry {
    u64* word;  // null if the entry is free
    u64 value;
  };

  Entry entries_[kWarpLanes];
  i32 open_senders_;
};

}  // namespace ferry::gpu
