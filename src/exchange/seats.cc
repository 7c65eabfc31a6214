#include "exchange/seats.h"

#include <algorithm>

#include "core/text.h"
#include "exchange/tensor_checks.h"
#include "ferry/error.h"

namespace ferry {

void check_seats(const Seats& seats, i64 experts, int ranks) {
  if (std::ssize(seats) != ranks) {
    throw InvalidValue(text("placement is for ", seats.size(), " ranks, and the group has ", ranks,
                            "; make one for that many"));
  }
  std::vector<bool> seated(experts);
  i64 count = 0;
  for (const std::vector<i32>& held : seats) {
    check_range("the number of seats in placement", count += std::ssize(held), 0, kMaxExperts);
    for (const i32 expert : held) {
      check_range("an expert in placement", expert, -1, experts - 1);
      if (expert >= 0) seated[expert] = true;
    }
  }
  if (const auto left_out = std::find(seated.begin(), seated.end(), false); left_out != seated.end()) {
    throw InvalidValue(text("placement has no seat for expert ", left_out - seated.begin(),
                            "; give one to each of the ", experts, " experts"));
  }
}

void check_same_room(const Seats& seats, const Seats& earlier) {
  for (std::size_t rank = 0; rank < seats.size(); ++rank) {
    if (seats[rank].size() == earlier[rank].size()) continue;
    throw InvalidValue(text("placement gives rank ", rank, " ", seats[rank].size(), " seats, where it has ",
                            earlier[rank].size(),
                            "; keep that number, with -1 in empty seats, or create a new Exchange"));
  }
}

Seats seats_of(const ExchangeOptions& options, int ranks) {
  if (!options.placement.empty()) return options.placement;
  const Placement blocks{.experts = static_cast<i32>(options.num_experts), .ranks = ranks};
  Seats seats(ranks);
  for (i32 expert = 0; expert < blocks.experts; ++expert) {
    seats[options.expert_ranks.empty() ? blocks.seat_of(expert).rank : options.expert_ranks[expert]]
        .push_back(expert);
  }
  return seats;
}

i32 count_of(const Seats& seats) {
  std::size_t count = 0;
  for (const std::vector<i32>& held : seats) count += held.size();
  return static_cast<i32>(count);
}

u64 checksum_of(const Seats& seats) {
  std::string written;
  for (const std::vector<i32>& held : seats) {
    for (const i32 expert : held) written += std::to_string(expert) + ',';
    written += ';';
  }
  return std::hash<std::string>{}(written);
}

std::string describe_seats(u64 checksum) { return text("a list with checksum ", std::hex, checksum); }

void fill_table(const Seats& seats, std::span<const int> members, PlacementTable& table) {
  std::vector<std::vector<Seat>> taken_by(count_of(seats));
  std::int16_t number = 0;
  for (std::int16_t rank = 0; rank < std::ssize(seats); ++rank) {
    const bool is_member = std::ranges::binary_search(members, rank);
    table.masked[rank] = is_member ? 0 : 1;
    table.first_seat[rank] = number;
    for (const i32 expert : seats[rank]) {
      if (is_member && expert >= 0) taken_by[expert].push_back({rank, number});
      ++number;
    }
  }
  table.first_seat[seats.size()] = number;

  std::int16_t listed = 0;
  for (std::size_t expert = 0; expert < taken_by.size(); ++expert) {
    const std::vector<Seat>& taken = taken_by[expert];
    if (taken.size() < 2) {
      table.seat_of[expert] = taken.empty() ? Seat{} : taken[0];
      continue;
    }
    table.seat_of[expert] = {static_cast<std::int16_t>(-std::ssize(taken)), listed};
    for (const Seat seat : taken) table.replicas[listed++] = seat;
  }
}

void SeatPlan::advance_to(u64 changes) {
  if (changes <= changes_) return;
  for (std::size_t rank = 0; rank < proposed_.size(); ++rank)
    std::ranges::copy(proposed_[rank], (*current_)[rank].begin());
  changes_ = changes;
}

}  // namespace ferry
