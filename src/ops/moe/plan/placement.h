#pragma once

#include "core/base.h"

namespace ferry {

// A place for one expert on one rank. Seats are numbered by rank, so that each rank's are consecutive.
struct alignas(4) Seat {
  std::int16_t rank = -1;  // negative for no expert
  std::int16_t number = -1;

  [[nodiscard]] FERRY_HD bool taken() const { return rank >= 0; }
};

struct PlacementTable {
  i32 first_seat[kMaxRanks + 1];
  Seat seat_of[kMaxExperts];  // of an expert with several: minus their count, and where `replicas` lists them
  u8 masked[kMaxRanks];
  Seat replicas[kMaxExperts];
};

// Which rank owns which expert. With no table, ranks own consecutive blocks, and the first `experts % ranks`
// of them own one expert more than the rest.
struct Placement {
  const PlacementTable* table = nullptr;
  i32 experts = 0;  // counted by seat
  i32 ranks = 1;
  i32 spare = 0;               // seats beyond one for each id
  const u8* masked = nullptr;  // by rank; null if none can be

  [[nodiscard]] FERRY_HD i32 first_seat(i32 rank) const {
    if (table != nullptr) [[likely]]
      return table->first_seat[rank];
    return rank * (experts / ranks) + min(rank, experts % ranks);
  }

  [[nodiscard]] FERRY_HD i32 experts_on(i32 rank) const { return first_seat(rank + 1) - first_seat(rank); }

  [[nodiscard]] FERRY_HD Seat seat_of(i32 expert) const {
    if (table != nullptr) [[likely]]
      return table->seat_of[expert];
    const i32 share = experts / ranks;
    const i32 larger = experts % ranks;
    const i32 rank = expert < larger * (share + 1) ? expert / (share + 1) : (expert - larger) / share;
    if (masked != nullptr && masked[rank] != 0) return {};
    return {static_cast<std::int16_t>(rank), static_cast<std::int16_t>(expert)};
  }

  // The planner picks a token's replica, so the choice costs no launch and serves NumPy and C++ callers too.
  // Steps of irrational length spread any evenly spaced set of tokens, or of ranks, evenly over the replicas.
  [[nodiscard]] FERRY_HD Seat seat_for(i32 expert, i32 home, i32 token) const {
    const Seat seat = seat_of(expert);
    if (spare == 0 || seat.rank >= -1) return seat;
    const u32 point = static_cast<u32>(token) * 0x9E37'79B9U + static_cast<u32>(home) * 0x6A09'E667U;
    return table->replicas[seat.number + (u64{point} * static_cast<u32>(-seat.rank) >> 32)];
  }
};

}  // namespace ferry
