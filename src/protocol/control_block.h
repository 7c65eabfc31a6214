#pragma once

#include "protocol/header.h"
#include "protocol/records.h"

namespace ferry {

// How a step ended; a later value outranks an earlier one. Every rank reaches the same verdict on the first
// four.
enum class Outcome : u32 {
  kFine,
  kRetry,       // some ranks chose the slots and some the rings, so all plan again for the rings
  kDisagreed,   // a header differs or carries a fault
  kOverflowed,  // a rank has too little room
  kAborted,     // the abort word ended a wait, or a peer revoked its tensor; this generation cannot go on
  kMisordered,  // a graph replay ran into an open hook; the rank leaves the exchange
  kSkipped,     // an earlier failure has not been raised yet, so the step did not take place
};

FERRY_HD bool is_failure(Outcome outcome) {
  return outcome > Outcome::kRetry && outcome != Outcome::kSkipped;
}

FERRY_HD bool is_agreed_failure(Outcome outcome) {
  return outcome == Outcome::kDisagreed || outcome == Outcome::kOverflowed;
}

inline constexpr u64 kNever = ~u64{0};

// The verdict on one peer's header.
FERRY_HD Outcome validate(const Header& peer, const Header& own) {
  const Outcome verdict = !peer.agrees_with(own)              ? Outcome::kDisagreed
                          : peer.in_slots() == own.in_slots() ? Outcome::kFine
                                                              : Outcome::kRetry;
  return peer.masked != 0 ? Outcome::kFine : verdict;
}

// It leaves `kPresent` once, by the hand of the rank or of any peer.
enum class PeerState : u32 { kPresent, kClosed, kDied, kGaveUp, kMasked, kCutOff };

// What the host of an exchange that shrinks tells its steps about a peer.
enum class Exclusion : u32 {
  kNone,
  kOnceIdle,  // leave it out, once it is not writing to this rank's window
  kAtOnce,    // it can write there no more
  kDone,      // the steps' answer
};

// Why a rank takes no more steps, for its peers to pass on.
struct Halt {
  u64 generation;  // the one that it has halted in; written last
  u8 timed_out;
  u8 blamed[kMaxRanks];  // a `PeerState`: what became of each rank that it blames, and `kPresent` for the
                         // rest
};

// A rank's piece of host memory. Its steps write to it (from the GPU too), and its own host threads, its
// peers' and `ferry status` read it. Peers keep it mapped, so it says how far the rank got even after the
// rank has died.
struct ControlBlock {
  static constexpr int kReasons = 5;
  static constexpr int kReasonBytes = 512;

  static constexpr u64 kFormat = 0x3430'7972'7265'66;  // "ferry04"; changes with this layout

  // Who the rank is. `generation` is written last, each time that it joins one.
  u64 format;
  char exchange[32];
  char host[72];
  i32 pid;
  i32 rank;
  i32 ranks;
  i32 cuda_index;
  u64 generation;
  u8 members[kMaxRanks];
  u8 is_copy;            // 1 in what a rank on another node knows of the control block
  u64 heard_generation;  // in a copy: the last that the rank itself has reported, where `generation` may be
                         // ahead

  // How far its steps have got.
  alignas(128) u64 finished;  // the last step for which no peer needs anything more from this rank
  u64 waiting_in;             // the step that a long wait is holding up, or 0
  Opcode waiting_opcode;
  u32 gated;             // 1 while that wait is for this rank's own ready signals
  u32 agreed_hook;       // the serial number of the last hooked call on which the ranks have agreed
  u32 items[kMaxRanks];  // changes as each rank gets through a step, as far as this rank's steps have seen

  // What its host says.
  alignas(128) PeerState peer_state;
  u32 regrouping;  // 1 from when it sets out for a new generation until it is in one
  i64 heartbeat;   // when its watchdog last ran
  u64 activity;    // changes whenever the watchdog sees a step advance
  Halt halt;
  u64 failed_rendezvous;  // for a new generation; see regroup.cc

  alignas(128) u64 abort_from;  // the abort word: waits in this step, and in later ones, give up
  Exclusion exclusions[kMaxRanks];

  // The status record. `failure` is written last, and cleared by the host when it raises the error.
  alignas(128) Outcome failure;
  Header headers[kMaxRanks];

  // For what an operation's steps tell its host.
  static constexpr int kResultBytes = 18 << 10;
  alignas(8) std::byte results[kResultBytes];

  char reasons[kReasons][kReasonBytes];  // why the rank refused its latest calls

  // The flight recorder.
  alignas(128) u64 calls_made;
  i64 clock_offset;  // from the device's clock to the host's
  CallRecord calls[CallRecord::kKept];
  alignas(128) StepRecord steps[StepRecord::kKept];
};

}  // namespace ferry
