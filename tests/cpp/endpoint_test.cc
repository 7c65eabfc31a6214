// Two ends of the network in one process, over TCP.

#include "transport/net/endpoint.h"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ferry/system.h"
#include "memory/mapping.h"

namespace {
std::atomic<bool> breaks_connections = false;
}

// Stands in for libc's, also in UCX. A broken connection is as one whose peer died just after it was made.
extern "C" int connect(int fd, const sockaddr* addr, socklen_t len) {
  const auto result = static_cast<int>(::syscall(SYS_connect, fd, addr, len));
  const int error = errno;
  if (breaks_connections) ::shutdown(fd, SHUT_WR);
  errno = error;
  return result;
}

namespace ferry {
namespace {

class EndpointTest : public testing::Test {
 protected:
  void open(const Nic& nic) {
    ASSERT_EQ(ucx_info().problem, "");
    const Topology topology(2, {0, 1}, [](int /*lower*/, int /*rank*/) { return true; });
    const WindowLayout layout = WindowLayout::of(2, 1 << 20, BankLayout::of(2, 0));
    for (const int rank : {0, 1}) {
      const auto window = create_sparse_host_memory("test", layout.arena).memory;
      const MessageHandler::Places places{rank,   topology, window.get(),
                                          layout, {{}, {}}, {control_blocks.data(), &control_blocks[1]}};
      ends.push_back(std::make_unique<NetEndpoint>(nic, places, std::vector<std::shared_ptr<void>>{window}));
    }
  }

  void connect_from(int rank) { ends[rank]->connect(1 - rank, ends[1 - rank]->address()); }

  std::vector<ControlBlock> control_blocks = std::vector<ControlBlock>(2);
  std::vector<std::unique_ptr<NetEndpoint>> ends;
};

TEST_F(EndpointTest, APeerThatDiesJustAfterTheConnectIsAFailureAndNoAbort) {
  ASSERT_NO_FATAL_FAILURE(open({"lo"}));
  breaks_connections = true;
  connect_from(0);
  ends[0]->ask_for_acks();
  while (!ends[0]->await_acks().empty()) {
  }
  breaks_connections = false;
  EXPECT_TRUE(ends[0]->connections()[1].has_failed);
}

TEST_F(EndpointTest, AQuestionThatComesBeforeTheConnectIsAnsweredAfterIt) {
  ASSERT_NO_FATAL_FAILURE(open({"lo"}));
  connect_from(0);
  ends[0]->ask_for_acks();
  while (ends[1]->connections()[0].heard_at == Clock::time_point()) std::this_thread::yield();
  EXPECT_EQ(ends[0]->await_acks(), std::vector{1});
  connect_from(1);
  while (!ends[0]->await_acks().empty()) {
  }
  EXPECT_FALSE(ends[0]->connections()[1].has_failed);
}

// On EFA the progress thread does not look at UCX's events, so TCP can stand in.
TEST_F(EndpointTest, MessagesArriveWithNoEvents) {
  ASSERT_NO_FATAL_FAILURE(open({.name = "lo", .link_layer = std::string(kEfa)}));
  for (const int rank : {0, 1}) connect_from(rank);
  for (int turn = 0; turn < 100; ++turn) ASSERT_TRUE(ends[turn % 2]->ping(1 - turn % 2).has_value());
}

}  // namespace
}  // namespace ferry
