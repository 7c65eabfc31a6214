#pragma once

#include <span>

#include "ferry/exchange.h"
#include "ops/moe/plan/placement.h"

namespace ferry {

// Each throws `InvalidValue`.
void check_seats(const Seats& seats, i64 experts, int ranks);
void check_same_room(const Seats& seats, const Seats& earlier);
void check_still_reached(const Seats& seats, const Seats& earlier, std::span<const int> members);

// The options must have been checked.
Seats seats_of(const ExchangeOptions& options, int ranks);

// For an exchange of `ranks`, of which only the first `present` are there. Throws `InvalidValue`.
Seats with_room(Seats seats, int present, int ranks);

i32 count_of(const Seats& seats);
u64 checksum_of(const Seats& seats);
std::string describe_seats(u64 checksum);

// Only the seats of `members` are filled, so an expert whose replicas are all masked is like an id of -1.
void fill_table(const Seats& seats, std::span<const int> members, PlacementTable& table);

// The placement in use, for any thread to read.
class SharedSeats {
 public:
  [[nodiscard]] std::shared_ptr<const Seats> get() const;
  void set(const Seats& seats);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Seats> seats_;
};

// An exchange's placement. A change is proposed first, and made once every rank is known to propose the same.
class SeatPlan {
 public:
  SeatPlan() = default;
  explicit SeatPlan(const Seats& seats) : proposed_(seats) { shared_->set(seats); }

  [[nodiscard]] std::shared_ptr<const SharedSeats> shared() const { return shared_; }
  [[nodiscard]] std::shared_ptr<const Seats> current() const { return shared_->get(); }
  [[nodiscard]] const Seats& proposed() const { return proposed_; }
  [[nodiscard]] u64 changes() const { return changes_; }

  // A rank that died in `place` may have let some members make a change that the others have only proposed.
  [[nodiscard]] const Seats& after(u64 changes) const { return changes > changes_ ? proposed_ : *current(); }

  void propose(const Seats& seats) { proposed_ = seats; }
  void advance_to(u64 changes);

 private:
  std::shared_ptr<SharedSeats> shared_ = std::make_shared<SharedSeats>();
  Seats proposed_;
  u64 changes_ = 0;
};

}  // namespace ferry
