#include <algorithm>
#include <tuple>

#include "support.h"

namespace ferry::test {
namespace {

class RoundTrip : public testing::TestWithParam<std::tuple<Layout, int>> {
 protected:
  static Layout layout() { return std::get<Layout>(GetParam()); }
  static int ranks() { return std::get<int>(GetParam()); }
};

TEST_P(RoundTrip, MatchesTheReference) {
  run_ranks(ranks(), [](const Group& group) {
    Exchange exchange(group, options());
    expect_round_trip(group, exchange, layout());
  });
}

TEST_P(RoundTrip, ARouteCarriesNewRowsAfterOtherCalls) {
  run_ranks(ranks(), [](const Group& group) {
    Exchange exchange(group, options());
    Batch first(group.rank());
    const Route route = exchange.dispatch(first.payload(), first.routing(layout())).route;
    std::ranges::reverse(first.ids);
    exchange.dispatch(first.payload(), first.routing(layout()));

    constexpr int kSeed = 77;
    Batch second(group.rank(), kSeed);
    const Dispatched got = exchange.dispatch(second.payload(), route);
    EXPECT_FALSE(got.summary);
    expect_there_and_back(group, exchange, got, kSeed);
  });
}

TEST_P(RoundTrip, RowsLandInTheArenaAndAreSummedFromIt) {
  run_ranks(ranks(), [](const Group& group) {
    Exchange exchange(group, options(1 << 20));
    Batch batch(group.rank());
    Payload payload = batch.payload();
    payload.out = exchange.empty(DType::kFloat32, {1000, kHidden});
    const Dispatched got = exchange.dispatch(payload, batch.routing(layout()));
    EXPECT_EQ(got.rows.data, payload.out->data);
    expect_there_and_back(group, exchange, got);
  });
}

std::string name_of_case(const testing::TestParamInfo<RoundTrip::ParamType>& info) {
  const auto [layout, ranks] = info.param;
  return (layout == Layout::kExpert ? "ExpertLayoutOn" : "RankLayoutOn") + std::to_string(ranks);
}

INSTANTIATE_TEST_SUITE_P(Cpu, RoundTrip,
                         testing::Combine(testing::Values(Layout::kExpert, Layout::kRank),
                                          testing::Values(1, 3)),
                         name_of_case);

TEST(Reduce, SumsEachTokensRowsOnThisRank) {
  run_ranks(1, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(0);
    Routing routing = batch.routing();
    routing.extras.provenance.source_stride = 0;
    const Dispatched got = exchange.dispatch(batch.payload(), routing);
    const Tensor& arrivals = got.arrivals.value();

    std::vector<float> expected;
    for (std::int64_t token = 0; token < batch.tokens; ++token) {
      const auto rows = std::ranges::count_if(std::span(batch.ids).subspan(token * kTopk, kTopk),
                                              [](std::int32_t id) { return id >= 0; });
      if (rows > 0) batch.append_row(token, expected, static_cast<float>(rows));
    }
    std::vector<float> sums(expected.size());
    const Tensor out = Tensor::view(sums.data(), DType::kFloat32, {arrivals.shape[0], kHidden});
    exchange.reduce(got.rows, got.route, arrivals, out);
    EXPECT_EQ(sums, expected);

    Tensor too_few = got.rows;
    --too_few.shape[0];
    EXPECT_THROW(exchange.reduce(too_few, got.route, arrivals, out), InvalidValue);
  });
}

TEST(Dispatch, CountsTheRowsOfEachLocalExpert) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    const Dispatched got = exchange.dispatch(batch.payload(), batch.routing());

    std::vector<std::int32_t> counts;
    for (const std::int32_t expert : exchange.local_experts()) {
      const auto count = std::ranges::count(Batch(0).ids, expert) + std::ranges::count(Batch(1).ids, expert);
      counts.push_back(static_cast<std::int32_t>(count));
    }
    EXPECT_EQ(got.host_counts, counts);
    const auto words = values_of<std::int32_t>(got.summary.value());
    const auto first_count = words.begin() + summary::kCounts;
    EXPECT_EQ(words[summary::kRows], got.rows.shape[0]);
    EXPECT_EQ(std::vector(first_count, first_count + std::ssize(counts)), counts);
  });
}

TEST(Exchange, WorksAfterAMove) {
  run_ranks(2, [](const Group& group) {
    Exchange first(group, options());
    Exchange second(std::move(first));
    expect_round_trip(group, second);
    second = Exchange(group, options());
    expect_round_trip(group, second);
  });
}

}  // namespace
}  // namespace ferry::test
