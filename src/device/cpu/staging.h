#pragma once

#include <atomic>
#include <utility>

#include "core/function_ref.h"
#include "core/timeouts.h"

namespace ferry::cpu {

// Decides whether what a large step stages for peers is non-temporal. Cores that share a cache pass a line
// fastest in it, and others through memory. Ranks move, and a virtual machine hides where they are, so both
// ways are timed now and then. Cached stores take 3 times as long where the cores share no L3, and
// non-temporal ones 25 to 30% longer where they do. Results do not depend on the choice.
class Staging {
 public:
  static constexpr i32 kPairs = 5;    // of writes in a trial, one of each kind
  static constexpr i32 kTurns = 512;  // writes from one trial to the next

  using Write = FunctionRef<void(bool non_temporal)>;

  // Only a slot that a peer has just read makes a fair trial.
  void stage(bool slot_is_warm, Write write, FunctionRef<i64()> now = [] { return nanoseconds_now(); }) {
    if (!slot_is_warm) return write(streams_);
    const i32 turn = std::exchange(turn_, (turn_ + 1) % kTurns);
    if (turn >= 2 * kPairs) return write(streams_);

    const bool non_temporal = turn % 2 == 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const i64 began = now();
    write(non_temporal);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const i64 time = now() - began;
    if (!non_temporal) {
      cached_time_ = time;
      return;
    }
    // The reader's trip to memory is not in the time, so streaming must win clearly.
    non_temporal_wins_ += 2 * time < cached_time_ ? 1 : 0;
    if (turn == 2 * kPairs - 1) streams_ = 2 * std::exchange(non_temporal_wins_, 0) > kPairs;
  }

 private:
  bool streams_ = false;
  i32 turn_ = 0;
  i32 non_temporal_wins_ = 0;
  i64 cached_time_ = 0;
};

}  // namespace ferry::cpu
