#pragma once

#include "protocol/device_comm.h"
#include "transport/signals.h"

// The decisions of the step protocol, for both backends. Each backend's `StepContext` supplies the waiting,
// and deals the work to its threads.
namespace ferry {

enum class BankState {
  kInUse,
  kFree,
  kNeverFree,  // the peer has gone into another kind of step with its bank still full, so this one will fail
};

// Whether a peer has emptied the bank that this step is to write. `from` is the window in which it signals.
FERRY_HD BankState bank_state(const StepState& step, const Window& from, i32 peer, bool is_reached) {
  // A rank that was left out may still give a credit, which then overwrites what marks it as absent.
  if (!is_reached) return BankState::kFree;
  // A peer gives its credit before it sends its header, so they are read in the other order.
  const bool has_joined = has_reached(from.header(step.number, peer).step, step.number);
  if (has_reached(from.head().credits[step.bank()][peer], step.credit)) return BankState::kFree;
  return has_joined ? BankState::kNeverFree : BankState::kInUse;
}

// A rank tells each peer that exposes a tensor when it has finished with that, and waits until the peers have
// finished with its own.
struct Release {
  bool exposes;  // this rank
  bool mutual;   // only ranks that expose a tensor themselves have used any

  [[nodiscard]] FERRY_HD bool is_needed() const { return exposes || !mutual; }

  // What the peer's `done` word must reach.
  [[nodiscard]] FERRY_HD u64 awaited_mark(const StepState& step, bool peer_exposes) const {
    return exposes && (!mutual || peer_exposes) ? step.done_mark() : 0;
  }
};

// The caller gets its exposed tensor back while peers may still be reading it, so their steps must fail.
template <class Channel>
FERRY_HD void revoke_exposed(const DeviceComm& comm, const StepState& step, const Channel& channel) {
  channel.signal(channel.window().head().done[comm.rank], step.revoked_mark());
  fence_system();  // before the caller's next write to the tensor
}

// How a step ends, in the order of these methods.
struct Commit {
  const DeviceComm& comm;
  const StepState& step;
  Outcome result;

  // For each rank: later steps overwrite its header, which an error or a hook may still need.
  FERRY_HD void keep_header(i32 peer) const {
    const Header& header = comm.window().headers(step)[peer];
    if (is_agreed_failure(result)) comm.control_block->headers[peer] = header;
    if (step.keeps_headers(result)) comm.window().head().kept_headers[step.part.hook][peer] = header;
  }

  // For each peer in reach. A remote one has been told of the step's end already.
  template <class Channel>
  FERRY_HD void signal(const Channel& channel, bool exposes) const {
    WindowHead& theirs = channel.window().head();
    // A credit follows only reads, so it needs no fence, which would add about 2 microseconds to a hooked
    // combine on an H100.
    if (step.gives_credit(result)) channel.signal_read(theirs.credits[step.bank()][comm.rank], step.message);
    if (comm.shrinks && step.serves_peers(result) && channel.is_mapped())
      channel.signal(theirs.end_of_step[comm.rank], step.number);
    if (result == Outcome::kAborted && (exposes || step.shares_second_bank))
      revoke_exposed(comm, step, channel);
  }

  FERRY_HD void end_sending() const {
    if (comm.shrinks && step.part.sends()) signal_release(comm.window().head().is_sending, 0);
  }

  // All that a whole step needs if it has succeeded without a long wait.
  FERRY_HD void record(const Header& own, u64 ring_items) const {
    if (step.serves_peers(result)) signal_relaxed(comm.control_block->finished, step.number);
    step.record(comm.progress(), result, own, ring_items);
  }

  // Tells the host. An aborted step leaves the record of what it waited for.
  FERRY_HD void report(bool has_waited) const {
    ControlBlock& control_block = *comm.control_block;
    if (has_waited && result != Outcome::kAborted) {
      signal_relaxed(control_block.waiting_in, 0);
      signal_relaxed(control_block.gated, 0);
    }
    if (is_failure(result)) signal_release(control_block.failure, comm.progress().halted);
  }
};

}  // namespace ferry
