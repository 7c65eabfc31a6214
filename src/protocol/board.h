#pragma once

#include "protocol/header.h"

namespace ferry {

// How a step ended; a later value outranks an earlier one. Every rank reaches the same verdict on the first
// four.
enum class Outcome : u32 {
  kFine,
  kRetry,       // some ranks chose the slots and some the rings, so all plan again for the rings
  kDisagreed,   // a header differs or carries a fault
  kOverflowed,  // a rank has too little room
  kAborted,     // a wait was ended by the abort word; the exchange cannot go on
  kMisordered,  // a graph replay ran into an open hook; nor can it after this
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
FERRY_HD Outcome judge(const Header& peer, const Header& own) {
  if (!peer.agrees_with(own)) return Outcome::kDisagreed;
  return peer.in_slots() == own.in_slots() ? Outcome::kFine : Outcome::kRetry;
}

// A rank's page of host memory. Its steps write to it (from the GPU too), and its own host threads and its
// peers' read it. Peers keep it mapped, so it says how far the rank got even after the rank has died.
struct Board {
  static constexpr int kReasons = 4;
  static constexpr int kReasonBytes = 512;

  u64 finished;    // the last step for which no peer needs anything more from this rank
  u64 waiting_in;  // the step that a long wait is holding up, or 0
  u32 gated;       // 1 while that wait is for this rank's own ready signals

  alignas(128) u64 abort_from;  // the abort word: waits in this step, and in later ones, give up

  // The status record. `failure` is written last, and cleared by the host when it raises the error.
  alignas(128) Outcome failure;
  Header headers[kMaxRanks];
  i32 needed[kMaxRanks];

  // The result of a count, for a host that waits for it. `count_serial` is written last.
  u64 count_serial;
  i32 arrivals;
  i32 rows;
  i32 counts[kMaxExperts];

  char reasons[kReasons][kReasonBytes];  // why the rank refused its latest calls
  char host[72];
  i32 pid;
};

}  // namespace ferry
