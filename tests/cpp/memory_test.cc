#include <algorithm>
#include <map>

#include "support.h"

namespace ferry::test {
namespace {

constexpr std::int64_t kArenaBytes = 1 << 20;

Group alone() { return {0, 1, {}}; }

TEST(Arena, RefusesWhenFullAndReusesWhatIsDropped) {
  Exchange exchange(alone(), options(kArenaBytes));
  const auto take_half = [&] { return exchange.empty(DType::kUInt8, {kArenaBytes / 2}); };
  Tensor first = take_half();
  const Tensor second = take_half();
  EXPECT_EQ(second.as<std::byte>() - first.as<std::byte>(), kArenaBytes / 2);
  expect_error<ResourceError>("arena_bytes", take_half);

  first.owner.reset();
  EXPECT_EQ(take_half().data, first.data);
}

TEST(Arena, ATensorOutlivesItsExchange) {
  Tensor tensor;
  {
    Exchange exchange(alone(), options(kArenaBytes));
    tensor = exchange.empty(DType::kFloat32, {3, 5});
    std::fill_n(tensor.as<float>(), 15, 2.0F);
  }
  EXPECT_EQ(values_of(tensor), std::vector(15, 2.0F));
}

TEST(Allocator, ByDefaultOutputsOwnTheirMemory) {
  Batch batch(0);
  const Dispatched got = Exchange(alone(), options()).dispatch(batch.payload(), batch.routing());
  EXPECT_EQ(got.rows.owner.use_count(), 1);
  EXPECT_EQ(values_of(got.rows), Reference(alone(), Layout::kExpert).dispatched());
}

TEST(Allocator, TheCallersSuppliesEveryOutput) {
  std::map<Output, std::vector<std::byte>> blocks;
  const Launch launch{.allocator = [&](Output output, Tensor& tensor) {
    blocks[output].resize(tensor.span_bytes());
    tensor.data = blocks[output].data();
  }};
  Exchange exchange(alone(), options());
  Batch batch(0);
  const Dispatched got = exchange.dispatch(batch.payload(), batch.routing(Layout::kRank), launch);

  EXPECT_EQ(got.rows.data, blocks.at(Output::kRows).data());
  EXPECT_EQ(got.topk_ids.value().data, blocks.at(Output::kTopkIds).data());
  EXPECT_EQ(got.topk_weights.value().data, blocks.at(Output::kTopkWeights).data());
  EXPECT_EQ(got.summary.value().data, blocks.at(Output::kSummary).data());
  EXPECT_EQ(got.route.sent.data, blocks.at(Output::kSent).data());
  EXPECT_EQ(got.route.received.data, blocks.at(Output::kReceived).data());
  expect_there_and_back(alone(), exchange, got);
}

TEST(Allocator, OneThatThrowsLeavesNoPeerWaiting) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    if (group.rank() == 0) {
      const Launch launch{.allocator = [](Output, Tensor&) { throw std::bad_alloc(); }};
      EXPECT_ANY_THROW(exchange.dispatch(batch.payload(), batch.routing(), launch));
    } else {
      expect_error<PeerRefused>("rank 0", [&] { exchange.dispatch(batch.payload(), batch.routing()); });
    }
    expect_round_trip(group, exchange);
  });
}

}  // namespace
}  // namespace ferry::test
