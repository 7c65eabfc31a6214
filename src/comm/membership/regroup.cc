#include "comm/membership/regroup.h"

#include <bit>
#include <thread>

#include "bootstrap/bootstrap.h"
#include "comm/diagnosis.h"
#include "comm/membership/join.h"
#include "core/atomic.h"
#include "ferry/error.h"

namespace ferry {
namespace {

void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

std::vector<int> present_members(const Membership& member) {
  std::vector<int> ranks = member.members;
  std::erase_if(ranks, [&](int rank) { return !is_present(member.control_block(rank)); });
  return ranks;
}

// A rank with no free descriptor cannot tell the others through a socket, so it counts the failure on its
// control block. Each of them raises once for it, and counts it too.
struct FailedRendezvous {
  u64 generation : 28;
  u64 count : 28;
  u64 last_cause : 8;  // a rank

  static FailedRendezvous on(const ControlBlock& control_block, const ControlBlock& own) {
    const auto found = std::bit_cast<FailedRendezvous>(load_acquire(control_block.failed_rendezvous));
    FailedRendezvous none{};
    none.generation = own.generation;
    return found.generation == none.generation ? found : none;
  }
};
static_assert(kMaxRanks <= 1 << 8);

// One try at a new generation among the members that are present. Presence is shared, and only ever lost, so
// ranks that try again after each loss end up at the same address.
class Attempt {
 public:
  Attempt(const Membership& member, const char* call, Timeouts timeouts,
          const InterruptCheck& interrupt_check)
      : member_(member),
        call_(call),
        timeouts_(timeouts),
        rank_(member.comm.rank),
        staying_(present_members(member)),
        failures_(failures_on(rank_).count),
        check_([this, &interrupt_check] {
          interrupt_check();
          require_no_failure();
          require_present(staying_);
        }) {}

  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  [[nodiscard]] bool is_outdated() const { return present_members(member_) != staying_; }
  [[nodiscard]] bool has_failed_for_all() const { return failures_on(rank_).count != failures_; }

  void require_present(const std::vector<int>& ranks) const {
    for (const int rank : ranks) {
      if (is_present(member_.control_block(rank))) continue;
      const std::string what =
          rank == rank_ ? "this rank was masked" : "lost " + describe(member_.control_blocks(), {rank});
      throw PeerLost(error_text(rank_, call_, what, " while the members were changing"), {rank});
    }
  }

  // On the control blocks, where every rank can see for itself who is late.
  void await_everyone() const {
    SetupWait wait(rank_, member_.is_asleep ? "wake too" : "mask the lost ranks too", member_.timeouts,
                   check_);
    const ControlBlocks control_blocks = member_.control_blocks();
    for (std::vector<int> late; !(late = ranks_not_regrouping(control_blocks)).empty(); pause())
      wait.tick({late, describe(control_blocks, late)});
  }

  // A member that has hung up says why on its control block, which across nodes takes a moment.
  void await_explanation(const std::vector<int>& lost) const {
    const auto seems_well = [&](int rank) {
      return member_.is_member(rank) && is_present(member_.control_block(rank));
    };
    for (const auto start = Clock::now();
         std::ranges::all_of(lost, seems_well) && seconds_since(start) < kSilentSeconds; pause())
      check_();
  }

  void meet(const char* purpose) {
    const std::string place =
        str_cat(purpose, "-", failures_, "-", std::hex, std::hash<std::string>{}(ranks_text(staying_)));
    const Ticket& ticket = member_.ticket;
    SetupWait wait = waiting();
    const Bootstrap::RootAddress root_address =
        member_.net ? Bootstrap::RootAddress{member_.rejoin_addresses[staying_[0]], ticket.token, place,
                                             member_.rejoin_listener.get()}
                    : Bootstrap::RootAddress{ticket.address(place), ticket.token};
    opening_sockets(
        [&] { bootstrap_.emplace(rank_, member_.comm.ranks, staying_).meet(root_address, wait); });
  }

  // True if there are any.
  bool call_replacements(const std::vector<int>& ranks, Unanswered& unanswered) {
    Bootstrap& bootstrap = bootstrap_.value();
    std::map<int, Socket> waiting;
    opening_sockets([&] {
      if (bootstrap.is_root()) {
        waiting = find_replacements(ranks, unanswered);
      } else if (member_.rejoin_listener) {
        Ticket::redirect_replacements(*member_.rejoin_listener, member_.rejoin_addresses[staying_[0]]);
      }
    });
    const bool any = !all_gather(waiting.empty() ? "" : "some")[staying_[0]].empty();
    for (auto& [rank, socket] : waiting) bootstrap.add(rank, std::move(socket));
    return any;
  }

  Generation join(const JoinAim& aim = {}) {
    const Group group(rank_, member_.comm.ranks,
                      [this](const std::string& blob) { return all_gather(blob); });
    return join_again(group, member_, call_, timeouts_, check_, aim);
  }

 private:
  [[nodiscard]] FailedRendezvous failures_on(int rank) const {
    return FailedRendezvous::on(member_.control_block(rank), member_.own_control_block());
  }

  void count_failure(int cause) const {
    FailedRendezvous failures = failures_on(rank_);
    failures.count = failures_ + 1;
    failures.last_cause = cause;
    store_release(member_.own_control_block().failed_rendezvous, std::bit_cast<u64>(failures));
    member_.notify_peers();
  }

  void opening_sockets(FunctionRef<void()> work) const {
    try {
      work();
    } catch (const ResourceError&) {
      count_failure(rank_);
      rethrow_naming(std::current_exception(), rank_, call_);
    }
  }

  void require_no_failure() const {
    for (const int rank : member_.members) {
      const FailedRendezvous theirs = failures_on(rank);
      if (theirs.count <= failures_) continue;
      const auto cause = static_cast<int>(theirs.last_cause);
      count_failure(cause);
      throw PeerLacksResources(
          error_text(
              rank_, call_, "rank ", cause,
              " could not join: it cannot open a socket, and its own error says why. If it has too many open "
              "files, close some or raise the hard limit (`ulimit -Hn`). Then make the call again on all "
              "ranks"),
          {cause});
    }
  }

  std::map<int, Socket> find_replacements(const std::vector<int>& ranks, Unanswered& unanswered) const {
    constexpr double kSecondsBetweenTries = 30;
    std::map<int, Socket> waiting;
    for (const int rank : ranks) {
      if (member_.is_member(rank) || waiting.contains(rank)) continue;
      if (unanswered.contains(rank) && seconds_since(unanswered[rank]) < kSecondsBetweenTries) continue;
      try {
        if (Socket socket = member_.ticket.call_replacement(rank, rank_, member_.rejoin_listener.get()))
          waiting[rank] = std::move(socket);
      } catch (const PeerTimeout& silence) {
        warn(str_cat("rank ", rank_, ", admit: ", silence.what(), "; it is left alone for ",
                     kSecondsBetweenTries, " s"));
        unanswered[rank] = Clock::now();
      }
    }
    return waiting;
  }

  [[nodiscard]] SetupWait waiting() const {
    Timeouts timeouts = timeouts_;
    if (rank_ != staying_[0]) timeouts.limit_seconds *= 3;  // the root gives up first, and tells all
    return {rank_, "start the exchange anew", timeouts, check_};
  }

  std::vector<std::string> all_gather(const std::string& blob) {
    SetupWait wait = waiting();
    return bootstrap_.value().all_gather(blob, wait);
  }

  const Membership& member_;
  const char* call_;
  Timeouts timeouts_;
  int rank_;
  std::vector<int> staying_;
  u64 failures_;  // part of the address, so that no try meets one that has failed
  InterruptCheck check_;
  std::optional<Bootstrap> bootstrap_;
};

void await_standstill(const ControlBlocks& control_blocks, const std::vector<int>& ranks) {
  constexpr double kIdleSeconds = 1;
  const auto is_there = [&](int rank) { return is_present(*control_blocks[rank]); };
  u64 progress = 0;
  for (auto since = Clock::now(); std::ranges::any_of(ranks, is_there) && seconds_since(since) < kIdleSeconds;
       pause()) {
    const u64 now = progress_of(control_blocks, ranks);
    if (std::exchange(progress, now) != now) since = Clock::now();
  }
}

}  // namespace

void mask_members(const Membership& member, std::vector<int> ranks, bool lets_them_finish) {
  std::erase_if(ranks, [&](int rank) { return !member.is_member(rank); });
  if (lets_them_finish) await_standstill(member.control_blocks(), ranks);
  for (const int rank : ranks) {
    if (is_present(member.own_control_block())) mark_gone(member.control_block(rank), PeerState::kMasked);
  }
  member.notify_peers();
}

Generation regroup(const Membership& member, const char* call, bool masks_late,
                   const InterruptCheck& interrupt_check) {
  store_release(member.own_control_block().regrouping, 1);
  member.notify_peers();
  for (;; pause()) {
    Attempt attempt(member, call, once_all_have_come(member.timeouts), interrupt_check);
    attempt.require_present({member.comm.rank});
    bool gathered = false;
    try {
      attempt.await_everyone();
      gathered = true;
      attempt.meet("mask");
      return attempt.join();
    } catch (const PeerLost&) {
      continue;  // the watchdog may not have seen the loss yet
    } catch (const PeerTimeout& timeout) {
      if (gathered || !masks_late) throw;
      mask_members(member, timeout.ranks(), false);
    } catch (const Error&) {
      if (attempt.has_failed_for_all() || !attempt.is_outdated()) throw;
    }
  }
}

Generation join_to_sleep(const Membership& member, const InterruptCheck& interrupt_check) {
  Attempt attempt(member, "sleep", once_all_have_come(member.timeouts), interrupt_check);
  attempt.require_present(member.members);  // one that was left out would keep the old windows mapped
  attempt.meet("sleep");
  return attempt.join({.sleeps = true});
}

std::optional<Generation> admit_replacements(const Membership& member, const std::vector<int>& ranks,
                                             bool awaits_all, Unanswered& unanswered,
                                             const InterruptCheck& interrupt_check) {
  // All that is slow lies behind a newcomer once it answers, and the members are not serving meanwhile.
  Timeouts timeouts = member.timeouts;
  timeouts.limit_seconds = std::clamp(timeouts.limit_seconds, 2.0, 10.0);
  Attempt attempt(member, "admit", timeouts, interrupt_check);
  bool any_came = false;
  try {
    try {
      attempt.require_present(member.members);
      attempt.meet("admit");
      any_came = attempt.call_replacements(ranks, unanswered);
      if (any_came) return attempt.join({.awaited = awaits_all ? ranks : std::vector<int>()});
    } catch (const PeerLost& lost) {
      attempt.await_explanation(lost.ranks());
      throw;
    }
  } catch (const Error& error) {
    const bool lacks = dynamic_cast<const PeerLacksResources*>(&error) != nullptr;
    if (is_own_lack(error) || (lacks && member.is_member(error.ranks().at(0)))) throw;
    if (any_came)
      warn(str_cat("rank ", member.comm.rank,
                   " admitted no replacement, and goes on as before: ", error.what()));
  }
  return std::nullopt;
}

}  // namespace ferry
