#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>

#include "support.h"

namespace {

thread_local std::int64_t allocations = 0;

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes + 1);
}

void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)

namespace ferry::test {
namespace {

// The padded layout weighs rows as the expert layout does, and these sums are exact in any order.
void expect_combined(const Group& group, const Tensor& out, int seed = 0) {
  EXPECT_EQ(values_of(out), Reference(group, Layout::kExpert, seed).combined());
}

TEST(Decoding, TwoHookedCallsAreReceivedInEitherOrder) {
  run_ranks(3, [](const Group& group) {
    Exchange exchange(group, options());
    std::array batches{Batch(group.rank(), 0), Batch(group.rank(), 1)};
    std::array<Hook, 2> hooks;
    std::array<Dispatched, 2> got;
    for (const int i : {0, 1}) {
      got.at(i) = exchange.dispatch(batches.at(i).payload(), batches.at(i).routing(Layout::kPadded),
                                    {.hook = &hooks.at(i)});
    }
    for (const int i : {group.rank() % 2, 1 - group.rank() % 2}) exchange.receive(hooks.at(i));
    for (const Dispatched& each : got) run_experts(group, each);
    for (const int i : {0, 1}) expect_combined(group, exchange.combine(got.at(i).rows, got.at(i).route), i);
  });
}

TEST(Decoding, AHookThatIsDestroyedWithItsOutputsHoldsUpNothing) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    for (int call = 0; call < 4; ++call) {
      Hook hook;
      const Dispatched got =
          exchange.dispatch(batch.payload(), batch.routing(Layout::kPadded), {.hook = &hook});
      if (call % 2 == group.rank()) exchange.receive(hook);
    }
    expect_round_trip(group, exchange);
    expect_error<InvalidValue>("hook is empty", [&] { exchange.receive(Hook()); });
  });
}

TEST(Decoding, TheSourceLayoutSumsFromItsBufferAndItsViewsOutliveTheExchange) {
  run_ranks(2, [](const Group& group) {
    constexpr std::int64_t kWidth = 4;
    std::array<float, kWidth> x{1, 2, 3, static_cast<float>(group.rank())};
    std::array<std::int32_t, 2> ids{0, 1};
    Dispatched got;
    {
      Exchange exchange(group, {.num_experts = 2, .hidden = kWidth, .topk = 2});
      got = exchange.dispatch({Tensor::view(x.data(), DType::kFloat32, {1, kWidth})},
                              {.topk_ids = Tensor::view(ids.data(), DType::kInt32, {1, 2}),
                               .layout = Layout::kSource,
                               .capacity = 1});
      const Tensor results = exchange.combine_buffer(got.route, DType::kFloat32, kWidth);
      std::copy_n(got.rows.as<float>(), 2 * kWidth, results.as<float>());
      EXPECT_EQ(values_of(exchange.combine(results, got.route)), (std::vector<float>{2, 4, 6, 2 * x[3]}));
    }
    EXPECT_EQ(got.rows.as<float>()[2 * kWidth - 1], 1);
  });
}

TEST(Decoding, TheSourceLayoutRefusesTablesThatItWouldNotFill) {
  run_ranks(1, [](const Group& group) {
    std::array<float, 4> x{};
    std::array<std::int32_t, 1> ids{};
    Exchange exchange(group, {.num_experts = 1, .hidden = 4, .topk = 1});
    Routing routing{.topk_ids = Tensor::view(ids.data(), DType::kInt32, {1, 1}), .layout = Layout::kSource};
    routing.extras.provenance.row_tokens = true;
    expect_error<InvalidValue>("provenance does not go with", [&] {
      (void)exchange.dispatch({Tensor::view(x.data(), DType::kFloat32, {1, 4})}, routing);
    });
  });
}

TEST(Decoding, ARoundTripAllocatesNothingButItsOutputs) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, options());
    Batch batch(group.rank());
    std::vector<std::byte> pool(8 << 20);
    std::size_t used = 0;
    Launch launch{.allocator = [&](Output, Tensor& tensor) {
      tensor.data = &pool.at(used);
      used += tensor.span_bytes() / 16 * 16 + 16;
    }};
    Hook hook;
    for (Hook* const each : {static_cast<Hook*>(nullptr), &hook}) {
      launch.hook = each;
      const std::int64_t before = allocations;
      const Dispatched got = exchange.dispatch(batch.payload(), batch.routing(Layout::kPadded), launch);
      if (each != nullptr) exchange.receive(hook);
      run_experts(group, got);
      const Tensor out = exchange.combine(got.rows, got.route, {}, launch);
      if (each != nullptr) exchange.receive(hook);
      EXPECT_EQ(allocations, before);
      expect_combined(group, out);
      EXPECT_GT(allocations, before);  // so the count works
    }
  });
}

}  // namespace
}  // namespace ferry::test
