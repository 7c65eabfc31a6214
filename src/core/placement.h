#pragma once

#include <span>

#include "core/base.h"

namespace ferry {

// Experts are numbered anew by rank, so that each rank's are consecutive. That number is the expert's seat.
struct alignas(4) Seat {
  std::int16_t rank = -1;  // negative for no expert
  std::int16_t number = -1;

  [[nodiscard]] FERRY_HD bool taken() const { return rank >= 0; }
};

struct PlacementTable {
  i32 first_seat[kMaxRanks + 1];
  Seat seat_of[kMaxExperts];
  u8 masked[kMaxRanks];

  // `expert_ranks` holds each expert's rank. A rank's experts are seated in rising order.
  static PlacementTable from_ranks(std::span<const i64> expert_ranks, int ranks) {
    PlacementTable table{};
    std::int16_t seat = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t expert = 0; expert < expert_ranks.size(); ++expert) {
        if (expert_ranks[expert] == rank) table.seat_of[expert] = {static_cast<std::int16_t>(rank), seat++};
      }
      table.first_seat[rank + 1] = seat;
    }
    return table;
  }

  // Choosing one of the rank's experts then means the same as an id of -1.
  void mask(int rank) {
    masked[rank] = 1;
    for (Seat& seat : seat_of) {
      if (seat.rank == rank) seat = {};
    }
  }
};

// Which rank owns which expert. With no table, ranks own consecutive blocks, and the first `experts % ranks`
// of them own one expert more than the rest.
struct Placement {
  const PlacementTable* table = nullptr;
  i32 experts = 0;
  i32 ranks = 1;
  const u8* masked = nullptr;  // by rank; null if none can be

  [[nodiscard]] FERRY_HD i32 first_seat(i32 rank) const {
    if (table != nullptr) return table->first_seat[rank];
    return rank * (experts / ranks) + lesser(rank, experts % ranks);
  }

  [[nodiscard]] FERRY_HD i32 experts_on(i32 rank) const { return first_seat(rank + 1) - first_seat(rank); }

  [[nodiscard]] FERRY_HD Seat seat_of(i32 expert) const {
    if (table != nullptr) return table->seat_of[expert];
    const i32 share = experts / ranks;
    const i32 larger = experts % ranks;
    const i32 rank = expert < larger * (share + 1) ? expert / (share + 1) : (expert - larger) / share;
    if (masked != nullptr && masked[rank] != 0) return {};
    return {static_cast<std::int16_t>(rank), static_cast<std::int16_t>(expert)};
  }
};

}  // namespace ferry
