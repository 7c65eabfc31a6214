#include "comm/health/control_blocks.h"

#include <iterator>
#include <set>

#include "core/atomic.h"
#include "core/ranks.h"
#include "core/timeouts.h"

namespace ferry {
namespace {

double seconds_ago(i64 time) { return 1e-9 * static_cast<double>(nanoseconds_now() - time); }

std::vector<int> members_where(const ControlBlocks& control_blocks,
                               FunctionRef<bool(const ControlBlock&)> holds) {
  return ranks_where(static_cast<int>(control_blocks.size()), [&](int rank) {
    return control_blocks[rank] != nullptr && holds(*control_blocks[rank]);
  });
}

std::string last_call_of(const ControlBlock& control_block) {
  const u64 serial = load_acquire(control_block.calls_made);
  if (serial == 0) return "no call yet";
  const CallRecord& call = control_block.calls[serial % CallRecord::kKept];
  const i64 end = load_acquire(call.end);
  const std::string error = text_in(call.error);
  const std::string state = end == 0 ? "began" : error.empty() ? "returned" : "raised " + error;
  return str_cat("last call: ", text_in(call.name), ", number ", serial, ", which ", state, " ",
                 static_cast<i64>(seconds_ago(end == 0 ? call.begin : end)), " s ago");
}

const char* fate_text(PeerState state) {
  switch (state) {
    case PeerState::kClosed:
      return "closed its Exchange";
    case PeerState::kMasked:
      return "masked itself or was masked";
    case PeerState::kDied:
      return "exited or was killed";
    case PeerState::kCutOff:
      return "cannot be reached over the network";
    default:
      return "gave up";
  }
}

std::string losses_text(const ControlBlocks& control_blocks, const std::vector<int>& lost) {
  return describe_each(lost, ", and ", [&](int rank) {
    return str_cat(describe(control_blocks, {rank}), ", which ", fate_text(state_of(control_blocks, rank)));
  });
}

struct Verdicts {
  std::set<int> late;
  std::set<int> lost;  // before they had finished the step
  std::vector<int> gone;
  std::vector<int> impatient;
};

Verdicts read_verdicts(const ControlBlocks& control_blocks, const ControlBlock& own, u64 step) {
  Verdicts found;
  for (const ControlBlock* peer : control_blocks) {
    if (peer == nullptr || peer == &own) continue;
    // A peer halts before it leaves, so these are read in the other order.
    const bool has_gone = !is_present(*peer);
    if (has_gone) found.gone.push_back(peer->rank);
    if (has_halted(*peer, own.generation)) {
      const bool timed_out = peer->halt.timed_out != 0;
      if (timed_out) found.impatient.push_back(peer->rank);
      std::set<int>& blamed = timed_out ? found.late : found.lost;
      std::ranges::copy_if(blamed_by(*peer), std::inserter(blamed, blamed.end()),
                           [&](int each) { return control_blocks[each] != nullptr; });
    } else if (has_gone && load_acquire(peer->finished) < step) {
      found.lost.insert(peer->rank);
    }
  }
  return found;
}

}  // namespace

void mark_gone(ControlBlock& control_block, PeerState how) {
  PeerState present = PeerState::kPresent;
  std::atomic_ref(control_block.peer_state).compare_exchange_strong(present, how);
}

bool is_present(const ControlBlock& control_block) {
  return load_acquire(control_block.peer_state) == PeerState::kPresent;
}

bool has_halted(const ControlBlock& control_block, u64 generation) {
  return load_acquire(control_block.halt.generation) == generation;
}

double silent_seconds(const ControlBlock& control_block) {
  return seconds_ago(load_acquire(control_block.heartbeat));
}

std::vector<int> blamed_by(const ControlBlock& control_block) {
  return ranks_where(control_block.ranks, [&](int rank) { return control_block.halt.blamed[rank] != 0; });
}

PeerState state_of(const ControlBlocks& control_blocks, int rank) {
  const ControlBlock& control_block = *control_blocks[rank];
  if (const PeerState seen = load_acquire(control_block.peer_state); seen != PeerState::kPresent) return seen;
  for (const ControlBlock* peer : control_blocks) {
    if (peer == nullptr || !has_halted(*peer, load_acquire(control_block.generation))) continue;
    if (peer->halt.timed_out == 0 && peer->rank != rank && peer->halt.blamed[rank] != 0)
      return static_cast<PeerState>(peer->halt.blamed[rank]);
  }
  return PeerState::kPresent;
}

std::vector<int> ranks_holding_up(const ControlBlocks& control_blocks, u64 step, double silence) {
  return members_where(control_blocks, [&](const ControlBlock& each) {
    if (load_acquire(each.finished) >= step) return false;
    const bool waits_for_a_peer =
        load_acquire(each.waiting_in) != 0 && load_acquire(each.gated) == 0 && silent_seconds(each) < silence;
    return !waits_for_a_peer;
  });
}

u64 progress_of(const ControlBlocks& control_blocks, const std::vector<int>& ranks) {
  u64 progress = 0;
  for (const int rank : ranks) {
    const ControlBlock& control_block = *control_blocks[rank];
    progress += load_acquire(control_block.finished) + load_acquire(control_block.activity) +
                (is_present(control_block) ? 0 : 1);
  }
  return progress;
}

u64 earliest_wait(const ControlBlocks& control_blocks, u64 step, double silence) {
  for (const ControlBlock* control_block : control_blocks) {
    if (control_block == nullptr || !is_present(*control_block) || silent_seconds(*control_block) >= silence)
      continue;
    if (const u64 waiting_in = load_acquire(control_block->waiting_in); waiting_in != 0)
      step = min(step, waiting_in);
  }
  return step;
}

std::vector<int> ranks_not_regrouping(const ControlBlocks& control_blocks) {
  return members_where(control_blocks, [](const ControlBlock& each) {
    return is_present(each) && (load_acquire(each.regrouping) == 0 || silent_seconds(each) > kSilentSeconds);
  });
}

Cause find_cause(const ControlBlocks& control_blocks, int rank) {
  const ControlBlock& own = *control_blocks[rank];
  if (!is_present(own)) return {false, {rank}, "this rank was masked, and the others go on without it"};
  const u64 waiting_in = load_acquire(own.waiting_in);
  const u64 step = waiting_in != 0 ? waiting_in : load_acquire(own.finished) + 1;

  const auto [late, lost, gone, impatient] = read_verdicts(control_blocks, own, step);
  if (late.contains(rank) && load_acquire(own.gated) == 0)
    return {false,
            {rank},
            str_cat(describe(control_blocks, impatient), " gave up waiting for this rank in step ", step)};
  if (!late.empty()) {
    const std::vector<int> ranks(late.begin(), late.end());
    return {true, ranks,
            str_cat(ranks_text(impatient), " gave up waiting for ", describe(control_blocks, ranks))};
  }
  const std::vector<int> ranks = lost.empty() ? gone : std::vector(lost.begin(), lost.end());
  if (ranks.empty()) return {false, {}, "other ranks completed an admission that failed on this one"};
  // Before the text, in case the news comes in between.
  const bool is_second_hand =
      std::ranges::any_of(ranks, [&](int each) { return is_present(*control_blocks[each]); });
  return {false, ranks,
          str_cat("lost ", losses_text(control_blocks, ranks), " before step ", step, " was done"),
          is_second_hand};
}

std::string describe(const ControlBlocks& control_blocks, const std::vector<int>& ranks) {
  return describe_each(ranks, ", ", [&](int rank) {
    const ControlBlock& control_block = *control_blocks[rank];
    const double silence = silent_seconds(control_block);
    const bool stopped = state_of(control_blocks, rank) == PeerState::kPresent && silence > kSilentSeconds;
    return str_cat("rank ", rank, " (pid ", control_block.pid, " on ", text_in(control_block.host), "; ",
                   last_call_of(control_block), "; finished step ", load_acquire(control_block.finished),
                   stopped ? str_cat("; its process has not run for ", static_cast<i64>(silence), " s") : "",
                   ")");
  });
}

}  // namespace ferry
