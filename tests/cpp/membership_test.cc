#include <unistd.h>

#include <optional>

#include "ops/moe/plan/seats.h"
#include "support.h"

namespace ferry::test {
namespace {

TEST(Membership, ARankThatLeftIsMaskedAndThenReplaced) {
  run_ranks(3, [](const Group& group) {
    std::optional<Exchange> exchange(std::in_place, group, options());
    expect_round_trip(group, exchange.value());
    if (group.rank() == 1) {
      const std::string ticket = exchange.value().ticket();
      exchange.emplace(Group::from_ticket(ticket, 1), options());
    } else {
      EXPECT_EQ(expect_error<PeerLost>("closed its Exchange", [&] { exchange.value().barrier(); }),
                std::vector{1});
      exchange.value().mask({1});
      EXPECT_EQ(exchange.value().masked(), std::vector{1});
      while (exchange.value().admit().empty()) std::this_thread::yield();
    }
    EXPECT_TRUE(exchange.value().masked().empty());
    expect_round_trip(group, exchange.value());
  });
}

TEST(Membership, AReplacementWaitsWithTheMembersForAnotherThatTheyAreTakingBack) {
  run_ranks(3, [](const Group& group) {
    ExchangeOptions shrinking = options();
    shrinking.shrink = true;
    shrinking.timeout_seconds = 10;
    std::optional<Exchange> exchange(std::in_place, group, shrinking);
    const std::string ticket = exchange.value().ticket();
    if (group.rank() != 0) exchange.reset();
    (void)group.all_gather("");
    if (group.rank() == 0) {
      exchange.value().take_back({1, 2});
    } else {
      if (group.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(500));
      exchange.emplace(Group::from_ticket(ticket, group.rank()), shrinking);
    }
    exchange.value().barrier();
    EXPECT_TRUE(exchange.value().left_out().empty());
  });
}

TEST(Membership, AProposedPlacementIsTakenOnlyOnceAMemberHasTakenIt) {
  const Seats first{.experts = {{0, 1}, {2, -1}}};
  const Seats second{.experts = {{2, 1}, {0, 2}}, .shares = {{3, 1}, {1, 2}}};
  SeatPlan plan(first);
  const auto read_before = plan.current();
  plan.propose(second);
  plan.advance_to(0);
  EXPECT_EQ(plan.after(0), first);
  EXPECT_EQ(plan.after(1), second);
  plan.advance_to(1);
  EXPECT_EQ(*plan.current(), second);
  EXPECT_EQ(*read_before, first);
}

TEST(Membership, SeatsThatTheTableCannotHoldAreRefused) {
  const auto refused = [](const char* words, const Seats& seats) {
    expect_error<InvalidValue>(words, [&] { check_seats(seats, 2, 2); });
  };
  refused("no seat for expert 1", {.experts = {{0}, {0}}});
  refused("an expert in placement is 2", {.experts = {{0}, {1, 2}}});
  refused("not shaped like", {.experts = {{0}, {1, 0}}, .shares = {{1}, {1}}});
  refused("a share in placement is 0", {.experts = {{0}, {1, 0}}, .shares = {{1}, {1, 0}}});
  refused("shares in placement is 4097", {.experts = {{0}, {1, 0}}, .shares = {{4096}, {9, 1}}});
}

TEST(Membership, AutomaticMaskingThrowsOnce) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions masking = options();
    masking.auto_mask = true;
    Exchange exchange(group, masking);
    if (group.rank() == 0) return;
    expect_error<PeerLost>("goes on without rank 0", [&] { exchange.barrier(); });
    exchange.barrier();
    EXPECT_EQ(exchange.masked(), std::vector{0});
  });
}

TEST(Inspection, ReportsTheCallsAndStepsOfAnOpenExchange) {
  run_ranks(1, [](const Group& group) {
    Exchange exchange(group, options());
    exchange.barrier();
    const std::vector<ExchangeReport> reports = inspect_exchanges(::getpid());
    ASSERT_EQ(reports.size(), 1);
    EXPECT_EQ(reports[0].name, exchange.name());
    EXPECT_EQ(reports[0].ranks.at(0).calls.at(0).name, "barrier");
    EXPECT_EQ(reports[0].ranks.at(0).steps.at(0).outcome, "fine");
    exchange.close();
    EXPECT_TRUE(inspect_exchanges(::getpid()).empty());
  });
}

}  // namespace
}  // namespace ferry::test
