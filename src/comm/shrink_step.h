// Leaving a rank out with no new generation, and so with no help from any host's calling thread.
//
// In an exchange that shrinks, each call runs as a hooked one does, and a `ShrinkStep` comes before its send
// and before its receive. That waits until each peer has done all that the next phase needs of it, or is to
// be left out. The phases themselves then never meet a lost rank, or half of its message.
#pragma once

#include "core/thread_group.h"
#include "protocol/device_comm.h"
#include "transport/signals.h"

namespace ferry {

// A masked rank has joined every step, sent nothing, and finished with everything, so no wait tests a mask.
// `fill(address, byte, count)` writes to the window.
template <class Fill>
FERRY_HD void mark_absent(i32 rank, const Window& window, const BankLayout& slots, Fill fill) {
  const auto raise_for_good = [&](u64& first, i64 count) { fill(&first, 0xFF, count * i64{sizeof(u64)}); };
  const auto mark_masked = [&](Header& header) {
    fill(&header, 0, sizeof(Header));
    fill(&header.capacity, 0x7F, sizeof(header.capacity));  // more than any rank can need
    fill(&header.exposure.rows_offset, 0xFF, sizeof(header.exposure.rows_offset));  // none
    fill(&header.masked, 1, 1);
    raise_for_good(header.step, 1);
  };
  static_assert(kBanks == 2 && kMaxHooks == 2);
  for (i32 turn = 0; turn < 2; ++turn) {
    mark_masked(window.header(turn, rank));
    mark_masked(window.head().kept_headers[turn][rank]);
    fill(window.bank(turn).metadata(rank), 0, slots.sections[0]);
    raise_for_good(window.head().credits[turn][rank], 1);
  }
  raise_for_good(window.reply(rank, 0), kMaxSlots);
  raise_for_good(window.head().done[rank], 1);
  raise_for_good(window.head().end_of_step[rank], 1);
}

enum class ShrinkStage : i32 {
  kBeforeSend,
  kBeforeReceive,  // or before the settle or discard that comes first
  kLeaveOut,       // `rank`, however far it has got
  kReport,         // fills `status`
};

// It takes no step number.
struct ShrinkStep {
  DeviceComm comm;
  ShrinkStage stage = ShrinkStage::kBeforeSend;
  Part part;  // of the phase that follows
  i32 rank = -1;
  i32* status = nullptr;  // for each rank, 1 if the results so far lack it
};

// The decisions of a `ShrinkStep`. A backend supplies the waiting.
class Shrinking {
 public:
  FERRY_HD Shrinking(const ShrinkStep& step, const StepState& step_state)
      : step_(step), comm_(step.comm), step_state_(step_state) {}

  // False if the phase that follows will be skipped.
  [[nodiscard]] FERRY_HD bool waits() const {
    return step_.stage == ShrinkStage::kLeaveOut ||
           (step_.stage != ShrinkStage::kReport && step_state_.outcome == Outcome::kFine);
  }

  // `from` is the window in which the peer signals to this rank.
  [[nodiscard]] FERRY_HD bool needs_no_more(i32 peer, const Window& from) const {
    if (peer == comm_.rank || !comm_.reaches(peer)) return true;
    if (step_.stage == ShrinkStage::kLeaveOut) return peer != step_.rank;
    const u64 number = step_state_.number;
    const u64 end_of_step = read_relaxed(from.head().end_of_step[peer]);
    if (step_.stage == ShrinkStage::kBeforeReceive) return end_of_step >= number;
    const bool has_bank = !step_.part.needs_bank ||
                          read_relaxed(from.head().credits[step_state_.bank()][peer]) >= step_state_.credit ||
                          read_relaxed(from.header(number, peer).step) >= number;
    return has_bank && (end_of_step >= number - 1 || number - 1 == comm_.progress().origin);
  }

  // One turn of a long wait. True once the wait for this peer is over.
  // `forget(peer)` takes it out of the operation's state.
  template <class Forget>
  [[nodiscard]] FERRY_HD bool try_to_leave_out(i32 peer, const Window& from, bool is_remote,
                                               Forget forget) const {
    const Exclusion exclusion = read_relaxed(comm_.control_block->exclusions[peer]);
    if (exclusion == Exclusion::kNone) return false;
    // The host has shut a remote rank out. A local peer that wakes could overwrite the rows of later steps.
    if (!is_remote) {
      WindowHead& theirs = comm_.window_of(peer).head();
      signal_relaxed(theirs.is_expelled, 1U);
      fence_system();  // pairs with that in `end`
      if (exclusion == Exclusion::kOnceIdle && read_relaxed(theirs.is_sending) != 0) return false;
      fence_system();
    }
    // If it has served this rank after all, it has served the others too, and they will count it in.
    if (!needs_no_more(peer, from)) leave_out(peer, forget);
    return true;
  }

  // By one thread, once all waits are over.
  FERRY_HD void end(bool aborted) const {
    WindowHead& head = comm_.window().head();
    if (!aborted && step_.stage == ShrinkStage::kBeforeSend) {
      signal_relaxed(head.is_sending, 1U);
      fence_system();
      aborted = read_relaxed(head.is_expelled) != 0;
    }
    if (!aborted) return;
    signal_relaxed(head.is_sending, 0U);
    head.progress.halted = Outcome::kAborted;
    if (step_.stage == ShrinkStage::kBeforeReceive) head.progress.hooks[step_.part.hook] = {};
    signal_relaxed(comm_.control_block->failure, Outcome::kAborted);
  }

  // A rank whose own steps have failed lacks its own results.
  FERRY_HD void report(const ThreadGroup& threads) const {
    const bool failed = comm_.progress().halted != Outcome::kFine;
    threads.for_each(comm_.ranks, [&](i32 rank) {
      const bool lacks =
          !comm_.reaches(rank) ||
          (failed &&
           (rank == comm_.rank || read_relaxed(comm_.control_block->exclusions[rank]) != Exclusion::kNone));
      step_.status[rank] = lacks ? 1 : 0;
    });
  }

 private:
  // Writes what a new generation without the peer would start with.
  template <class Forget>
  FERRY_HD void leave_out(i32 peer, Forget forget) const {
    WindowHead& head = comm_.window().head();
    mark_absent(peer, comm_.window(), comm_.layout.slots, [](void* first, u8 value, i64 bytes) {
      for_range<i64>(0, bytes, 1, [&](i64 at) { static_cast<u8*>(first)[at] = value; });
    });
    forget(peer);
    head.windows[peer] = nullptr;
    head.net_state.forward_buffers[peer] = nullptr;
    signal_relaxed(comm_.control_block->exclusions[peer], Exclusion::kDone);
  }

  const ShrinkStep& step_;
  const DeviceComm& comm_;
  const StepState& step_state_;
};

}  // namespace ferry
