#include "collective/all_gather.h"

#include <mutex>

#include "support.h"

#ifdef FERRY_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace ferry::test {
namespace {

constexpr int kGatherRanks = 4;
constexpr i32 kStepBytes = 3 * AllGatherStep::kPieceBytes;

u8 byte_of(int rank, i64 at, i64 bytes) {
  return static_cast<u8>((at * 7 + at / 251 + i64{rank} * 31 + bytes) % 255);
}

// The ranks are threads. On one stream, a rank's kernel would queue behind a peer's that waits for it.
void* stream_for([[maybe_unused]] Device device) {
#ifdef FERRY_HAS_CUDA
  if (device.is_cuda()) return cudaStreamPerThread;
#endif
  return nullptr;
}

// One rank's tensors, in its arena, so that they are on its device.
class Gatherer {
 public:
  Gatherer(const Group& group, Device device)
      : rank_(group.rank()),
        gather_(group, {.device = device, .arena_bytes = 4 << 20, .num_sms = 4, .timeout_seconds = 60},
                kStepBytes) {}

  Communicator& communicator() { return gather_.communicator(); }

  std::vector<u8> run(i64 bytes, i64 out_rows = kGatherRanks) {
    Communicator& comm = communicator();
    std::vector<u8> host(bytes);
    for (i64 at = 0; at < bytes; ++at) host[at] = byte_of(rank_, at, bytes);
    const std::shared_ptr<void> in = comm.take_from_arena(bytes + 1);
    const std::shared_ptr<void> out = comm.take_from_arena(out_rows * bytes + 1);
    if (bytes > 0) comm.backend().copy(in.get(), host.data(), bytes);
    const Launch launch{.stream = stream_for(comm.device())};
    gather_.run(Tensor::view(in.get(), DType::kUInt8, {bytes}, comm.device()),
                Tensor::view(out.get(), DType::kUInt8, {out_rows, bytes}, comm.device()), launch);
    comm.check(launch.stream);
    host.resize(out_rows * bytes);
    if (bytes > 0) comm.backend().copy(host.data(), out.get(), std::ssize(host));
    return host;
  }

  void expect_right(i64 bytes, int masked = -1) {
    std::vector<u8> expected;
    for (int rank = 0; rank < kGatherRanks; ++rank) {
      for (i64 at = 0; at < bytes; ++at) expected.push_back(rank == masked ? 0 : byte_of(rank, at, bytes));
    }
    EXPECT_TRUE(run(bytes) == expected) << bytes << " bytes, on rank " << rank_;
  }

 private:
  int rank_;
  AllGather gather_;
};

struct Setting {
  const char* name;
  int nodes;
  Device device;
};

class AllGatherTest : public testing::TestWithParam<Setting> {
 protected:
  // Threads share their environment, so each sets its node in turn, until it has introduced itself.
  static void on_ranks(const std::function<void(Gatherer&, int)>& body) {
    std::mutex environment;
    ::setenv("FERRY_NIC", "lo", 1);  // NOLINT(concurrency-mt-unsafe)
    run_ranks(kGatherRanks, [&](const Group& threads) {
      std::unique_lock lock(environment);
      const std::string node = std::to_string(threads.rank() % GetParam().nodes);
      ::setenv("FERRY_NODE", node.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
      const Group group(threads.rank(), threads.size(), [&](const std::string& blob) {
        if (lock) lock.unlock();
        return threads.all_gather(blob);
      });
      Gatherer gatherer(group, GetParam().device);
      EXPECT_EQ(std::ranges::max(gatherer.communicator().network().nodes) + 1, GetParam().nodes);
      // Creating and closing may wait for the whole GPU, so no peer's kernel may be waiting then.
      (void)threads.all_gather("");
      body(gatherer, group.rank());
      (void)threads.all_gather("");
      gatherer.communicator().finish_queued_calls();
      (void)threads.all_gather("");
    });
    for (const char* name : {"FERRY_NODE", "FERRY_NIC"}) ::unsetenv(name);  // NOLINT(concurrency-mt-unsafe)
  }
};

TEST_P(AllGatherTest, EveryRankGetsEveryInput) {
  on_ranks([](Gatherer& gatherer, int /*rank*/) {
    for (const i64 bytes : {0, 1, 1000, AllGatherStep::kPieceBytes + 3, kStepBytes, 5 * kStepBytes + 17, 2})
      gatherer.expect_right(bytes);
  });
}

TEST_P(AllGatherTest, SizesThatDifferAreAnErrorThatNamesTheRankAndTheNextCallIsRight) {
  on_ranks([](Gatherer& gatherer, int rank) {
    const auto call = [&] { gatherer.run(rank == 2 ? 3 * kStepBytes : 100); };
    EXPECT_EQ(expect_error<Mismatch>("disagree on the bytes of in", call), std::vector{2});
    gatherer.expect_right(1000);
  });
}

TEST_P(AllGatherTest, ABadArgumentIsRefusedOnAllRanks) {
  on_ranks([](Gatherer& gatherer, int rank) {
    const auto call = [&] { gatherer.run(100, rank == 1 ? 3 : kGatherRanks); };
    EXPECT_EQ(expect_error<Error>("out has shape", call), std::vector{1});
    gatherer.expect_right(100);
  });
}

TEST_P(AllGatherTest, TheOthersGoOnWithoutAMaskedRank) {
  on_ranks([](Gatherer& gatherer, int rank) {
    gatherer.expect_right(1000);
    gatherer.communicator().mask({3}, stream_for(GetParam().device));
    if (rank != 3) gatherer.expect_right(2 * kStepBytes, 3);
  });
}

std::vector<Setting> settings() {
  std::vector<Setting> all{{"OneNode", 1, {}}, {"TwoNodes", 2, {}}, {"FourNodes", 4, {}}};
  // Streams that share a hardware queue run in order too. CUDA reads this when it starts.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // NOLINT(concurrency-mt-unsafe)
  if (!cuda_info().gpus.empty()) all.insert(all.end(), {{"OneNodeOnGpu", 1, {0}}, {"TwoNodesOnGpu", 2, {0}}});
  return all;
}

INSTANTIATE_TEST_SUITE_P(Spread, AllGatherTest, testing::ValuesIn(settings()),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace ferry::test
