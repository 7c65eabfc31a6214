// The parts that depend on the number of ranks, at the most that a group can have. None needs a peer.

#include <gtest/gtest.h>

#include <memory>

#include "bootstrap/ticket.h"
#include "core/text.h"
#include "ops/moe/compat/survey.h"
#include "ops/moe/plan/indexing.h"
#include "transport/net/proxy_fifo.h"

namespace ferry {
namespace {

TEST(LargeGroup, ASurveyTellsEveryRankFromEveryOther) {
  constexpr i32 kNodeRanks = 8;
  std::vector<i32> ids{0, 126, 127, 128, 256, -1, 384, 511};
  std::vector<u8> chosen(kMaxRanks);
  std::vector<i32> per_rank(kMaxRanks);
  std::vector<i32> per_node(kMaxRanks / kNodeRanks);
  std::vector<i32> per_expert(std::size_t{2} * kMaxRanks);
  survey({},
         {.ids = {reinterpret_cast<std::byte*>(ids.data()), 0, sizeof(i32)},
          .tokens = 1,
          .topk = static_cast<i32>(ids.size()),
          .node_ranks = kNodeRanks,
          .placement = {.experts = 2 * kMaxRanks, .ranks = kMaxRanks},
          .chosen = chosen.data(),
          .tokens_per_rank = per_rank.data(),
          .tokens_per_node = per_node.data(),
          .slots_per_expert = per_expert.data()},
         *std::make_unique<SurveyCounts>(), 0, 1);
  const auto listed = [](const auto& counts) {
    std::vector<i32> places;
    for (i32 at = 0; at < std::ssize(counts); ++at) places.insert(places.end(), counts[at], at);
    return places;
  };
  EXPECT_EQ(listed(chosen), (std::vector{0, 63, 64, 128, 192, 255}));
  EXPECT_EQ(listed(per_rank), listed(chosen));
  EXPECT_EQ(listed(per_node), (std::vector{0, 7, 8, 16, 24, 31}));
  EXPECT_EQ(listed(per_expert), (std::vector{0, 126, 127, 128, 256, 384, 511}));
}

TEST(LargeGroup, ATilesRecordFitsAWorkBatchAndTheLeastRing) {
  EXPECT_LE(TileRecord::bytes(kMaxRanks, kMaxTopk), WorkBatch::kBytes);
  for (i32 ranks = 1; ranks <= kMaxRanks; ++ranks)
    EXPECT_GE(Ring::of(least_ring_bytes(ranks), TileRecord::bytes(ranks, kMaxTopk)).slots, 2) << ranks;
}

TEST(LargeGroup, ATicketKeepsEveryRejoinListenerAndItsAbridgementOneThatOtherHostsReach) {
  Ticket ticket = Ticket::random(kMaxRanks);
  ticket.rejoin_addresses.assign(kMaxRanks, "4000@127.0.0.1");
  EXPECT_EQ(ticket.abridged().rejoin_addresses, std::vector<std::string>{"4000@127.0.0.1"});
  ticket.rejoin_addresses[200] = "4001@10.77.0.2";
  EXPECT_EQ(Ticket::parse(ticket.written()).rejoin_addresses, ticket.rejoin_addresses);
  EXPECT_EQ(Ticket::parse(ticket.abridged().written()).rejoin_addresses,
            std::vector<std::string>{"4001@10.77.0.2"});
}

TEST(LargeGroup, AMessageDescribesEightRanksAndNamesTheRest) {
  const auto describe = [](int rank) { return str_cat("<", rank, ">"); };
  EXPECT_EQ(describe_each({0, 1, 2, 3, 4, 5, 6, 7}, "", describe), "<0><1><2><3><4><5><6><7>");
  EXPECT_EQ(describe_each({0, 1, 2, 3, 4, 5, 6, 7, 80, 255}, "", describe),
            "<0><1><2><3><4><5><6><7>, and likewise ranks 80 and 255");
}

}  // namespace
}  // namespace ferry
