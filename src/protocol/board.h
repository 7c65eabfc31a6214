#pragma once

#include "protocol/header.h"

namespace ferry {

// How a step ended. Every rank reaches the same verdict on `kDisagreed` and `kOverflowed`.
enum class Outcome : u32 {
  kFine,
  kDisagreed,   // a header differs or carries a fault
  kOverflowed,  // a rank has too little room
  kAborted,     // a wait was ended by the abort word; the exchange cannot go on
  kSkipped,     // an earlier failure has not been raised yet, so the step did not take place
};

inline constexpr u64 kNever = ~u64{0};

// A rank's page of host memory. Its steps write to it (from the GPU too), and its own host threads and its
// peers' read it. Peers keep it mapped, so it says how far the rank got even after the rank has died.
struct Board {
  static constexpr int kReasons = 4;
  static constexpr int kReasonBytes = 512;

  u64 started;   // the last step begun
  u64 finished;  // the last step for which no peer needs anything more from this rank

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
