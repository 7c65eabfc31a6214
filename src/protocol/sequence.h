#pragma once

#include "protocol/control_block.h"

// Where a rank's sequence of steps stands, and how each step moves it on.
//
// A step that goes through the slots carries a message, and messages take turns at the two banks of slots.
namespace ferry {

inline constexpr int kBanks = 2;
inline constexpr int kMaxHooks = 2;
inline constexpr int kWorkCounters = 32;

// A hooked call runs its step in parts.
enum class Phase : i32 {
  kWhole,
  kSend,
  kSettle,   // learns whether the ranks agreed, which the next step must know; moves no rows
  kReceive,  // settles too, if that is still to do
  kDiscard,  // a receive for a hook that was dropped: it frees the bank and writes no output
};

// Two kinds of step use both banks, in fixed roles, so that the caller can hold views of them.
enum class Views : u8 {
  kNone,
  kOpens,   // fills the peers' first bank, which their callers then read
  kCloses,  // reads the peers' second bank, which their callers have written
};

struct Part {
  Phase phase = Phase::kWhole;
  i32 hook = 0;
  bool needs_bank = false;
  Views views = Views::kNone;
  u32 serial = 0;  // of a hooked call, as its host counts them; 0 in a CUDA graph

  [[nodiscard]] FERRY_HD bool sends() const { return phase == Phase::kWhole || phase == Phase::kSend; }
  [[nodiscard]] FERRY_HD bool receives() const { return phase == Phase::kWhole || phase == Phase::kReceive; }
};

// A hooked call between its send and its receive.
struct OpenHook {
  u64 step;  // 0 if there is none
  u64 message;
  u32 settled;
};

// Only the owner touches it.
struct Progress {
  static constexpr u64 kViewsClosed = ~u64{0};
  static constexpr u64 kViewsSpoilt = kViewsClosed - 1;

  u64 step;                 // the last step that took place
  u64 origin;               // this generation's steps, and so its routes' identities, are above this
  u64 admission;            // the origin of the last generation that let a rank in
  u64 agreed;               // the last step in which all ranks are known to have agreed
  u64 epoch;                // no ring signal is above this
  u64 messages;             // that have used a bank
  u64 last_hooked[kBanks];  // the last message in each bank that had a hook
  u64 views;  // the step that opened the caller's, or one of the values above; 0 after any other message
  OpenHook hooks[kMaxHooks];
  u64 fallback_call;  // CUDA backend: see `FallbackBlocks`
  Outcome halted;     // how a step failed, until the host has raised the error
  Fault plan_fault;   // what the check before a step has found

  // Used by the blocks of one kernel, and zero between kernels.
  alignas(128) u32 blocks_in;
  u32 blocks_out;
  u32 fallback_blocks;
  u64 bad_input;  // the inverted position of the first bad value in the input
  alignas(128) u32 next_own_item;
  u32 ready_flags_passed;  // in long waits; this one is never reset
  alignas(128) u32 next_peer_item;
  struct alignas(32) {
    u32 next;
  } work_counters[kWorkCounters];
};

// What a step learns from `Progress` when it starts.
struct StepState {
  Part part;
  Outcome outcome;
  u64 number;
  u64 epoch;
  u64 message;
  u64 credit;              // the message that peers must have received before the bank is written; 0 if none
  bool follows_agreement;  // if not, a peer may still be in an earlier step
  bool settled;
  bool bank_is_free;  // as far as views go
  bool shares_second_bank;

  FERRY_HD static StepState at_start(const Progress& progress, Part part) {
    if (!part.sends()) [[unlikely]] {
      const OpenHook hook = progress.hooks[part.hook];
      const Outcome outcome = hook.step == 0 ? Outcome::kSkipped : Outcome::kFine;
      return {part, outcome, hook.step,         progress.epoch, hook.message,
              0,    true,    hook.settled != 0, true,           false};
    }
    const u64 message = progress.messages + 1;
    // The host queues what prevents these, but cannot see a graph replay coming.
    bool misordered = false;
    for (i32 i = 0; i < kMaxHooks; ++i) {
      const OpenHook hook = progress.hooks[i];
      // No branches, so that a GPU loads all the fields at once.
      const auto one_if = [](bool condition) { return condition ? 1U : 0U; };
      const u32 in_the_way = one_if(hook.settled == 0) | one_if(part.views != Views::kNone) |
                             (one_if(part.needs_bank) & one_if(hook.message + kBanks <= message)) |
                             one_if(part.phase == Phase::kSend && part.hook == i);
      misordered |= (one_if(hook.step != 0) & in_the_way) != 0;
    }
    const Outcome outcome = progress.halted != Outcome::kFine ? Outcome::kSkipped
                            : misordered                      ? Outcome::kMisordered
                                                              : Outcome::kFine;
    // A message with no hook was received before its ranks sent their next headers.
    const u64 even = progress.last_hooked[0];
    const u64 odd = progress.last_hooked[1];
    const u64 hooked = message % kBanks == 0 ? even : odd;
    const u64 credit = hooked + kBanks == message ? hooked : 0;
    // A rank that has joined the step which closed the views has finished with its first bank.
    const u64 views = progress.views;
    const bool is_free = views == (part.views == Views::kOpens ? Progress::kViewsClosed : 0);
    return {
        part,  outcome, progress.step + 1, progress.epoch, message, credit, progress.agreed == progress.step,
        false, is_free, views != 0};
  }

  // After a failure, a slower peer may still be writing that step's rows to the bank, until its header comes.
  // Likewise it may still be using a view.
  [[nodiscard]] FERRY_HD bool awaits_headers_before_writing() const {
    return !follows_agreement || !bank_is_free;
  }

  [[nodiscard]] FERRY_HD i32 bank() const { return static_cast<i32>(message % kBanks); }

  // An overflow counts, because a slower peer may still be reading the bank's histograms.
  [[nodiscard]] FERRY_HD static bool uses_up_bank(Outcome result) {
    return result == Outcome::kFine || result == Outcome::kOverflowed;
  }

  [[nodiscard]] FERRY_HD bool keeps_headers(Outcome result) const {
    return part.phase == Phase::kSettle && result == Outcome::kFine;
  }

  [[nodiscard]] FERRY_HD bool frees_bank(Outcome result) const {
    return part.needs_bank && part.phase != Phase::kSend && uses_up_bank(result) && !keeps_headers(result);
  }

  [[nodiscard]] FERRY_HD bool gives_credit(Outcome result) const {
    return !part.sends() && uses_up_bank(result) && !keeps_headers(result);
  }

  // True if peers need nothing more from this rank for the step.
  [[nodiscard]] FERRY_HD bool serves_peers(Outcome result) const {
    return part.sends() && result < Outcome::kAborted;
  }

  // What the `done` word says: that a rank has finished with the exposed tensor of the word's owner, or that
  // it has been aborted and no longer answers for what is in its own.
  [[nodiscard]] FERRY_HD u64 done_mark() const { return 2 * number; }
  [[nodiscard]] FERRY_HD u64 revoked_mark() const { return 2 * number + 1; }

  // Whether a `done` word revokes what this step has read of that rank's second bank. Its caller writes there
  // again without waiting for this step to end, so the revocation may come from a later step.
  [[nodiscard]] FERRY_HD bool is_revocation(u64 mark) const {
    return mark % 2 == 1 && mark >= revoked_mark();
  }

  FERRY_HD void log(ControlBlock& control_block, Opcode kind, Outcome result, u64 begin, u64 end) const {
    if (result == Outcome::kSkipped) return;
    if (part.serial != 0 && !part.sends() && !settled && result == Outcome::kFine)
      control_block.agreed_hook = part.serial;
    control_block.steps[StepRecord::place_of(number, part.sends())] = {
        number, static_cast<u8>(kind), static_cast<u8>(part.phase), static_cast<u8>(result), begin, end};
  }

  // `ring_items` is the most that any ring carried.
  FERRY_HD void record(Progress& progress, Outcome result, const Header& own, u64 ring_items) const {
    if (part.sends()) progress.plan_fault = Fault::kNone;
    if (part.views == Views::kOpens) progress.views = Progress::kViewsSpoilt;
    if (result == Outcome::kSkipped) return;
    if (part.sends()) progress.step = number;
    // A hook's step runs after a failure too, and must not hide one that ends the generation.
    if (is_failure(result))
      progress.halted = progress.halted < Outcome::kAborted ? result : max(progress.halted, result);
    if (part.phase == Phase::kSend) {
      if (result == Outcome::kFine) progress.hooks[part.hook] = {number, message, 0};
      return;
    }
    if (!part.sends())
      progress.hooks[part.hook] = keeps_headers(result) ? OpenHook{number, message, 1} : OpenHook{};
    if (settled) return;
    if (own.in_slots() && uses_up_bank(result)) {
      progress.messages = message;
      progress.views = part.views == Views::kOpens    ? number
                       : part.views == Views::kCloses ? Progress::kViewsClosed
                                                      : 0;
      if (!part.sends()) progress.last_hooked[bank()] = message;
    }
    if (result != Outcome::kFine || own.fault != Fault::kNone) return;
    progress.agreed = number;
    progress.epoch = epoch + ring_items;
  }
};

}  // namespace ferry
