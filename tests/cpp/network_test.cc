// The parts of the network that need no peer: the parsers and the nodes.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>

#include "comm/health/heartbeat.h"
#include "transport/net/message_handler.h"

namespace ferry {
namespace {

Topology topology_of(const std::vector<int>& labels) {
  std::vector<int> members;
  for (int rank = 0; rank < std::ssize(labels); ++rank) {
    if (labels[rank] >= 0) members.push_back(rank);
  }
  return {static_cast<int>(labels.size()), members,
          [&](int lower, int rank) { return labels[lower] != labels[rank]; }};
}

using Bytes = std::vector<std::byte>;

struct alignas(128) Line {
  std::array<std::byte, 128> bytes;
};

bool is_zero(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte each) { return each == std::byte{}; });
}

// Rank 0, which shares its node with rank 1 and is the gateway of rank 2 but not of rank 3.
class HandlerTest : public testing::Test {
 protected:
  static constexpr Key kKey{11, 12};
  static constexpr i64 kRingBytes = 4096;

  void open() {
    handler = std::make_unique<MessageHandler>(
        MessageHandler::Places{0,
                               topology_of({0, 0, 1, 1}),
                               memory.data(),
                               layout,
                               {{}, {}, forward_buffer, {}},
                               {nullptr, nullptr, control_blocks.data(), &control_blocks[1]}},
        kKey);
  }

  void SetUp() override { open(); }

  [[nodiscard]] Window window() { return {memory.data(), layout}; }
  [[nodiscard]] u64 offset_of(const void* place) const {
    return static_cast<const std::byte*>(place) - memory.data();
  }

  static Bytes sealed(ActiveMessage& message, u32 source = 2, u32 sequence = 0, Key key = kKey) {
    message.seal({key, source, sequence});
    Bytes bytes(message.bytes().begin(), message.bytes().end());
    message.clear();
    return bytes;
  }

  static void put(ActiveMessage& message, WireOp kind, u64 offset, std::size_t bytes) {
    std::memset(message.add_bytes(kind, offset, bytes), 'x', bytes);
  }

  // One of every kind of record, at the very end of what it may reach.
  Bytes every_record() {
    ActiveMessage message;
    put(message, WireOp::kPut, layout.ring + kRingBytes - 5, 5);
    put(message, WireOp::kPut, offset_of(&window().header(1, 2)), offsetof(Header, step));
    message.add(WireOp::kSignal, offset_of(&window().reply(2, kMaxSlots - 1)), 7);
    put(message, WireOp::kForward, kRingBytes - 9, 9);
    message.add({5, 1, false, true, 0x80000001});
    message.add(ForwardRequest{});
    put(message, WireOp::kReason, sizeof(ControlBlock::reasons) - 3, 3);
    message.add(WireOp::kEndOfStep, 8);
    message.add(WireOp::kFlush, 9);
    message.add(WireOp::kAck, 10);
    return sealed(message);
  }

  WindowLayout layout = WindowLayout::of(4, kRingBytes, BankLayout::of(4, 4 * kFlagSpacing, 512, 1024));
  std::vector<Line> window_lines = std::vector<Line>(layout.arena / sizeof(Line));
  std::span<std::byte> memory = std::as_writable_bytes(std::span(window_lines));
  ForwardBufferLayout forward_buffer_layout{3, kRingBytes};
  std::vector<Line> forward_buffer_lines = std::vector<Line>(forward_buffer_layout.bytes() / sizeof(Line));
  ForwardBuffer forward_buffer{forward_buffer_lines[0].bytes.data(), forward_buffer_layout};
  std::vector<ControlBlock> control_blocks = std::vector<ControlBlock>(2);
  std::unique_ptr<MessageHandler> handler;
};

TEST_F(HandlerTest, EveryKindOfRecordTakesEffect) {
  handler->take(every_record());
  EXPECT_FALSE(handler->sender(2).garbled);
  EXPECT_EQ(window().ring()[kRingBytes - 1], std::byte{'x'});
  EXPECT_EQ(window().reply(2, kMaxSlots - 1), 7);
  EXPECT_EQ(forward_buffer.ring()[kRingBytes - 1], std::byte{'x'});
  EXPECT_EQ(forward_buffer.head().forward_requests_come, 2);
  const ForwardRequest first = forward_buffer.forward_request(0);
  EXPECT_EQ(std::tuple(first.item, first.rank, first.ends_run, first.side_columns),
            std::tuple(5, 1, false, 0x80000001));
  EXPECT_EQ(forward_buffer.forward_request(1).rank, ForwardRequest::kEnd);
  EXPECT_EQ(std::tuple(window().head().end_of_step[2], handler->sender(2).asked, handler->sender(2).answered),
            std::tuple(8, 9, 10));
}

TEST_F(HandlerTest, MessagesTakeEffectInTheOrderOfTheirSending) {
  ActiveMessage message;
  for (const u32 sequence : {2, 1, 0}) {
    EXPECT_EQ(window().reply(2, 0), 0);
    message.add(WireOp::kSignal, offset_of(&window().reply(2, 0)), 100 + sequence);
    handler->take(sealed(message, 2, sequence));
  }
  EXPECT_EQ(window().reply(2, 0), 102);
}

TEST_F(HandlerTest, AStrangersMessageIsDroppedAndDisturbsNothing) {
  ActiveMessage message;
  for (const auto& [source, key] : {std::pair{2, Key{11, 13}}, {1, kKey}, {0, kKey}, {4, kKey}, {-1, kKey}}) {
    message.add(WireOp::kEndOfStep, 99);
    handler->take(sealed(message, source, 0, key));
  }
  handler->take(every_record());
  const u64* end_of_step = &window().head().end_of_step[0];
  EXPECT_EQ(std::vector(end_of_step, end_of_step + 4), (std::vector<u64>{0, 0, 8, 0}));
}

TEST_F(HandlerTest, ARecordThatReachesTooFarEndsItsSendersLine) {
  const auto is_refused = [&](const std::function<void(ActiveMessage&)>& add, int source = 2) {
    open();
    ActiveMessage message;
    add(message);
    handler->take(sealed(message, source));
    return handler->sender(source).garbled;
  };
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { put(p, WireOp::kPut, layout.ring + kRingBytes - 4, 5); }));
  EXPECT_TRUE(
      is_refused([&](ActiveMessage& p) { put(p, WireOp::kPut, offset_of(&window().header(0, 3)), 8); }));
  EXPECT_TRUE(
      is_refused([&](ActiveMessage& p) { put(p, WireOp::kPut, offset_of(&window().head().windows), 8); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { p.add(WireOp::kPut, layout.ring, ~u64{0}); }));
  EXPECT_TRUE(
      is_refused([&](ActiveMessage& p) { p.add(WireOp::kSignal, offset_of(&window().reply(3, 0)), 1); }));
  EXPECT_TRUE(
      is_refused([&](ActiveMessage& p) { p.add(WireOp::kSignal, offset_of(&window().reply(2, 0)) + 4, 1); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { put(p, WireOp::kForward, kRingBytes, 1); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { put(p, WireOp::kForward, 0, 1); }, 3));
  EXPECT_TRUE(
      is_refused([&](ActiveMessage& p) { put(p, WireOp::kReason, sizeof(ControlBlock::reasons), 1); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { p.add(ForwardRequest{0, 3}); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { p.add(ForwardRequest{-1, 0}); }));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) { p.add(std::bit_cast<WireOp>(u8{0}), 0); }));
  EXPECT_TRUE(is_zero(memory));
  EXPECT_TRUE(is_refused([&](ActiveMessage& p) {
    for (i64 count = 0; count <= forward_buffer_layout.forward_requests; ++count) p.add(ForwardRequest{});
  }));
}

// The sanitizers see any step outside the buffers, and the test any into what is not the sender's.
TEST_F(HandlerTest, FuzzedMessagesWriteOnlyWhereTheirSenderMay) {
  const Bytes good = every_record();
  std::ranges::fill(std::as_writable_bytes(std::span(control_blocks)), std::byte{});
  std::mt19937_64 random(6);  // NOLINT(*-random-generator-seed,cert-msc*): a failure must repeat
  int garbled = 0;
  constexpr int kRounds = 20000;
  for (int round = 0; round < kRounds; ++round) {
    Bytes message = good;
    for (u64 changes = 1 + random() % 3; changes > 0; --changes) {
      const std::size_t at =
          sizeof(MessageHeader) + random() % ((good.size() - sizeof(MessageHeader)) / 8) * 8;
      u64 word = 0;
      std::memcpy(&word, &message[at], sizeof(word));
      const std::array<u64, 5> changed{word ^ u64{1} << random() % 64, word + (random() % 33 - 16),
                                       word + ((random() % 33 - 16) << kWireOpBits), random(),
                                       random() % memory.size() << kWireOpBits | random() % 10};
      std::memcpy(&message[at], &changed.at(random() % changed.size()), sizeof(word));
    }
    if (random() % 4 == 0)
      message = Bytes(message.begin(), message.begin() + static_cast<i64>(random() % message.size()));
    forward_buffer.head().forward_requests_done = forward_buffer.head().forward_requests_come;
    handler->take(message);
    garbled += handler->sender(2).garbled ? 1 : 0;
    open();
  }
  EXPECT_GT(garbled, kRounds / 4);
  EXPECT_LT(garbled, kRounds);

  const auto wipe = [](void* place, i64 bytes) { std::memset(place, 0, bytes); };
  wipe(window().ring(), kRingBytes);
  wipe(&window().head().end_of_step[2], sizeof(u64));
  wipe(&window().reply(2, 0), kMaxSlots * sizeof(u64));
  wipe(&memory[layout.flags], kBanks * layout.slots.flags_in_bank() * i64{sizeof(u64)});
  for (i32 turn = 0; turn < kBanks; ++turn) {
    wipe(&window().header(turn, 2), sizeof(Header));
    wipe(window().header_payload(turn, 2), kHeaderPayloadBytes);
    wipe(&window().head().credits[turn][2], sizeof(u64));
    wipe(window().bank(turn).row(0, 0).data, layout.slots.row_bytes);
    wipe(window().bank(turn).metadata(2), layout.slots.metadata_bytes);
  }
  EXPECT_TRUE(is_zero(memory));
  wipe(&control_blocks[0].reasons, sizeof(ControlBlock::reasons));
  EXPECT_TRUE(is_zero(std::as_bytes(std::span(control_blocks))));
}

TEST(Heartbeat, AnyBytesAreRefusedOrLeaveACopyThatCanBeDescribed) {
  std::mt19937_64 random(7);  // NOLINT(*-random-generator-seed,cert-msc*): a failure must repeat
  const auto copy = std::make_unique<ControlBlock>(ControlBlock{.ranks = kMaxRanks});
  int taken = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes(sizeof(Heartbeat) + (round % 10 == 0 ? 1 : 0), '\0');
    for (u64 changes = random() % 200; changes > 0; --changes)
      bytes[random() % (round % 3 == 0 ? bytes.size() : offsetof(Heartbeat, peer_state))] =
          static_cast<char>(random());
    const std::optional<Heartbeat> heartbeat = Heartbeat::parse(bytes);
    if (!heartbeat) continue;
    heartbeat->describe_on(*copy);
    heartbeat->conclude_on(*copy);
    EXPECT_TRUE(describe({copy.get()}, {0}).starts_with("rank 0 ("));
    ++taken;
  }
  EXPECT_GT(taken, 1000);
  EXPECT_LT(taken, 1800);
}

TEST(Topology, EqualNodesKeepToTheirRailsInAnyOrderOfRanks) {
  const Topology topology = topology_of({5, 7, 5, 9, 9, 7});
  EXPECT_EQ(topology.nodes_by_rank(), (std::vector{0, 1, 0, 2, 2, 1}));
  EXPECT_EQ(topology.homes_served_by(0), (std::vector{1, 3}));
  EXPECT_EQ(topology.homes_served_by(5), (std::vector{2, 4}));
}

TEST(Topology, UnequalNodesShareTheWorkAndLeaveOutMaskedRanks) {
  const Topology topology = topology_of({0, 0, 0, -1, 1, 2, 3});
  for (const int rank : {0, 1, 2}) EXPECT_EQ(topology.homes_served_by(rank).size(), 1);
  EXPECT_EQ(topology.homes_served_by(4), (std::vector{0, 1, 2, 5, 6}));
}

TEST(Topology, ANodesRanksAllReachOneAnother) {
  const auto apart = [](int lower, int rank) { return lower == 1 && rank == 2; };
  EXPECT_EQ(Topology(3, {0, 1, 2}, apart).nodes_by_rank(), (std::vector{0, 0, 1}));
}

}  // namespace
}  // namespace ferry
