// A sleep is a generation whose windows hold only their heads, and waking starts the next. So the windows
// keep their addresses, the network lets go of them, and a loss meanwhile is handled as any other.

#include <thread>

#include "bootstrap/setup_wait.h"
#include "comm/communicator.h"
#include "comm/diagnosis.h"
#include "core/atomic.h"

namespace ferry {

void Communicator::sleep(void* stream) {
  if (member_.is_asleep) return;
  barrier_at_rest({.opcode = Opcode::kSleep}, stream, [] {});
  backend().drain_window();
  enter(join_to_sleep(member_, while_waiting_));
  await_release_of_window();
}

// The last window's pages are free only once every peer has entered this generation and unmapped them. And a
// peer that is still joining would take this rank's `close` for a loss.
void Communicator::await_release_of_window() {
  SetupWait wait(comm().rank, "unmap this rank's window", member_.timeouts, while_waiting_);
  for (std::vector<int> holding = member_.members;; std::this_thread::sleep_for(kWaitSlice / 500)) {
    std::erase_if(holding, [&](int rank) {
      const ControlBlock& peer = member_.control_block(rank);
      return !is_present(peer) || ferry::has_halted(peer, member_.number - 1) ||
             load_acquire(peer.is_copy != 0 ? peer.heard_generation : peer.generation) >= member_.number;
    });
    if (holding.empty()) return;
    wait.tick({holding, describe(member_.control_blocks(), holding)});
  }
}

void Communicator::wake(void* stream) {
  if (!member_.is_asleep) return;
  check_alone([&] { refuse_capture(stream); });
  drain_all(stream);
  std::vector<int> lost = member_.members;
  reconfigure(masks_lost_ranks_);
  await_release_of_window();
  std::erase_if(lost, [&](int rank) { return member_.is_member(rank); });
  if (lost.empty() || comm().shrinks) return;
  throw PeerLost(
      error_text(comm().rank, call_name_, "lost ", ranks_text(lost),
                 " during the sleep. The exchange is awake, and goes on without ", ranks_text(masked())),
      lost);
}

bool Communicator::is_asleep() const {
  const std::lock_guard lock(members_mutex_);
  return member_.is_asleep;
}

void Communicator::check_awake() const {
  if (member_.is_asleep) throw InvalidValue("the Exchange is asleep; call wake() on all ranks first");
}

}  // namespace ferry
