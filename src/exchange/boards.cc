#include "exchange/boards.h"

#include <iterator>
#include <set>

#include "core/atomic.h"
#include "core/patience.h"

namespace ferry {
namespace {

double seconds_ago(i64 time) { return 1e-9 * static_cast<double>(nanoseconds_now() - time); }

std::string last_call_of(const Board& board) {
  const u64 serial = load_acquire(board.calls_made);
  if (serial == 0) return "no call yet";
  const CallRecord& call = board.calls[serial % CallRecord::kKept];
  const i64 end = load_acquire(call.end);
  const std::string error = text_in(call.error);
  const std::string state = end == 0 ? "began" : error.empty() ? "returned" : "raised " + error;
  return text("last call: ", text_in(call.name), ", number ", serial, ", which ", state, " ",
              static_cast<i64>(seconds_ago(end == 0 ? call.begin : end)), " s ago");
}

const char* fate_text(Presence fate) {
  switch (fate) {
    case Presence::kClosed:
      return "closed its Exchange";
    case Presence::kMasked:
      return "masked itself or was masked";
    case Presence::kDied:
      return "exited or was killed";
    case Presence::kCutOff:
      return "cannot be reached over the network";
    default:
      return "gave up";
  }
}

std::string losses_text(const Boards& boards, const std::vector<int>& lost) {
  return describe_each(lost, ", and ", [&](int rank) {
    return text(describe(boards, {rank}), ", which ", fate_text(fate_of(boards, rank)));
  });
}

struct Verdicts {
  std::set<int> late;
  std::set<int> lost;  // before they had finished the step
  std::vector<int> gone;
  std::vector<int> impatient;
};

Verdicts read_verdicts(const Boards& boards, const Board& own, u64 step) {
  Verdicts found;
  for (const Board* peer : boards) {
    if (peer == nullptr || peer == &own) continue;
    // A peer halts before it leaves, so these are read in the other order.
    const bool has_gone = !is_present(*peer);
    if (has_gone) found.gone.push_back(peer->rank);
    if (has_halted(*peer, own.generation)) {
      const bool timed_out = peer->halt.timed_out != 0;
      if (timed_out) found.impatient.push_back(peer->rank);
      std::set<int>& blamed = timed_out ? found.late : found.lost;
      std::ranges::copy_if(blamed_by(*peer), std::inserter(blamed, blamed.end()),
                           [&](int each) { return boards[each] != nullptr; });
    } else if (has_gone && load_acquire(peer->finished) < step) {
      found.lost.insert(peer->rank);
    }
  }
  return found;
}

}  // namespace

void mark_gone(Board& board, Presence how) {
  Presence present = Presence::kPresent;
  std::atomic_ref(board.presence).compare_exchange_strong(present, how);
}

bool is_present(const Board& board) { return load_acquire(board.presence) == Presence::kPresent; }

bool has_halted(const Board& board, u64 generation) {
  return load_acquire(board.halt.generation) == generation;
}

double silent_seconds(const Board& board) { return seconds_ago(load_acquire(board.heartbeat)); }

std::vector<int> blamed_by(const Board& board) {
  std::vector<int> blamed;
  for (int rank = 0; rank < board.ranks; ++rank) {
    if (board.halt.blamed[rank] != 0) blamed.push_back(rank);
  }
  return blamed;
}

Presence fate_of(const Boards& boards, int rank) {
  const Board& board = *boards[rank];
  if (const Presence seen = load_acquire(board.presence); seen != Presence::kPresent) return seen;
  for (const Board* peer : boards) {
    if (peer == nullptr || !has_halted(*peer, load_acquire(board.generation))) continue;
    if (peer->halt.timed_out == 0 && peer->rank != rank && peer->halt.blamed[rank] != 0)
      return static_cast<Presence>(peer->halt.blamed[rank]);
  }
  return Presence::kPresent;
}

std::vector<int> ranks_holding_up(const Boards& boards, u64 step, double silence) {
  std::vector<int> late;
  for (const Board* board : boards) {
    if (board == nullptr || load_acquire(board->finished) >= step) continue;
    const bool waits_for_a_peer = load_acquire(board->waiting_in) != 0 && load_acquire(board->gated) == 0 &&
                                  silent_seconds(*board) < silence;
    if (!waits_for_a_peer) late.push_back(board->rank);
  }
  return late;
}

u64 progress_of(const Boards& boards, const std::vector<int>& ranks) {
  u64 progress = 0;
  for (const int rank : ranks) {
    const Board& board = *boards[rank];
    progress += load_acquire(board.finished) + load_acquire(board.activity) + (is_present(board) ? 0 : 1);
  }
  return progress;
}

u64 earliest_wait(const Boards& boards, u64 step, double silence) {
  for (const Board* board : boards) {
    if (board == nullptr || !is_present(*board) || silent_seconds(*board) >= silence) continue;
    if (const u64 waiting_in = load_acquire(board->waiting_in); waiting_in != 0)
      step = lesser(step, waiting_in);
  }
  return step;
}

std::vector<int> ranks_not_regrouping(const Boards& boards) {
  std::vector<int> late;
  for (const Board* board : boards) {
    if (board == nullptr || !is_present(*board)) continue;
    if (load_acquire(board->regrouping) == 0 || silent_seconds(*board) > kSilentSeconds)
      late.push_back(board->rank);
  }
  return late;
}

Cause find_cause(const Boards& boards, int rank) {
  const Board& own = *boards[rank];
  if (!is_present(own)) return {false, {rank}, "this rank was masked, and the others go on without it"};
  const u64 waiting_in = load_acquire(own.waiting_in);
  const u64 step = waiting_in != 0 ? waiting_in : load_acquire(own.finished) + 1;

  const auto [late, lost, gone, impatient] = read_verdicts(boards, own, step);
  if (late.contains(rank) && load_acquire(own.gated) == 0)
    return {
        false, {rank}, text(describe(boards, impatient), " gave up waiting for this rank in step ", step)};
  if (!late.empty()) {
    const std::vector<int> ranks(late.begin(), late.end());
    return {true, ranks, text(ranks_text(impatient), " gave up waiting for ", describe(boards, ranks))};
  }
  const std::vector<int> ranks = lost.empty() ? gone : std::vector(lost.begin(), lost.end());
  if (ranks.empty()) return {false, {}, "other ranks completed an admission that failed on this one"};
  // Before the text, in case the news comes in between.
  const bool is_hearsay = std::ranges::any_of(ranks, [&](int each) { return is_present(*boards[each]); });
  return {false, ranks, text("lost ", losses_text(boards, ranks), " before step ", step, " was done"),
          is_hearsay};
}

std::string describe(const Boards& boards, const std::vector<int>& ranks) {
  return describe_each(ranks, ", ", [&](int rank) {
    const Board& board = *boards[rank];
    const double silence = silent_seconds(board);
    const bool stopped = fate_of(boards, rank) == Presence::kPresent && silence > kSilentSeconds;
    return text("rank ", rank, " (pid ", board.pid, " on ", text_in(board.host), "; ", last_call_of(board),
                "; finished step ", load_acquire(board.finished),
                stopped ? text("; its process has not run for ", static_cast<i64>(silence), " s") : "", ")");
  });
}

}  // namespace ferry
