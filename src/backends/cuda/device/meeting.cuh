#pragma once

#include <cuda/atomic>

#include "backends/cuda/device/warp.cuh"
#include "protocol/peer_view.h"

namespace ferry::gpu {

template <class T>
__device__ __forceinline__ cuda::atomic_ref<T, cuda::thread_scope_system> system_word(T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(word);
}

// A block's view of the step, in shared memory.
struct MeetingState {
  Header own;
  u64 number;
  u64 epoch;
  Outcome outcome;
  i32 most_items;
  u32 last_abort_check;
  bool first_in;
  bool last_out;
  std::byte* windows[kMaxRanks];
};

// This rank's part in one step: its header, its signals, its waits and its ending. Methods marked "block" are
// called by every thread of a block. Thread r deals with rank r.
class Meeting {
 public:
  static constexpr i32 kLeastThreads = 128;

  __device__ Meeting(const Self& self, MeetingState& state) : self_(self), state_(state) {}

  [[nodiscard]] __device__ u64 number() const { return state_.number; }
  [[nodiscard]] __device__ i32 most_items() const { return state_.most_items; }
  [[nodiscard]] __device__ Header& own_header() const { return state_.own; }
  [[nodiscard]] __device__ Window window_of(i32 peer) const { return {state_.windows[peer], self_.layout}; }
  [[nodiscard]] __device__ const Header& header_of(i32 peer) const {
    return self_.window().header(number(), peer);
  }

  // Block. Everything is read on the device, so a graph replay sees fresh values. False if the step is
  // skipped.
  template <class MakeHeader>
  __device__ bool begin(MakeHeader make_header) const {
    Progress& progress = self_.progress();
    const i32 from_end = static_cast<i32>(blockDim.x) - 1 - this_thread();
    if (deals_with_peer())
      state_.windows[this_thread()] = self_.window().head().tables.windows[this_thread()];
    if (from_end == 0) {
      const u32 arrival = atomicAdd(&progress.blocks_in, 1);
      state_.own = make_header();
      state_.number = progress.step + 1;
      state_.epoch = progress.epoch;
      state_.outcome = progress.halted != 0 ? Outcome::kSkipped : Outcome::kFine;
      state_.most_items = 0;
      state_.last_abort_check = 0;
      state_.first_in = arrival == 0;
    }
    return all_fine();
  }

  // Block. Waits until peers have no more use for the places that this step's header and tally go to.
  __device__ bool await_turn() const {
    if (deals_with_peer()) wait_for(self_.window().header(number() - 1, this_thread()).step, number() - 1);
    return all_fine();
  }

  // Block. Releases the header and all that the block wrote before its last barrier.
  __device__ void publish() const {
    if (deals_with_peer()) {
      Header& copy = window_of(this_thread()).header(number(), self_.rank);
      const auto* from = reinterpret_cast<const uint4*>(&state_.own);
      for (i32 i = 0; i < offsetof(Header, unused) / sizeof(uint4); ++i)
        reinterpret_cast<uint4*>(&copy)[i] = from[i];
      system_word(copy.step).store(number(), cuda::memory_order_release);
    }
    announce_start();
  }

  // Block. Waits for all headers, and is true if they agree with this rank's. Thread r calls `note(r,
  // header)`.
  template <class Note>
  __device__ bool collect(Note note) const {
    if (deals_with_peer() && wait_for(self_.window().header(number(), this_thread()).step, number())) {
      const Header header = header_of(this_thread());
      if (!header.agrees_with(state_.own)) fail(Outcome::kDisagreed);
      atomicMax(&state_.most_items, header.panel_items);
      note(this_thread(), header);
    }
    return all_fine();
  }

  // Block. The first block to run speaks for the rank.
  template <class MakeHeader, class Note>
  __device__ bool open(MakeHeader make_header, Note note) const {
    if (!begin(make_header)) return false;
    if (state_.first_in) {
      if (!await_turn()) return false;
      publish();
    }
    return collect(note);
  }

  // Block. Also fills `peers`.
  template <class Step>
  __device__ bool open_with_peers(const Step& step, PeerView* peers) const {
    return open([&] { return header_with_route(step); },
                [&](i32 peer, const Header& header) { peers[peer] = view_of(step, peer, header); });
  }

  // Says that a slot has been written. Releases; pairs with `wait`.
  __device__ void signal_written(u64& word, i32 item) const {
    system_word(word).store(stamp(state_.epoch, item), cuda::memory_order_release);
  }

  // Says that a slot has been read. The values have arrived by then, so there is nothing left to order.
  __device__ void signal_read(u64& word, i32 item) const {
    system_word(word).store(stamp(state_.epoch, item), cuda::memory_order_relaxed);
  }

  // Acquires. False if the step was aborted.
  __device__ bool wait(u64& word, i32 item) const { return wait_for(word, stamp(state_.epoch, item)); }

  // Aborts outrank the other failures.
  __device__ void fail(Outcome outcome) const { atomicMax(outcome_word(), static_cast<u32>(outcome)); }

  // Block.
  [[nodiscard]] __device__ bool all_fine() const {
    __syncthreads();
    return __syncthreads_and(outcome() == Outcome::kFine) != 0;
  }

  // Block. True in the last block to get here, which then sees all that the others wrote. A kernel whose
  // blocks write to peers with no signal of their own needs system scope.
  template <cuda::thread_scope kScope = cuda::thread_scope_device>
  __device__ bool leave() const {
    __syncthreads();
    if (this_thread() == 0) {
      Progress& progress = self_.progress();
      if (outcome() == Outcome::kAborted) atomicExch(&progress.aborted, 1);
      const cuda::atomic_ref<u32, kScope> blocks_out(progress.blocks_out);
      state_.last_out = blocks_out.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
      if (state_.last_out && system_word(progress.aborted).load(cuda::memory_order_relaxed) != 0) {
        fail(Outcome::kAborted);
      }
    }
    __syncthreads();
    return state_.last_out;
  }

  // Last block. If this rank exposed a tensor, waits until all peers have finished with it.
  __device__ bool release_exposed(const PeerView* peers) const {
    if (!all_fine()) return false;
    const i32 peer = this_thread();
    if (deals_with_peer() && peer != self_.rank) {
      if (peers[peer].direct) {
        system_word(window_of(peer).head().done[self_.rank]).store(number(), cuda::memory_order_release);
      }
      if (state_.own.exposure.exposed()) wait_for(self_.window().head().done[peer], number());
    }
    return all_fine();
  }

  // Last block. Records the outcome. `panels` is how many times `panel_items` passed through each ring.
  __device__ void finish(i32 panels) const {
    __syncthreads();
    const Outcome result = outcome();
    Board& board = *self_.board;
    const bool agreed_failure = result == Outcome::kDisagreed || result == Outcome::kOverflowed;
    if (agreed_failure && deals_with_peer()) board.headers[this_thread()] = header_of(this_thread());
    __syncthreads();
    if (this_thread() != 0) return;

    Progress& progress = self_.progress();
    progress.aborted = progress.blocks_in = progress.blocks_out = 0;
    progress.next_home_item = progress.next_expert_item = 0;
    progress.bad_id = 0;
    if (result == Outcome::kSkipped) return;
    progress.step = number();
    if (result == Outcome::kFine) progress.epoch = state_.epoch + static_cast<u64>(most_items()) * panels;
    if (result != Outcome::kAborted) system_word(board.finished).store(number(), cuda::memory_order_relaxed);
    if (result == Outcome::kFine) return;
    progress.halted = 1;
    system_word(reinterpret_cast<u32&>(board.failure))
        .store(static_cast<u32>(result), cuda::memory_order_release);
  }

 private:
  [[nodiscard]] __device__ bool deals_with_peer() const { return this_thread() < self_.ranks; }
  [[nodiscard]] __device__ u32* outcome_word() const { return reinterpret_cast<u32*>(&state_.outcome); }

  [[nodiscard]] __device__ Outcome outcome() const {
    return static_cast<Outcome>(*static_cast<volatile u32*>(outcome_word()));
  }

  // After the header has gone, because a write to host memory slows the next fence.
  __device__ void announce_start() const {
    if (this_thread() == 0) system_word(self_.board->started).store(number(), cuda::memory_order_relaxed);
  }

  // Reads of one word of host memory are served one after another. If every waiting lane made them, they
  // would queue for milliseconds, so a block makes one in each period.
  [[nodiscard]] __device__ bool told_to_abort() const {
    constexpr int kPeriodBits = 20;  // cycles: about half a millisecond
    const u32 period = static_cast<u32>(clock64() >> kPeriodBits);
    if (atomicExch(&state_.last_abort_check, period) == period) return outcome() == Outcome::kAborted;
    system_word(self_.board->started).store(number(), cuda::memory_order_relaxed);  // even before the header
    return system_word(self_.board->abort_from).load(cuda::memory_order_relaxed) <= number();
  }

  // An acquiring load also empties the SM's L1, which slows every other warp there, so polls are relaxed.
  __device__ bool wait_for(u64& word, u64 value) const {
    constexpr u32 kEagerPolls = 256;
    for (u32 polls = 0; system_word(word).load(cuda::memory_order_acquire) < value;) {
      do {
        if (polls < kEagerPolls) {
          ++polls;
        } else if (told_to_abort()) {
          fail(Outcome::kAborted);
          return false;
        }
        __nanosleep(polls < kEagerPolls ? 20 : 250);
      } while (system_word(word).load(cuda::memory_order_relaxed) < value);
    }
    return true;
  }

  const Self& self_;
  MeetingState& state_;
};

// Called by a whole warp.
__device__ inline bool any_needs_ring(const PeerView* peers, i32 ranks) {
  bool needed = false;
  for (i32 peer = this_lane(); peer < ranks; peer += kWarpLanes) needed |= !peers[peer].direct;
  return __any_sync(kAllLanes, needed);
}

}  // namespace ferry::gpu
