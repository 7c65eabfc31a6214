#include "exchange/bulletin.h"

#include <cstring>

#include "core/atomic.h"
#include "core/patience.h"

namespace ferry {
namespace {

// Turns a time into an age, and back. 0 stands for neither, and a garbled age must not overflow.
i64 from_now(i64 time) { return time <= 0 ? 0 : greater<i64>(1, nanoseconds_now() - time); }

}  // namespace

Bulletin Bulletin::of(const Boards& members, const Board& own) {
  Bulletin bulletin;  // NOLINT(cppcoreguidelines-pro-type-member-init): cleared with its padding
  std::memset(&bulletin, 0, sizeof(bulletin));
  // Each is read before what was written before it.
  for (const Board* board : members) {
    if (board != nullptr) bulletin.presence[board->rank] = static_cast<u8>(load_acquire(board->presence));
  }
  const u64 halted_in = load_acquire(own.halt.generation);
  bulletin.halt = own.halt;
  bulletin.halt.generation = halted_in;
  bulletin.generation = load_acquire(own.generation);
  bulletin.finished = load_acquire(own.finished);
  bulletin.activity = load_acquire(own.activity);
  bulletin.waiting_in = load_acquire(own.waiting_in);
  bulletin.waiting_kind = load_acquire(own.waiting_kind);
  bulletin.gated = load_acquire(own.gated);
  bulletin.regrouping = load_acquire(own.regrouping);
  bulletin.failed_meetings = load_acquire(own.failed_meetings);
  CallRecord& call = bulletin.last_call = own.calls[load_acquire(own.calls_made) % CallRecord::kKept];
  call.begin = from_now(call.begin);
  call.end = from_now(call.end);
  return bulletin;
}

std::optional<Bulletin> Bulletin::parse(const std::string& bytes) {
  Bulletin bulletin{};
  if (bytes.size() != sizeof(bulletin)) return std::nullopt;
  std::memcpy(&bulletin, bytes.data(), sizeof(bulletin));
  const bool makes_sense = std::ranges::max(bulletin.presence) <= static_cast<u8>(Presence::kCutOff);
  return makes_sense ? std::optional(bulletin) : std::nullopt;
}

bool Bulletin::reports_loss_of(int rank) const {
  const Presence said = presence_of(rank);
  return said == Presence::kMasked || said == Presence::kDied || said == Presence::kCutOff;
}

// If every close were news, each would set off a bulletin between all pairs of the ranks that are left.
bool Bulletin::differs_from(const Bulletin& other, int sender) const {
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (reports_loss_of(rank) != other.reports_loss_of(rank)) return true;
  }
  return generation != other.generation || waiting_in != other.waiting_in || gated != other.gated ||
         regrouping != other.regrouping || presence_of(sender) != other.presence_of(sender);
}

void Bulletin::describe_on(Board& copy) const {
  if (last_call.serial != 0) {
    CallRecord& call = copy.calls[last_call.serial % CallRecord::kKept] = last_call;
    call.begin = from_now(call.begin);
    call.end = from_now(call.end);
    if (copy.calls_made % CallRecord::kKept != last_call.serial % CallRecord::kKept)
      copy.calls[copy.calls_made % CallRecord::kKept].serial = 0;  // its end will never be known
    store_release(copy.calls_made, last_call.serial);
  }
  store_release(copy.activity, activity);
  store_release(copy.waiting_kind, waiting_kind);
  store_release(copy.waiting_in, waiting_in);
  store_release(copy.gated, gated);
  store_release(copy.regrouping, regrouping);
  store_release(copy.failed_meetings, failed_meetings);
  store_release(copy.heartbeat, nanoseconds_now());
  raise_to(copy.generation, generation);
}

void Bulletin::conclude_on(Board& copy) const {
  if (halt.generation > copy.halt.generation) {
    copy.halt.timed_out = halt.timed_out;
    std::ranges::copy(halt.blamed, &copy.halt.blamed[0]);
    store_release(copy.halt.generation, halt.generation);
  }
  if (presence_of(copy.rank) != Presence::kPresent) mark_gone(copy, presence_of(copy.rank));
}

}  // namespace ferry
