#include "ops/moe/plan/seats.h"

#include <algorithm>
#include <set>

#include "core/ranks.h"
#include "core/tensor_checks.h"
#include "core/text.h"
#include "ferry/error.h"

namespace ferry {

namespace {

i32 share_of(const Seats& seats, std::size_t rank, std::size_t place) {
  return seats.shares.empty() ? 1 : seats.shares[rank][place];
}

void check_shares(const Seats& seats, const std::vector<i32>& seats_of_expert) {
  const auto length = [](const std::vector<i32>& row) { return row.size(); };
  if (!std::ranges::equal(seats.shares, seats.experts, {}, length, length))
    throw InvalidValue("placement's shares are not shaped like its seats; give one for each seat, or none");
  i64 total = 0;
  for (std::size_t rank = 0; rank < seats.experts.size(); ++rank) {
    for (std::size_t place = 0; const i32 expert : seats.experts[rank]) {
      const i32 share = seats.shares[rank][place++];
      check_range("a share in placement", share, 1, kMaxExperts);
      if (expert >= 0 && seats_of_expert[expert] > 1) total += share;
    }
  }
  check_range("the sum of the replicas' shares in placement", total, 0, kMaxExperts);
}

std::set<i32> experts_on(std::span<const int> ranks, const Seats& seats) {
  std::set<i32> experts;
  for (const int rank : ranks) experts.insert(seats.experts[rank].begin(), seats.experts[rank].end());
  experts.erase(-1);
  return experts;
}

// The tokens of an expert that only masked ranks seat are dropped, and no call would say so.
void require_reached(const std::set<i32>& experts, const Seats& seats, std::span<const int> members) {
  const std::set<i32> reached = experts_on(members, seats);
  for (const i32 expert : experts) {
    if (reached.contains(expert)) continue;
    throw InvalidValue(str_cat("placement leaves expert ", expert,
                               " only on masked ranks, where its tokens would be dropped; seat it on a "
                               "member, as ferry.balance.plan(..., without=ep.masked) does"));
  }
}

}  // namespace

void check_seats(const Seats& seats, i64 experts, int ranks) {
  if (std::ssize(seats.experts) != ranks) {
    throw InvalidValue(str_cat("placement is for ", seats.experts.size(), " ranks, and the group has ", ranks,
                               "; make one for that many"));
  }
  std::vector<i32> seats_of_expert(experts);
  i64 count = 0;
  for (const std::vector<i32>& held : seats.experts) {
    check_range("the number of seats in placement", count += std::ssize(held), 0, kMaxExperts);
    for (const i32 expert : held) {
      check_range("an expert in placement", expert, -1, experts - 1);
      if (expert >= 0) ++seats_of_expert[expert];
    }
  }
  if (const auto left_out = std::ranges::find(seats_of_expert, 0); left_out != seats_of_expert.end()) {
    throw InvalidValue(str_cat("placement has no seat for expert ", left_out - seats_of_expert.begin(),
                               "; give one to each of the ", experts, " experts"));
  }
  if (!seats.shares.empty()) check_shares(seats, seats_of_expert);
}

void check_same_room(const Seats& seats, const Seats& earlier) {
  for (std::size_t rank = 0; rank < seats.experts.size(); ++rank) {
    if (seats.experts[rank].size() == earlier.experts[rank].size()) continue;
    throw InvalidValue(str_cat("placement gives rank ", rank, " ", seats.experts[rank].size(),
                               " seats, where it has ", earlier.experts[rank].size(),
                               "; keep that number, with -1 in empty seats, or create a new Exchange"));
  }
}

void check_still_reached(const Seats& seats, const Seats& earlier, std::span<const int> members) {
  require_reached(experts_on(members, earlier), seats, members);
}

Seats seats_of(const ExchangeOptions& options, int ranks) {
  if (!options.placement.experts.empty()) return options.placement;
  const Placement blocks{.experts = static_cast<i32>(options.num_experts), .ranks = ranks};
  Seats seats;
  seats.experts.resize(ranks);
  for (i32 expert = 0; expert < blocks.experts; ++expert) {
    const i64 rank =
        options.expert_ranks.empty() ? blocks.seat_of(expert).rank : options.expert_ranks[expert];
    seats.experts[rank].push_back(expert);
  }
  return seats;
}

Seats with_room(Seats seats, int present, int ranks) {
  const std::size_t each = seats.experts[0].size();
  seats.experts.resize(ranks, std::vector<i32>(each, -1));
  if (!seats.shares.empty()) seats.shares.resize(ranks, std::vector<i32>(each, 1));
  if (count_of(seats) > kMaxExperts) {
    throw InvalidValue(str_cat("max_ranks is ", ranks, ", which makes ", count_of(seats), " seats where ",
                               kMaxExperts,
                               " is the most; pass a placement that gives the later ranks fewer"));
  }
  const auto first = [](int count) { return ranks_where(count, [](int /*rank*/) { return true; }); };
  require_reached(experts_on(first(ranks), seats), seats, first(present));
  return seats;
}

i32 count_of(const Seats& seats) {
  std::size_t count = 0;
  for (const std::vector<i32>& held : seats.experts) count += held.size();
  return static_cast<i32>(count);
}

// Shares of 1 count as none.
u64 checksum_of(const Seats& seats) {
  std::string written;
  for (const std::vector<i32>& held : seats.experts) {
    for (const i32 expert : held) written += std::to_string(expert) + ',';
    written += ';';
  }
  for (i64 seat = 0; const std::vector<i32>& shares : seats.shares) {
    for (const i32 share : shares) {
      if (share != 1) written += str_cat(seat, ":", share, ",");
      ++seat;
    }
  }
  return std::hash<std::string>{}(written);
}

std::string describe_seats(u64 checksum) { return str_cat("a list with checksum ", std::hex, checksum); }

void fill_table(const Seats& seats, std::span<const int> members, PlacementTable& table) {
  std::vector<std::vector<Seat>> taken_by(count_of(seats));  // a seat is listed once for each of its shares
  std::int16_t number = 0;
  for (int rank = 0; rank < std::ssize(seats.experts); ++rank) {
    const bool is_member = std::ranges::binary_search(members, rank);
    table.masked[rank] = is_member ? 0 : 1;
    table.first_seat[rank] = number;
    for (std::size_t place = 0; const i32 expert : seats.experts[rank]) {
      const i32 share = share_of(seats, rank, place++);
      if (is_member && expert >= 0)
        taken_by[expert].insert(taken_by[expert].end(), share, {static_cast<std::int16_t>(rank), number});
      ++number;
    }
  }
  table.first_seat[seats.experts.size()] = number;

  std::int16_t listed = 0;
  for (std::size_t expert = 0; expert < taken_by.size(); ++expert) {
    const std::vector<Seat>& taken = taken_by[expert];
    if (taken.empty() || taken.front().number == taken.back().number) {
      table.seat_of[expert] = taken.empty() ? Seat{} : taken[0];
      continue;
    }
    table.seat_of[expert] = {static_cast<std::int16_t>(-std::ssize(taken)), listed};
    for (const Seat seat : taken) table.replicas[listed++] = seat;
  }
}

std::shared_ptr<const Seats> SharedSeats::get() const {
  const std::lock_guard lock(mutex_);
  return seats_;
}

void SharedSeats::set(const Seats& seats) {
  const std::lock_guard lock(mutex_);
  seats_ = std::make_shared<const Seats>(seats);
}

void SeatPlan::advance_to(u64 changes) {
  if (changes <= changes_) return;
  shared_->set(proposed_);
  changes_ = changes;
}

}  // namespace ferry
