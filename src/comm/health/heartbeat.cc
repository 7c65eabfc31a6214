#include "comm/health/heartbeat.h"

#include <cstring>

#include "core/atomic.h"
#include "core/timeouts.h"

namespace ferry {
namespace {

// Turns a time into an age, and back. 0 stands for neither, and a garbled age must not overflow.
i64 from_now(i64 time) { return time <= 0 ? 0 : max<i64>(1, nanoseconds_now() - time); }

}  // namespace

Heartbeat Heartbeat::of(const ControlBlocks& members, const ControlBlock& own) {
  Heartbeat heartbeat;  // NOLINT(cppcoreguidelines-pro-type-member-init): cleared with its padding
  std::memset(&heartbeat, 0, sizeof(heartbeat));
  // Each is read before what was written before it.
  for (const ControlBlock* control_block : members) {
    if (control_block != nullptr)
      heartbeat.peer_state[control_block->rank] = static_cast<u8>(load_acquire(control_block->peer_state));
  }
  const u64 halted_in = load_acquire(own.halt.generation);
  heartbeat.halt = own.halt;
  heartbeat.halt.generation = halted_in;
  heartbeat.generation = load_acquire(own.generation);
  heartbeat.finished = load_acquire(own.finished);
  heartbeat.activity = load_acquire(own.activity);
  heartbeat.waiting_in = load_acquire(own.waiting_in);
  heartbeat.waiting_opcode = load_acquire(own.waiting_opcode);
  heartbeat.gated = load_acquire(own.gated);
  heartbeat.regrouping = load_acquire(own.regrouping);
  heartbeat.failed_rendezvous = load_acquire(own.failed_rendezvous);
  CallRecord& call = heartbeat.last_call = own.calls[load_acquire(own.calls_made) % CallRecord::kKept];
  call.begin = from_now(call.begin);
  call.end = from_now(call.end);
  return heartbeat;
}

std::optional<Heartbeat> Heartbeat::parse(const std::string& bytes) {
  Heartbeat heartbeat{};
  if (bytes.size() != sizeof(heartbeat)) return std::nullopt;
  std::memcpy(&heartbeat, bytes.data(), sizeof(heartbeat));
  const bool makes_sense = std::ranges::max(heartbeat.peer_state) <= static_cast<u8>(PeerState::kCutOff);
  return makes_sense ? std::optional(heartbeat) : std::nullopt;
}

bool Heartbeat::reports_loss_of(int rank) const {
  const PeerState said = peer_state_of(rank);
  return said == PeerState::kMasked || said == PeerState::kDied || said == PeerState::kCutOff;
}

// If every close were news, each would set off a heartbeat between all pairs of the ranks that are left.
bool Heartbeat::differs_from(const Heartbeat& other, int sender) const {
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (reports_loss_of(rank) != other.reports_loss_of(rank)) return true;
  }
  return generation != other.generation || waiting_in != other.waiting_in || gated != other.gated ||
         regrouping != other.regrouping || peer_state_of(sender) != other.peer_state_of(sender);
}

void Heartbeat::describe_on(ControlBlock& copy) const {
  if (last_call.serial != 0) {
    CallRecord& call = copy.calls[last_call.serial % CallRecord::kKept] = last_call;
    call.begin = from_now(call.begin);
    call.end = from_now(call.end);
    if (copy.calls_made % CallRecord::kKept != last_call.serial % CallRecord::kKept)
      copy.calls[copy.calls_made % CallRecord::kKept].serial = 0;  // its end will never be known
    store_release(copy.calls_made, last_call.serial);
  }
  store_release(copy.activity, activity);
  store_release(copy.waiting_opcode, waiting_opcode);
  store_release(copy.waiting_in, waiting_in);
  store_release(copy.gated, gated);
  store_release(copy.regrouping, regrouping);
  store_release(copy.failed_rendezvous, failed_rendezvous);
  store_release(copy.heartbeat, nanoseconds_now());
  raise_to(copy.generation, generation);
  raise_to(copy.heard_generation, generation);
}

void Heartbeat::conclude_on(ControlBlock& copy) const {
  if (halt.generation > copy.halt.generation) {
    copy.halt.timed_out = halt.timed_out;
    std::ranges::copy(halt.blamed, &copy.halt.blamed[0]);
    store_release(copy.halt.generation, halt.generation);
  }
  if (peer_state_of(copy.rank) != PeerState::kPresent) mark_gone(copy, peer_state_of(copy.rank));
}

}  // namespace ferry
