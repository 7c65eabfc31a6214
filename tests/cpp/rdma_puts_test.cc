// The host's side of GPUDirect, on host memory. The tests play the kernels. They run over TCP, unless
// FERRY_TEST_NIC names an RDMA port.

#include <gtest/gtest.h>

#include <iomanip>
#include <thread>

#include "core/text.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "memory/mapping.h"
#include "transport/net/send_proxy.h"

namespace ferry {
namespace {

constexpr i64 kRingBytes = 1 << 20;
constexpr i32 kRowBytes = 14 << 10;

Nic test_nic() { return {env_text("FERRY_TEST_NIC").value_or("lo")}; }

template <class Condition>
bool comes_true(Condition condition) {
  const auto start = Clock::now();
  while (!condition() && seconds_since(start) < 30) std::this_thread::yield();
  return condition();
}

bool is_filled_with(const std::byte* row, int value) {
  return std::all_of(row, row + kRowBytes,
                     [&](std::byte each) { return each == static_cast<std::byte>(value); });
}

// One of two ranks, each a node of its own.
struct Side {
  // An RDMA port must make real puts.
  explicit Side(int rank, double timeout_seconds = 60, bool may_emulate = !test_nic().is_rdma(),
                const Nic& nic = test_nic())
      : peer(1 - rank) {
    const Topology topology(2, {0, 1}, [](int /*lower*/, int /*rank*/) { return true; });
    net = {.rank = rank,
           .topology = topology,
           .remote = {peer},
           .homes_served = {peer},
           .forward_buffers = {{}, {}},
           .staging_window = zeroed(layout.arena),
           .forward_buffer_rings = {nullptr, nullptr},
           .send_region = send_region.get(),
           .ring_in_send_region_of = std::vector(2, SendRegionLayout::ring(0, kRingBytes))};
    net.net_state.send_region = send_region.get();
    net.forward_buffers[peer] = {forward_buffer_memory.get(), forward_buffer_layout};
    net.forward_buffer_rings[peer] = send_region.get() + SendRegionLayout::ring(0, kRingBytes);
    net.endpoint =
        std::make_unique<NetEndpoint>(nic,
                                      MessageHandler::Places{rank,
                                                             topology,
                                                             net.staging_window.get(),
                                                             layout,
                                                             net.forward_buffers,
                                                             {control_blocks.data(), &control_blocks[1]}},
                                      std::vector<std::shared_ptr<void>>(), direct(may_emulate));
    control_blocks[rank].abort_from = kNever;
    send_proxy.emplace(net, layout, fifo(), control_blocks[rank], timeout_seconds);
  }

  static std::shared_ptr<std::byte> zeroed(i64 bytes) {
    return create_sparse_host_memory("test", bytes).memory;
  }
  [[nodiscard]] DirectMemory direct(bool may_emulate) const {
    return {{{{send_region, SendRegionLayout::ring(1, kRingBytes)}, {recv_region, kRingBytes}}},
            false,
            may_emulate};
  }
  [[nodiscard]] ProxyFifo& fifo() const { return *reinterpret_cast<ProxyFifo*>(fifo_memory.get()); }
  [[nodiscard]] Window staging_window() const { return {net.staging_window.get(), layout}; }

  // Fills the next work batch's cargo, once the send proxy has given that back, and returns where it is.
  [[nodiscard]] u64 load(int value) const {
    EXPECT_TRUE(
        comes_true([&] { return work_batches < load_acquire(fifo().taken) + ProxyFifo::kWorkBatches; }));
    std::memset(send_region.get() + SendRegionLayout::send_buffer(work_batches), value, kRowBytes);
    return SendRegionLayout::send_buffer(work_batches);
  }

  [[nodiscard]] WorkBatch& next_work_batch() const {
    return fifo().work_batches[work_batches % ProxyFifo::kWorkBatches];
  }

  void post(std::initializer_list<WorkRequest> requests) {
    std::ranges::copy(requests, &next_work_batch().requests[0]);
    next_work_batch().num_requests = static_cast<i32>(requests.size());
    seal();
  }

  void post(const GatewayArgs& gateway_args) {
    std::memcpy(&next_work_batch().content, &gateway_args, sizeof(gateway_args));
    next_work_batch().num_requests = WorkBatch::kHoldsGatewayArgs;
    seal();
  }

  void seal() {
    store_release(next_work_batch().posted, work_batches + 1);
    ++work_batches;
  }

  // A row for a slot of the peer's ring, and the signal that says so.
  void post_row(i32 slot, int value, u64 signal) {
    post({{WireOp::kPut, peer, static_cast<u64>(layout.ring + i64{slot} * kRowBytes), load(value), kRowBytes,
           true},
          {WireOp::kSignal, peer, staging_window().offset_of(&staging_window().reply(net.rank, slot)),
           signal}});
  }

  int peer;
  u64 work_batches = 0;
  WindowLayout layout = WindowLayout::of(2, kRingBytes, BankLayout::of(2, 0));
  ForwardBufferLayout forward_buffer_layout = ForwardBufferLayout::of(1, kRingBytes);
  std::shared_ptr<std::byte> send_region = zeroed(SendRegionLayout::ring(1, kRingBytes));
  std::shared_ptr<std::byte> recv_region = zeroed(kRingBytes);
  std::shared_ptr<std::byte> forward_buffer_memory = zeroed(forward_buffer_layout.bytes());
  std::shared_ptr<std::byte> fifo_memory = zeroed(ProxyFifo::bytes(2, layout.slots));
  std::vector<ControlBlock> control_blocks = std::vector<ControlBlock>(2);
  NetContext net;
  std::optional<SendProxy> send_proxy;
};

class DirectRowsTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string problem = ucx_info().problem; !problem.empty()) GTEST_SKIP() << problem;
    home = std::make_unique<Side>(0);
    gateway = std::make_unique<Side>(1);
    home->net.endpoint->connect(1, gateway->net.endpoint->address());
    gateway->net.endpoint->connect(0, home->net.endpoint->address());
    for (const Side* side : {home.get(), gateway.get()}) side->net.endpoint->get_acks_briefly();
  }

  std::unique_ptr<Side> home;
  std::unique_ptr<Side> gateway;
};

// Each lap writes more work batches than the proxy FIFO has, so their cargo is used again.
TEST_F(DirectRowsTest, ASignalComesAfterItsRowAndACargoIsKeptUntilItHasLeft) {
  constexpr i32 kSlots = kRingBytes / kRowBytes;
  constexpr i32 kPutsToASlot = 5;
  for (int lap = 1; lap <= 4; ++lap) {
    for (i32 slot = 0; slot < kSlots * kPutsToASlot; ++slot)
      home->post_row(slot / kPutsToASlot, lap + slot / kPutsToASlot,
                     slot % kPutsToASlot + 1 == kPutsToASlot ? lap : 0);
    for (i32 slot = 0; slot < kSlots; ++slot) {
      ASSERT_TRUE(comes_true(
          [&] { return load_acquire(gateway->staging_window().reply(0, slot)) == static_cast<u64>(lap); }));
      ASSERT_TRUE(is_filled_with(gateway->recv_region.get() + i64{slot} * kRowBytes, lap + slot));
    }
  }
  EXPECT_TRUE(comes_true([&] { return load_acquire(home->fifo().handed_over) == home->work_batches; }));
  EXPECT_GT(home->net.endpoint->bytes_sent(), home->work_batches * kRowBytes);
}

TEST_F(DirectRowsTest, AGatewayPassesOnALoneTermOrdersASumAndDismissesItsWarps) {
  const RowFormat format = RowFormat::of(kRowBytes / 2, 2, 0);
  GatewayArgs gateway_args{.step = 1,
                           .ring = Ring::of(kRingBytes, kRowBytes),
                           .sums = true,
                           .format = format,
                           .summing_warps = 300};
  gateway_args.panel_items[0] = 3;
  gateway->post(gateway_args);
  const auto forward_request = [](const ForwardRequest& each) {
    return WorkRequest{WireOp::kForwardRequest, 1, packed(each)};
  };
  home->post({{WireOp::kForward, 1, 0, home->load(7), kRowBytes, true},
              forward_request({0, 1}),
              forward_request({1, 1, false}),
              forward_request({2, 1}),
              forward_request({})});
  ForwardBufferHead& forward_buffer = gateway->net.forward_buffers[0].head();
  for (i32 item = 0; item < 3; ++item) {
    ASSERT_TRUE(
        comes_true([&] { return load_acquire(forward_buffer.invited[item]) == sequence_value(0, item); }));
    store_release(forward_buffer.written[item], sequence_value(0, item));
  }
  ASSERT_TRUE(
      comes_true([&] { return load_acquire(home->staging_window().reply(1, 0)) == sequence_value(0, 0); }));
  EXPECT_TRUE(is_filled_with(home->recv_region.get(), 7));

  for (u64 number = 0; number <= 300; ++number) {
    SumRequest& order = gateway->fifo().sums[number % ProxyFifo::kSums];
    ASSERT_TRUE(comes_true([&] { return load_acquire(order.posted) == number + 1; }));
    ASSERT_EQ(order.count, number == 0 ? 2 : 0);
    if (number == 0) {
      EXPECT_EQ(std::tuple(order.home, order.terms[0].item, order.terms[1].item), std::tuple(0, 1, 2));
      EXPECT_EQ(load_acquire(gateway->fifo().gateway_done), 0);
    }
    store_release(order.taken, number + 1);
  }
  EXPECT_TRUE(comes_true([&] { return load_acquire(gateway->fifo().gateway_done) == 1; }));
}

TEST_F(DirectRowsTest, APutPastARegionFailsTheLineAndItsSignalNeverComes) {
  home->post_row(kRingBytes / kRowBytes, 1, 1);
  ASSERT_TRUE(comes_true([&] { return load_acquire(home->fifo().handed_over) == 1; }));
  EXPECT_TRUE(home->net.endpoint->connections()[1].has_failed);
  home->net.endpoint->get_acks_briefly();
  EXPECT_EQ(load_acquire(gateway->staging_window().reply(0, kRingBytes / kRowBytes)), 0);
}

TEST_F(DirectRowsTest, WorkBatchesForAPeerThatHasClosedStillLeave) {
  gateway.reset();
  for (u64 work_batch = 0; work_batch < 2 * ProxyFifo::kWorkBatches; ++work_batch) home->post_row(0, 1, 1);
  EXPECT_TRUE(comes_true([&] { return load_acquire(home->fifo().handed_over) == home->work_batches; }));
}

// A transport that makes no progress is a peer that has been stopped.
struct StoppedPeer {
  StoppedPeer(const Side& owner, Side& sender)
      : memory(owner.direct(true)),
        transport(make_ucx_transport(test_nic(), 2, [](std::span<const std::byte> /*message*/) {}, &memory)) {
    std::ostringstream address;
    for (const char byte : std::string(sizeof(Key), 0) + transport->address())
      address << std::hex << std::setw(2) << std::setfill('0') << +static_cast<u8>(byte);
    sender.net.endpoint->connect(1, address.str());
  }

  DirectMemory memory;
  std::unique_ptr<NetTransport> transport;
};

TEST_F(DirectRowsTest, PutsToAStoppedPeerEndWithAnAbortOrTheTimeout) {
  for (const bool aborts : {true, false}) {
    Side sender(0, aborts ? 60 : 0.01);
    const StoppedPeer stopped(*gateway, sender);
    sender.post_row(0, 1, 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(load_acquire(sender.fifo().taken), 0);
    if (aborts) store_release(sender.control_blocks[0].abort_from, 1);  // as when a third rank has died
    EXPECT_TRUE(comes_true([&] { return load_acquire(sender.fifo().handed_over) == 1; }));
    EXPECT_EQ(sender.net.endpoint->connections()[1].has_failed, !aborts);
  }
}

TEST_F(DirectRowsTest, SlowPutsOfAHookedSendOutliveAPeerThatClosesAfterTheStep) {
  Side sender(0);
  const StoppedPeer slow(*gateway, sender);
  sender.post_row(0, 1, 1);
  store_release(sender.fifo().owed, sender.work_batches);
  store_release(sender.control_blocks[0].finished, 1);
  store_release(sender.control_blocks[0].abort_from, 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(1500));  // an aborted step's puts get one second
  EXPECT_EQ(load_acquire(sender.fifo().handed_over), 0);
  store_release(sender.control_blocks[0].abort_from, 1);
  EXPECT_TRUE(comes_true([&] { return load_acquire(sender.fifo().handed_over) == 1; }));
}

TEST_F(DirectRowsTest, AUcxThatCouldOnlyEmulatePutsIsRefused) {
  ::setenv("UCX_TCP_PUT_ENABLE", "n", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_THROW(Side(0, 60, false, Nic{"lo"}), ResourceError);
  ::unsetenv("UCX_TCP_PUT_ENABLE");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace ferry
