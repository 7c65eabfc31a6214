// The host's side of GPUDirect, on host memory and over TCP. The tests play the kernels.

#include <gtest/gtest.h>

#include <iomanip>
#include <thread>

#include "backends/porter.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "window/mapping.h"

namespace ferry {
namespace {

constexpr i64 kRingBytes = 1 << 20;
constexpr i32 kRowBytes = 14 << 10;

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
  Side(int rank, bool may_emulate, double timeout_seconds = 60) : peer(1 - rank) {
    const Topology topology(2, {0, 1}, [](int /*lower*/, int /*rank*/) { return true; });
    span = {.rank = rank,
            .topology = topology,
            .remote = {peer},
            .homes_served = {peer},
            .mirrors = {{}, {}},
            .porch = zeroed(layout.arena),
            .mirror_rings = {nullptr, nullptr},
            .dock = dock.get(),
            .ring_in_dock_of = std::vector(2, DockLayout::ring(0, kRingBytes))};
    span.crossing.dock = dock.get();
    span.mirrors[peer] = {mirror_memory.get(), mirror_layout};
    span.mirror_rings[peer] = dock.get() + DockLayout::ring(0, kRingBytes);
    span.port = std::make_unique<Port>(
        Nic{"lo"},
        Inbox::Places{rank, topology, span.porch.get(), layout, span.mirrors, {boards.data(), &boards[1]}},
        std::vector<std::shared_ptr<void>>(), direct(may_emulate));
    boards[rank].abort_from = kNever;
    porter.emplace(span, layout, outbox(), boards[rank], timeout_seconds);
  }

  static std::shared_ptr<std::byte> zeroed(i64 bytes) {
    return create_sparse_host_memory("test", bytes).memory;
  }
  [[nodiscard]] DirectMemory direct(bool may_emulate) const {
    return {{{{dock, DockLayout::ring(1, kRingBytes)}, {landing, kRingBytes}}}, false, may_emulate};
  }
  [[nodiscard]] Outbox& outbox() const { return *reinterpret_cast<Outbox*>(outbox_memory.get()); }
  [[nodiscard]] Window porch() const { return {span.porch.get(), layout}; }

  // Fills the next letter's cargo, once the porter has given that back, and returns where it is.
  [[nodiscard]] u64 load(int value) const {
    EXPECT_TRUE(comes_true([&] { return letters < load_acquire(outbox().taken) + Outbox::kLetters; }));
    std::memset(dock.get() + DockLayout::cargo(letters), value, kRowBytes);
    return DockLayout::cargo(letters);
  }

  [[nodiscard]] Letter& next_letter() const { return outbox().letters[letters % Outbox::kLetters]; }

  void post(std::initializer_list<Order> orders) {
    std::ranges::copy(orders, &next_letter().orders[0]);
    next_letter().num_orders = static_cast<i32>(orders.size());
    seal();
  }

  void post(const Duty& duty) {
    std::memcpy(&next_letter().content, &duty, sizeof(duty));
    next_letter().num_orders = Letter::kHoldsDuty;
    seal();
  }

  void seal() {
    store_release(next_letter().posted, letters + 1);
    ++letters;
  }

  // A row for a slot of the peer's ring, and the signal that says so.
  void post_row(i32 slot, int value, u64 signal) {
    post({{Record::kPut, peer, static_cast<u64>(layout.ring + i64{slot} * kRowBytes), load(value), kRowBytes,
           true},
          {Record::kSignal, peer, porch().offset_of(&porch().reply(span.rank, slot)), signal}});
  }

  int peer;
  u64 letters = 0;
  WindowLayout layout = WindowLayout::of(2, kRingBytes, SlotLayout::of(2, 0, 8, 1));
  MirrorLayout mirror_layout = MirrorLayout::of(1, kRingBytes);
  std::shared_ptr<std::byte> dock = zeroed(DockLayout::ring(1, kRingBytes));
  std::shared_ptr<std::byte> landing = zeroed(kRingBytes);
  std::shared_ptr<std::byte> mirror_memory = zeroed(mirror_layout.bytes());
  std::shared_ptr<std::byte> outbox_memory = zeroed(Outbox::bytes(2, layout.slots));
  std::vector<Board> boards = std::vector<Board>(2);
  Span span;
  std::optional<Porter> porter;
};

class DirectRowsTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string problem = ucx_info().problem; !problem.empty()) GTEST_SKIP() << problem;
    home = std::make_unique<Side>(0, true);
    gateway = std::make_unique<Side>(1, true);
    home->span.port->connect(1, gateway->span.port->address());
    gateway->span.port->connect(0, home->span.port->address());
    for (const Side* side : {home.get(), gateway.get()}) side->span.port->get_receipts_briefly();
  }

  std::unique_ptr<Side> home;
  std::unique_ptr<Side> gateway;
};

// Each lap writes more letters than the outbox has, so their cargo is used again.
TEST_F(DirectRowsTest, ASignalComesAfterItsRowAndACargoIsKeptUntilItHasLeft) {
  constexpr i32 kSlots = kRingBytes / kRowBytes;
  constexpr i32 kPutsToASlot = 5;
  for (int lap = 1; lap <= 4; ++lap) {
    for (i32 slot = 0; slot < kSlots * kPutsToASlot; ++slot)
      home->post_row(slot / kPutsToASlot, lap + slot / kPutsToASlot,
                     slot % kPutsToASlot + 1 == kPutsToASlot ? lap : 0);
    for (i32 slot = 0; slot < kSlots; ++slot) {
      ASSERT_TRUE(
          comes_true([&] { return load_acquire(gateway->porch().reply(0, slot)) == static_cast<u64>(lap); }));
      ASSERT_TRUE(is_filled_with(gateway->landing.get() + i64{slot} * kRowBytes, lap + slot));
    }
  }
  EXPECT_TRUE(comes_true([&] { return load_acquire(home->outbox().handed_over) == home->letters; }));
  EXPECT_GT(home->span.port->bytes_sent(), home->letters * kRowBytes);
}

TEST_F(DirectRowsTest, AGatewayPassesOnALoneTermOrdersASumAndDismissesItsWarps) {
  const RowFormat format = RowFormat::of(kRowBytes / 2, 2, 0);
  Duty duty{.step = 1,
            .ring = Ring::of(kRingBytes, kRowBytes),
            .sums = true,
            .format = format,
            .summing_warps = 300};
  duty.panel_items[0] = 3;
  gateway->post(duty);
  const auto errand = [](const Errand& each) { return Order{Record::kErrand, 1, packed(each)}; };
  home->post({{Record::kRelay, 1, 0, home->load(7), kRowBytes, true},
              errand({0, 1}),
              errand({1, 1, false}),
              errand({2, 1}),
              errand({})});
  MirrorHead& mirror = gateway->span.mirrors[0].head();
  for (i32 item = 0; item < 3; ++item) {
    ASSERT_TRUE(comes_true([&] { return load_acquire(mirror.invited[item]) == stamp(0, item); }));
    store_release(mirror.written[item], stamp(0, item));
  }
  ASSERT_TRUE(comes_true([&] { return load_acquire(home->porch().reply(1, 0)) == stamp(0, 0); }));
  EXPECT_TRUE(is_filled_with(home->landing.get(), 7));

  for (u64 number = 0; number <= 300; ++number) {
    SumOrder& order = gateway->outbox().sums[number % Outbox::kSums];
    ASSERT_TRUE(comes_true([&] { return load_acquire(order.posted) == number + 1; }));
    ASSERT_EQ(order.count, number == 0 ? 2 : 0);
    if (number == 0) {
      EXPECT_EQ(std::tuple(order.home, order.terms[0].item, order.terms[1].item), std::tuple(0, 1, 2));
      EXPECT_EQ(load_acquire(gateway->outbox().duty_done), 0);
    }
    store_release(order.taken, number + 1);
  }
  EXPECT_TRUE(comes_true([&] { return load_acquire(gateway->outbox().duty_done) == 1; }));
}

TEST_F(DirectRowsTest, APutPastARegionFailsTheLineAndItsSignalNeverComes) {
  home->post_row(kRingBytes / kRowBytes, 1, 1);
  ASSERT_TRUE(comes_true([&] { return load_acquire(home->outbox().handed_over) == 1; }));
  EXPECT_TRUE(home->span.port->lines()[1].has_failed);
  home->span.port->get_receipts_briefly();
  EXPECT_EQ(load_acquire(gateway->porch().reply(0, kRingBytes / kRowBytes)), 0);
}

TEST_F(DirectRowsTest, LettersForAPeerThatHasClosedStillLeave) {
  gateway.reset();
  for (u64 letter = 0; letter < 2 * Outbox::kLetters; ++letter) home->post_row(0, 1, 1);
  EXPECT_TRUE(comes_true([&] { return load_acquire(home->outbox().handed_over) == home->letters; }));
}

// A carrier that makes no progress is a peer that has been stopped.
TEST_F(DirectRowsTest, PutsToAStoppedPeerEndWithAnAbortOrTheTimeout) {
  for (const bool aborts : {true, false}) {
    const DirectMemory memory = gateway->direct(true);
    const auto stopped =
        make_ucx_carrier(Nic{"lo"}, 2, [](std::span<const std::byte> /*parcel*/) {}, &memory);
    std::ostringstream address;
    for (const char byte : std::string(sizeof(Key), 0) + stopped->address())
      address << std::hex << std::setw(2) << std::setfill('0') << +static_cast<u8>(byte);
    Side sender(0, true, aborts ? 60 : 0.01);
    sender.span.port->connect(1, address.str());
    sender.post_row(0, 1, 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(load_acquire(sender.outbox().taken), 0);
    if (aborts) store_release(sender.boards[0].abort_from, 1);  // as when a third rank has died
    EXPECT_TRUE(comes_true([&] { return load_acquire(sender.outbox().handed_over) == 1; }));
    EXPECT_EQ(sender.span.port->lines()[1].has_failed, !aborts);
  }
}

TEST_F(DirectRowsTest, AUcxThatCouldOnlyEmulatePutsIsRefused) {
  ::setenv("UCX_TCP_PUT_ENABLE", "n", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_THROW(Side(0, false), ResourceError);
  ::unsetenv("UCX_TCP_PUT_ENABLE");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace ferry
