#pragma once

#include <optional>
#include <string>

#include "comm/health/control_blocks.h"

namespace ferry {

// What a rank tells those on other nodes about its control block, so that they can keep a copy.
struct Heartbeat {
  u64 generation;
  u64 finished;
  u64 activity;
  u64 waiting_in;
  u64 failed_rendezvous;
  Opcode waiting_opcode;
  u32 gated;
  u32 regrouping;
  Halt halt;
  CallRecord last_call;      // with how long ago in place of when, since hosts share no clock
  u8 peer_state[kMaxRanks];  // of each member, as far as the rank knows

  static Heartbeat of(const ControlBlocks& members, const ControlBlock& own);

  // Empty if `bytes` are not one.
  static std::optional<Heartbeat> parse(const std::string& bytes);

  [[nodiscard]] std::string bytes() const { return {reinterpret_cast<const char*>(this), sizeof(*this)}; }
  [[nodiscard]] PeerState peer_state_of(int rank) const { return static_cast<PeerState>(peer_state[rank]); }

  // True if the sender passes on that `rank` has gone. A rank that closes or gives up tells all by itself.
  [[nodiscard]] bool reports_loss_of(int rank) const;

  // True if either, both from `sender`, has news that cannot wait for the next heartbeat.
  [[nodiscard]] bool differs_from(const Heartbeat& other, int sender) const;

  // The first copies what only describes the rank, and the second what ends its peers' steps.
  void describe_on(ControlBlock& copy) const;
  void conclude_on(ControlBlock& copy) const;
};

}  // namespace ferry
