#pragma once

#include <optional>
#include <string>

#include "exchange/boards.h"

namespace ferry {

// What a rank tells those on other nodes about its board, so that they can keep a copy.
struct Bulletin {
  u64 generation;
  u64 finished;
  u64 activity;
  u64 waiting_in;
  u64 failed_meetings;
  StepKind waiting_kind;
  u32 gated;
  u32 regrouping;
  Halt halt;
  CallRecord last_call;    // with how long ago in place of when, since hosts share no clock
  u8 presence[kMaxRanks];  // of each member, as far as the rank knows

  static Bulletin of(const Boards& members, const Board& own);

  // Empty if `bytes` are not one.
  static std::optional<Bulletin> parse(const std::string& bytes);

  [[nodiscard]] std::string bytes() const { return {reinterpret_cast<const char*>(this), sizeof(*this)}; }
  [[nodiscard]] Presence presence_of(int rank) const { return static_cast<Presence>(presence[rank]); }

  // True if the sender passes on that `rank` has gone. A rank that closes or gives up tells all by itself.
  [[nodiscard]] bool reports_loss_of(int rank) const;

  // True if either, both from `sender`, has news that cannot wait for the next heartbeat.
  [[nodiscard]] bool differs_from(const Bulletin& other, int sender) const;

  // The first copies what only describes the rank, and the second what ends its peers' steps.
  void describe_on(Board& copy) const;
  void conclude_on(Board& copy) const;
};

}  // namespace ferry
