#include "support.h"

namespace ferry::test {
namespace {

// Rank 1 makes a bad dispatch. It gets `Expected`, its peer is told, and the exchange goes on working.
template <class Expected>
void expect_refusal(const std::string& words, const std::function<void(Payload&, Routing&)>& poison) {
  run_ranks(2, [&](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    Payload payload = batch.payload();
    Routing routing = batch.routing();
    const auto dispatch = [&] { exchange.dispatch(payload, routing); };
    if (group.rank() == 1) {
      poison(payload, routing);
      expect_error<Expected>(words, dispatch);
    } else {
      EXPECT_EQ(expect_error<PeerRefused>("rank 1", dispatch), std::vector{1});
    }
    expect_round_trip(group, exchange);
  });
}

TEST(Errors, AWrongDtypeIsInvalidType) {
  expect_refusal<InvalidType>("x has dtype int32",
                              [](Payload& payload, Routing&) { payload.x.dtype = DType::kInt32; });
}

TEST(Errors, AWrongDeviceIsInvalidValue) {
  expect_refusal<InvalidValue>("x is on cuda:0",
                               [](Payload& payload, Routing&) { payload.x.device = Device::cuda(0); });
}

TEST(Errors, ANullPointerIsInvalidValue) {
  expect_refusal<InvalidValue>("topk_ids has no memory",
                               [](Payload&, Routing& routing) { routing.topk_ids.data = nullptr; });
}

TEST(Errors, AnIdOutOfRangeIsInvalidValue) {
  expect_refusal<InvalidValue>(
      "99", [](Payload&, Routing& routing) { routing.topk_ids.as<std::int32_t>()[4] = 99; });
}

TEST(Errors, RanksThatDisagreeGetMismatch) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions own = options();
    own.num_experts += group.rank();
    expect_error<Mismatch>("num_experts", [&] { const Exchange exchange(group, own); });
  });
}

TEST(Errors, TooLittleCapacityIsOverflowOnEveryRank) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    Routing routing = batch.routing();
    routing.capacity = group.rank() == 0 ? 1 : 1000;
    const auto dispatch = [&] {
      exchange.dispatch(batch.payload(), routing);
      exchange.check();
    };
    EXPECT_EQ(expect_error<Overflow>("capacity", dispatch), std::vector{0});
    expect_round_trip(group, exchange);
  });
}

TEST(Errors, APeerThatClosedIsLost) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    const auto use = [&] { expect_round_trip(group, exchange); };
    if (group.rank() == 0) {
      exchange.close();
      expect_error<InvalidValue>("closed", use);
    } else {
      EXPECT_EQ(expect_error<PeerLost>("rank 0", use), std::vector{0});
    }
  });
}

TEST(Errors, ARouteOfAnotherExchangeIsInvalidValue) {
  const Group alone(0, 1, {});
  Exchange first(alone, options());
  Exchange second(alone, options());
  Batch batch(0);
  const Dispatched got = first.dispatch(batch.payload(), batch.routing());
  expect_error<InvalidValue>("another Exchange", [&] { second.combine(got.rows, got.route); });
}

TEST(Errors, AGroupChecksItsRankAndItsAllGather) {
  expect_error<InvalidValue>("rank is 2 in a group of size 2", [] { const Group group(2, 2, {}); });
  expect_error<InvalidValue>("needs an all_gather", [] { const Group group(0, 2, {}); });
  const Group forgetful(0, 2, [](const std::string& blob) { return std::vector{blob}; });
  expect_error<InvalidValue>("one blob for each of the 2 ranks", [&] { (void)forgetful.all_gather("a"); });
}

TEST(Errors, AViewChecksItsShape) {
  expect_error<InvalidValue>("negative", [] { Tensor::view(nullptr, DType::kUInt8, {4, -1}); });
  expect_error<InvalidValue>("too large", [] { Tensor::view(nullptr, DType::kUInt8, {INT64_MAX, 4}); });
  expect_error<InvalidValue>("at most 3 dimensions",
                             [] { Tensor::view(nullptr, DType::kUInt8, {1, 1, 1, 1}); });
}

}  // namespace
}  // namespace ferry::test
