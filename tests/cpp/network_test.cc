// The parts of the network that need no peer: the parsers, the nodes and the choice of a NIC.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <random>

#include "exchange/bulletin.h"
#include "network/inbox.h"
#include "network/nic.h"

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
class InboxTest : public testing::Test {
 protected:
  static constexpr Key kKey{11, 12};
  static constexpr i64 kRingBytes = 4096;

  void open() {
    inbox = std::make_unique<Inbox>(Inbox::Places{0,
                                                  topology_of({0, 0, 1, 1}),
                                                  memory.data(),
                                                  layout,
                                                  {{}, {}, mirror, {}},
                                                  {nullptr, nullptr, boards.data(), &boards[1]}},
                                    kKey);
  }

  void SetUp() override { open(); }

  [[nodiscard]] Window window() { return {memory.data(), layout}; }
  [[nodiscard]] u64 offset_of(const void* place) const {
    return static_cast<const std::byte*>(place) - memory.data();
  }

  static Bytes sealed(Parcel& parcel, u32 source = 2, u32 sequence = 0, Key key = kKey) {
    parcel.seal({key, source, sequence});
    Bytes bytes(parcel.bytes().begin(), parcel.bytes().end());
    parcel.clear();
    return bytes;
  }

  static void put(Parcel& parcel, Record kind, u64 offset, std::size_t bytes) {
    std::memset(parcel.add_bytes(kind, offset, bytes), 'x', bytes);
  }

  // One of every kind of record, at the very end of what it may reach.
  Bytes every_record() {
    Parcel parcel;
    put(parcel, Record::kPut, layout.ring + kRingBytes - 5, 5);
    put(parcel, Record::kPut, offset_of(&window().header(1, 2)), offsetof(Header, step));
    parcel.add(Record::kSignal, offset_of(&window().reply(2, kMaxSlots - 1)), 7);
    put(parcel, Record::kRelay, kRingBytes - 9, 9);
    parcel.add({5, 1, false, true, 0x80000001});
    parcel.add(Errand{});
    put(parcel, Record::kReason, sizeof(Board::reasons) - 3, 3);
    parcel.add(Record::kServed, 8);
    parcel.add(Record::kAsk, 9);
    parcel.add(Record::kAnswer, 10);
    return sealed(parcel);
  }

  WindowLayout layout = WindowLayout::of(4, kRingBytes, SlotLayout::of(4, 1, 8, 1));
  std::vector<Line> window_lines = std::vector<Line>(layout.arena / sizeof(Line));
  std::span<std::byte> memory = std::as_writable_bytes(std::span(window_lines));
  MirrorLayout mirror_layout{3, kRingBytes};
  std::vector<Line> mirror_lines = std::vector<Line>(mirror_layout.bytes() / sizeof(Line));
  Mirror mirror{mirror_lines[0].bytes.data(), mirror_layout};
  std::vector<Board> boards = std::vector<Board>(2);
  std::unique_ptr<Inbox> inbox;
};

TEST_F(InboxTest, EveryKindOfRecordTakesEffect) {
  inbox->take(every_record());
  EXPECT_FALSE(inbox->sender(2).garbled);
  EXPECT_EQ(window().ring()[kRingBytes - 1], std::byte{'x'});
  EXPECT_EQ(window().reply(2, kMaxSlots - 1), 7);
  EXPECT_EQ(mirror.ring()[kRingBytes - 1], std::byte{'x'});
  EXPECT_EQ(mirror.head().errands_come, 2);
  const Errand first = mirror.errand(0);
  EXPECT_EQ(std::tuple(first.item, first.rank, first.ends_run, first.side_columns),
            std::tuple(5, 1, false, 0x80000001));
  EXPECT_EQ(mirror.errand(1).rank, Errand::kEnd);
  EXPECT_EQ(std::tuple(window().head().served[2], inbox->sender(2).asked, inbox->sender(2).answered),
            std::tuple(8, 9, 10));
}

TEST_F(InboxTest, ParcelsTakeEffectInTheOrderOfTheirSending) {
  Parcel parcel;
  for (const u32 sequence : {2, 1, 0}) {
    EXPECT_EQ(window().reply(2, 0), 0);
    parcel.add(Record::kSignal, offset_of(&window().reply(2, 0)), 100 + sequence);
    inbox->take(sealed(parcel, 2, sequence));
  }
  EXPECT_EQ(window().reply(2, 0), 102);
}

TEST_F(InboxTest, AStrangersParcelIsDroppedAndDisturbsNothing) {
  Parcel parcel;
  for (const auto& [source, key] : {std::pair{2, Key{11, 13}}, {1, kKey}, {0, kKey}, {4, kKey}, {-1, kKey}}) {
    parcel.add(Record::kServed, 99);
    inbox->take(sealed(parcel, source, 0, key));
  }
  inbox->take(every_record());
  const u64* served = &window().head().served[0];
  EXPECT_EQ(std::vector(served, served + 4), (std::vector<u64>{0, 0, 8, 0}));
}

TEST_F(InboxTest, ARecordThatReachesTooFarEndsItsSendersLine) {
  const auto is_refused = [&](const std::function<void(Parcel&)>& add, int source = 2) {
    open();
    Parcel parcel;
    add(parcel);
    inbox->take(sealed(parcel, source));
    return inbox->sender(source).garbled;
  };
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kPut, layout.ring + kRingBytes - 4, 5); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kPut, offset_of(&window().header(0, 3)), 8); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kPut, offset_of(&window().head().tables), 8); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { p.add(Record::kPut, layout.ring, ~u64{0}); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { p.add(Record::kSignal, offset_of(&window().reply(3, 0)), 1); }));
  EXPECT_TRUE(
      is_refused([&](Parcel& p) { p.add(Record::kSignal, offset_of(&window().reply(2, 0)) + 4, 1); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kRelay, kRingBytes, 1); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kRelay, 0, 1); }, 3));
  EXPECT_TRUE(is_refused([&](Parcel& p) { put(p, Record::kReason, sizeof(Board::reasons), 1); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { p.add(Errand{0, 3}); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { p.add(Errand{-1, 0}); }));
  EXPECT_TRUE(is_refused([&](Parcel& p) { p.add(std::bit_cast<Record>(u8{0}), 0); }));
  EXPECT_TRUE(is_zero(memory));
  EXPECT_TRUE(is_refused([&](Parcel& p) {
    for (i64 count = 0; count <= mirror_layout.errands; ++count) p.add(Errand{});
  }));
}

// The sanitizers see any step outside the buffers, and the test any into what is not the sender's.
TEST_F(InboxTest, FuzzedParcelsWriteOnlyWhereTheirSenderMay) {
  const Bytes good = every_record();
  std::ranges::fill(std::as_writable_bytes(std::span(boards)), std::byte{});
  std::mt19937_64 random(6);  // NOLINT(*-random-generator-seed,cert-msc*): a failure must repeat
  int garbled = 0;
  constexpr int kRounds = 20000;
  for (int round = 0; round < kRounds; ++round) {
    Bytes parcel = good;
    for (u64 changes = 1 + random() % 3; changes > 0; --changes) {
      const std::size_t at = sizeof(Envelope) + random() % ((good.size() - sizeof(Envelope)) / 8) * 8;
      u64 word = 0;
      std::memcpy(&word, &parcel[at], sizeof(word));
      const std::array<u64, 5> changed{word ^ u64{1} << random() % 64, word + (random() % 33 - 16),
                                       word + ((random() % 33 - 16) << kRecordKindBits), random(),
                                       random() % memory.size() << kRecordKindBits | random() % 10};
      std::memcpy(&parcel[at], &changed.at(random() % changed.size()), sizeof(word));
    }
    if (random() % 4 == 0)
      parcel = Bytes(parcel.begin(), parcel.begin() + static_cast<i64>(random() % parcel.size()));
    mirror.head().errands_done = mirror.head().errands_come;
    inbox->take(parcel);
    garbled += inbox->sender(2).garbled ? 1 : 0;
    open();
  }
  EXPECT_GT(garbled, kRounds / 4);
  EXPECT_LT(garbled, kRounds);

  const auto wipe = [](void* place, i64 bytes) { std::memset(place, 0, bytes); };
  wipe(window().ring(), kRingBytes);
  wipe(&window().head().served[2], sizeof(u64));
  wipe(&window().reply(2, 0), kMaxSlots * sizeof(u64));
  wipe(&memory[layout.flags], kBanks * layout.slots.flags_in_bank() * i64{sizeof(u64)});
  for (i32 turn = 0; turn < kBanks; ++turn) {
    wipe(&window().header(turn, 2), sizeof(Header));
    wipe(window().tally(turn, 2), kMaxTallyColumns * sizeof(i32));
    wipe(&window().head().credits[turn][2], sizeof(u64));
    wipe(window().bank(turn).term(0, 0).data, layout.slots.row_bytes);
    wipe(window().bank(turn).manifest(2).tally, layout.slots.manifest_bytes);
  }
  EXPECT_TRUE(is_zero(memory));
  wipe(&boards[0].reasons, sizeof(Board::reasons));
  EXPECT_TRUE(is_zero(std::as_bytes(std::span(boards))));
}

TEST(Bulletin, AnyBytesAreRefusedOrLeaveACopyThatCanBeDescribed) {
  std::mt19937_64 random(7);  // NOLINT(*-random-generator-seed,cert-msc*): a failure must repeat
  const auto copy = std::make_unique<Board>(Board{.ranks = kMaxRanks});
  int taken = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes(sizeof(Bulletin) + (round % 10 == 0 ? 1 : 0), '\0');
    for (u64 changes = random() % 200; changes > 0; --changes)
      bytes[random() % (round % 3 == 0 ? bytes.size() : offsetof(Bulletin, presence))] =
          static_cast<char>(random());
    const std::optional<Bulletin> bulletin = Bulletin::parse(bytes);
    if (!bulletin) continue;
    bulletin->describe_on(*copy);
    bulletin->conclude_on(*copy);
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

// NOLINTBEGIN(concurrency-mt-unsafe): the test has one thread
TEST(Nic, RanksTakeTheNearestPortsInTurnUnlessOneIsNamed) {
  const std::filesystem::path sysfs =
      std::filesystem::path(testing::TempDir()) / ("ferry-sysfs-" + std::to_string(::getpid()));
  const auto plug_in = [&](const std::filesystem::path& link, const char* path, int numa_node) {
    create_directories(sysfs / "devices" / path);
    std::ofstream(sysfs / "devices" / path / "numa_node") << numa_node;
    create_directories(link.parent_path());
    create_directory_symlink(sysfs / "devices" / path, link);
  };
  for (const auto& [name, state, path, numa_node] : {std::tuple{"mlx5_0", "4: ACTIVE", "pci0/a/nic", 0},
                                                     {"mlx5_1", "1: DOWN", "pci1/a/dead", 1},
                                                     {"mlx5_2", "4: ACTIVE", "pci1/a/nic", 1},
                                                     {"mlx5_3", "4: ACTIVE", "pci1/b/nic", 1},
                                                     {"roce0", "4: ACTIVE", "pci1/b/roce", 1}}) {
    const std::filesystem::path device = sysfs / "class/infiniband" / name;
    plug_in(device / "device", path, numa_node);
    create_directories(device / "ports/1");
    std::ofstream(device / "ports/1/state") << state;
    std::ofstream(device / "ports/1/link_layer") << (*name == 'm' ? "InfiniBand" : "Ethernet");
  }
  plug_in(sysfs / "bus/pci/devices/near", "pci1/b/gpu", 1);
  plug_in(sysfs / "bus/pci/devices/far", "pci2/a/gpu", 0);
  const std::vector<RdmaPort> ports = rdma_ports(sysfs);
  const Locality near = Locality::of_rank("near", sysfs);
  const Locality far = Locality::of_rank("far", sysfs);
  const Locality unknown = Locality::of_rank("none", sysfs);
  remove_all(sysfs);
  const auto chosen = [&](const Locality& own) {
    std::string names;
    for (const int place : {0, 1, 2}) names += choose_nic(place, ports, own, "eth0").name + " ";
    return names;
  };
  ::unsetenv("FERRY_NIC");
  ::unsetenv("UCX_NET_DEVICES");
  EXPECT_EQ(chosen(near), "mlx5_3:1 mlx5_3:1 mlx5_3:1 ");
  EXPECT_EQ(chosen(far), "mlx5_0:1 mlx5_0:1 mlx5_0:1 ");
  EXPECT_EQ(chosen({1}), "mlx5_2:1 mlx5_3:1 mlx5_2:1 ");
  EXPECT_EQ(chosen(unknown), "mlx5_0:1 mlx5_2:1 mlx5_3:1 ");
  EXPECT_TRUE(choose_nic(0, {}, near, "eth0").origin == Nic::Origin::kFallback);
  ::setenv("UCX_NET_DEVICES", "a:1,b:1", 1);
  EXPECT_EQ(chosen(near), "a:1,b:1 a:1,b:1 a:1,b:1 ");
  ::setenv("FERRY_NIC", "x:1, y:1 ,", 1);
  EXPECT_EQ(chosen(near), "x:1 y:1 x:1 ");
  ::unsetenv("FERRY_NIC");
  ::unsetenv("UCX_NET_DEVICES");
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace ferry
