#include "comm/membership/join.h"

#include <unistd.h>

#include <iterator>
#include <set>

#include "comm/diagnosis.h"
#include "comm/health/heartbeat.h"
#include "comm/membership/fabric.h"
#include "comm/membership/net_setup.h"
#include "core/atomic.h"

namespace ferry {
namespace {

class Join {
 public:
  // A rank that is not open yet has no `timeouts`, and gets that of its options.
  Join(const Group& group, const Membership& member, const char* call, std::optional<Timeouts> timeouts,
       const InterruptCheck& interrupt_check, JoinAim aim = {})
      : group_(group),
        member_(member),
        call_(call),
        timeouts_(timeouts),
        interrupt_check_(interrupt_check),
        rank_(group.rank()),
        awaited_(std::move(aim.awaited)) {
    next_.is_asleep = aim.sleeps;
  }

  // Three rounds, or seven and more across nodes. `get_ready` ends the last, and is told how many members
  // share this rank's GPU.
  Generation run(FunctionRef<Mapping()> make_window, FunctionRef<void(int)> get_ready) {
    read_infos(on_every_rank([&] {
      require_descriptors(kForWindows, str_cat("a window needs ", kForWindows, " more open files"));
      if (next_.is_asleep) make_room_for_arena();
      return introduce(make_window());
    }));
    require_same_settings();
    require_positions();
    find_nodes(on_every_rank([&] { return connect_to_lower_ranks(); }));
    auto fabric_windows = map_over_fabric();
    open_network();
    for (auto& [peer, window] : fabric_windows) next_.peers[peer].window = std::move(window);
    try {
      require_reach(on_every_rank([&] {
        const auto on_device = member_.backend->make_current();
        PeerInfo unreachable = map_peers();
        if (net_setup_ && !next_.on_fabric) net_setup_->prepare_steps();
        member_.init_window(next_);
        get_ready(ranks_on_gpu());
        return unreachable;
      }));
    } catch (...) {
      member_.members.empty() ? give_up() : turn_away_newcomers();
      throw;
    }
    return std::move(next_);
  }

 private:
  static constexpr char kApart = 'x';

  // Descriptors to make a window or to map a peer's. CUDA would not say that it lacks those.
  static constexpr i64 kForWindows = 8;

  // How a stage ended. Of failures, a cause comes before its effects.
  static constexpr char kFine = '+';
  static constexpr char kLacking = '!';
  static constexpr char kFailed = '-';
  static constexpr char kTimedOut = '?';
  static constexpr char kCutOff = '~';

  static char ending_of(const std::exception& error) {
    if (dynamic_cast<const PeerLost*>(&error) != nullptr) return kCutOff;
    if (dynamic_cast<const PeerTimeout*>(&error) != nullptr) return kTimedOut;
    return is_own_lack(error) ? kLacking : kFailed;
  }

  void throw_peers_failure(const std::vector<std::string>& blobs, char ending) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      if (peer == rank_ || !blobs[peer].starts_with(ending)) continue;
      const std::string message =
          error_text(rank_, call_, "rank ", peer, " could not join: ", blobs[peer].substr(1));
      if (ending == kTimedOut) throw PeerTimeout(message);
      if (ending == kLacking) throw PeerLacksResources(message, {peer});
      throw PeerRefused(message, {peer});
    }
  }

  // Runs `stage` here and returns what it gave on each member. If it threw on any, this throws on all.
  PeerInfos on_every_rank(FunctionRef<PeerInfo()> stage) {
    std::string blob;
    std::exception_ptr failure;
    try {
      blob = kFine + stage().lines();
    } catch (const std::exception& error) {
      failure = std::current_exception();
      blob = ending_of(error) + std::string(error.what());
      links_.clear();  // ends the waits of peers that are in the same stage
      listener_.reset();
    }
    const std::vector<std::string> blobs = group_.all_gather(blob);
    if (blob[0] == kFine || blob[0] == kCutOff) {
      for (const char ending : {kLacking, kFailed, kTimedOut, kCutOff}) throw_peers_failure(blobs, ending);
    }
    if (failure) rethrow_naming(failure, rank_, call_);
    PeerInfos results;
    for (int peer = 0; peer < group_.size(); ++peer) {
      if (!blobs[peer].empty()) results.emplace(peer, blobs[peer].substr(1));
    }
    return results;
  }

  void make_room_for_arena() {
    const i64 used = member_.arena->used_bytes();
    if (used > 0 && !member_.backend->runs_on_host())
      next_.saved_arena = create_host_memory("ferry-arena", used);
  }

  PeerInfo introduce(Mapping window) {
    next_.window = std::move(window);
    const ControlBlock& control_block = member_.own_control_block();
    PeerInfo info;
    for (const auto& [name, value] : member_.settings) info.set(name, value);
    info.set("address", "ferry-" + random_digits(32));
    info.set("token", random_digits(32));
    info.set("ticket", member_.ticket.abridged().written());
    info.set("generation", control_block.generation);
    info.set("finished", load_acquire(control_block.finished));
    // A replacement begins where the members are.
    const bool returns = member_.members.empty() && control_block.generation != 0;
    info.set("reached", returns ? member_.position.reached : UINT64_MAX);
    info.set("required", returns ? 0 : member_.position.required);
    info.set("calls", member_.calls);
    info.set("awaited", joined(awaited_, " "));
    const SharedState state = member_.operation->shared_state();
    info.set("state version", state.version);
    info.set("state", state.current);
    info.set("proposed state", state.proposed);
    info.set("host", host_name());
    info.set("pid", ::getpid());
    info.set("network", network_identity());
    info.set("node", member_.node);
    if (member_.expects_other_nodes) info.set("expects other nodes", 1);
    info.set("gpu", member_.backend->gpu_id());
    info.set("window", next_.window.bytes);
    // An exchange whose steps use the network keeps to it, since graphs may hold those kernels.
    if (!member_.runs_across_nodes()) offer_over_fabric(next_.window, member_.node, info);
    info.set("was on fabric", member_.on_fabric ? 1 : 0);
    listener_.emplace(info.get("address"), info.get("token"));
    return info;
  }

  void read_infos(PeerInfos infos) {
    infos_ = std::move(infos);
    next_.peers.resize(group_.size());
    std::set<int> awaited;
    for (const auto& [peer, info] : infos_) {
      next_.members.push_back(peer);
      next_.calls_differed |= !same("calls", peer);
      for (const int rank : parse_ints(info.get("awaited"))) awaited.insert(rank);
    }
    std::ranges::set_difference(awaited, next_.members, std::back_inserter(next_.awaited));
  }

  [[nodiscard]] bool same(const char* field, int peer) const {
    return infos_.at(peer).get(field) == infos_.at(rank_).get(field);
  }

  // Where members share a GPU, the replacements of masked ranks may come to share it too.
  [[nodiscard]] int ranks_on_gpu() const {
    const i64 sharing = std::ranges::count_if(next_.members, [&](int peer) { return same("gpu", peer); });
    return static_cast<int>(sharing == 1 ? 1 : sharing + group_.size() - std::ssize(next_.members));
  }

  void require_same_settings() {
    std::optional<int> old_member;
    for (const auto& [peer, info] : infos_) {
      if (info.get("generation") != "0") old_member = peer;
    }
    const auto compare = [&](const char* name, const auto& value_on) {
      std::map<int, std::string> values;
      for (const auto& [peer, info] : infos_) values[peer] = value_on(info);
      require_same(rank_, call_, name, values, old_member);
    };
    for (const auto& setting : member_.settings)
      compare(setting.first, [&](const PeerInfo& info) { return info.get(setting.first); });
    for (const auto& [peer, info] : infos_)
      next_.state_version = max(next_.state_version, info.number("state version"));
    compare(member_.operation->shared_state().name, [&](const PeerInfo& info) {
      return info.get(info.number("state version") < next_.state_version ? "proposed state" : "state");
    });
    for (const auto& [peer, info] : infos_) {
      if (info.number("generation") >= next_.number) {
        next_.number = info.number("generation") + 1;
        next_.ticket = Ticket::parse(info.get("ticket"));
      }
      // The step after the last that a member finished may have been begun.
      if (info.number("generation") > 0) next_.origin = max(next_.origin, info.number("finished") + 1);
    }
    next_.admission =
        std::ranges::includes(member_.members, next_.members) ? member_.admission : next_.origin;
  }

  void require_positions() const {
    u64 required = 0;
    for (const auto& [peer, info] : infos_) required = max(required, info.number("required"));
    for (const auto& [peer, info] : infos_) {
      if (info.number("reached") >= required) continue;
      throw Mismatch(
          error_text(rank_, call_, "rank ", peer,
                     " is half way through a pass that the others have ended; it can come back once it "
                     "has read or cleared its mask"),
          {peer});
    }
  }

  // Each report has a reason for every peer that its rank could not reach.
  static std::map<std::pair<int, int>, std::string> pairs_in(const PeerInfos& reports) {
    std::map<std::pair<int, int>, std::string> pairs;
    for (const auto& [rank, report] : reports) {
      for (const auto& [peer, reason] : report.fields())
        pairs.emplace(std::pair(min(rank, std::stoi(peer)), max(rank, std::stoi(peer))), reason);
    }
    return pairs;
  }

  void find_nodes(const PeerInfos& reports) {
    std::vector<std::string> marks(group_.size());
    for (const auto& [rank, report] : reports) marks[rank] = report.get("apart");
    const auto are_apart = [&](int lower, int rank) { return marks[rank].at(lower) == kApart; };
    next_.topology = Topology(group_.size(), next_.members, are_apart);

    std::size_t lowest = std::string::npos;
    for (const auto& [rank, report] : reports) {
      if (marks[rank].find(kApart) >= lowest) continue;
      lowest = marks[rank].find(kApart);
      next_.why_apart = str_cat("for ranks ", lowest, " and ", rank, ", ", report.get("why"));
    }
    for (int node = 0; node < next_.topology.nodes(); ++node) {
      require_room_for(next_.topology.ranks_of(node), "node",
                       "start fewer on that host, or part them with different values of FERRY_NODE");
    }
  }

  void require_room_for(const std::vector<int>& ranks, const char* place, const char* cure) const {
    if (std::ssize(ranks) <= kMaxNodeRanks) return;
    throw InvalidValue(error_text(rank_, call_, "the group has ", ranks.size(), " ranks in the ", place,
                                  " of rank ", ranks[0], " (on ", infos_.at(ranks[0]).get("host"),
                                  "), and one ", place, " holds at most ", kMaxNodeRanks, "; ", cure),
                       {ranks.begin() + kMaxNodeRanks, ranks.end()});
  }

  // The windows of the other hosts' ranks, if every member can map them all. All must be in one domain,
  // because the ranks of a node share forwarding buffers in host memory, which the hosts of a domain cannot.
  std::map<int, std::shared_ptr<std::byte>> map_over_fabric() {
    std::map<int, std::shared_ptr<std::byte>> windows;
    if (next_.topology.nodes() == 1) {  // it may have shrunk to that, and may grow again
      next_.on_fabric = std::ranges::any_of(
          infos_, [](const auto& each) { return each.second.number("was on fabric") != 0; });
      return windows;
    }
    const std::string domain = infos_.at(rank_).get("fabric");
    if (domain.empty() || !std::ranges::all_of(next_.members, [&](int peer) { return same("fabric", peer); }))
      return windows;
    const auto failures = pairs_in(on_every_rank([&] {
      PeerInfo unreachable;
      for (const int peer : next_.topology.remote_from(rank_)) {
        try {
          windows[peer] = map_offered_window(*member_.backend, infos_.at(peer));
        } catch (const ResourceError& error) {
          unreachable.set(str_cat(peer), error.what());
          break;
        }
      }
      return unreachable;
    }));
    next_.on_fabric = failures.empty();
    if (next_.on_fabric) {
      require_room_for(next_.members, "NVLink domain", "set FERRY_FABRIC=0, which makes each host a node");
      return windows;
    }
    const auto& [pair, reason] = *failures.begin();
    next_.why_apart += str_cat("; and ranks ", pair.first, " and ", pair.second,
                               " are not in one NVLink domain (", reason, ")");
    return {};
  }

  void open_network() {
    if (next_.topology.nodes() == 1 && next_.ticket.rejoin_addresses.empty() &&
        !any_expects_other_nodes(infos_))
      return;
    NetSetup& net_setup = net_setup_.emplace(member_, infos_, next_);
    net_setup.note_rejoin_addresses(on_every_rank([&] {
      if (!next_.on_fabric && !member_.backend->can_span_nodes()) {
        throw ResourceError(
            str_cat("the exchange's CUDA graphs were captured on one node, but ", next_.why_apart,
                    "; start the replacement on that node, or create a new Exchange with across_nodes"),
            next_.members);
      }
      return net_setup.open_rejoin_listener();
    }));
    if (next_.topology.nodes() == 1) return net_setup_.reset();
    on_every_rank([&] { return net_setup.call_lower_ranks(), PeerInfo(); });
    PeerInfos endpoints = on_every_rank([&] {
      SetupWait wait = waiting("call this rank");
      net_setup.accept_higher_ranks(wait);
      return open_nic(net_setup);
    });
    while (!net_setup.all_opened(endpoints)) endpoints = on_every_rank([&] { return open_nic(net_setup); });
    net_setup.choose_way_for_rows(std::move(endpoints));
    prove_paths(net_setup);
    net_setup.warn_of_slow_ways();
  }

  PeerInfo open_nic(NetSetup& net_setup) const {
    const auto on_device = member_.backend->make_current();
    return net_setup.open_nic();
  }

  // A port that is up may still lead nowhere, which the first call would take for a lost peer.
  void prove_paths(NetSetup& net_setup) {
    PeerInfos reports = on_every_rank([&] {
      const auto on_device = member_.backend->make_current();
      net_setup.connect();
      return net_setup.await_answers(timeouts(), interrupt_check_);
    });
    while (std::ranges::any_of(reports, [](const auto& each) { return !each.second.fields().empty(); }))
      reports = on_every_rank([&] { return net_setup.await_answers(timeouts(), interrupt_check_); });
  }

  [[nodiscard]] Timeouts timeouts() const { return timeouts_.value_or(once_all_have_come(member_.timeouts)); }

  [[nodiscard]] SetupWait waiting(const char* purpose) const {
    return {rank_, purpose, timeouts(), interrupt_check_};
  }

  void require_reach(const PeerInfos& reports) const {
    const auto pairs = pairs_in(reports);
    if (pairs.empty()) return;
    std::string listed;
    std::set<int> involved;
    for (std::size_t seen = 0; const auto& [pair, reason] : pairs) {
      if (seen++ < kMostDescribed)
        listed += str_cat(listed.empty() ? "" : ", ", pair.first, " and ", pair.second);
      involved.insert({pair.first, pair.second});
    }
    if (pairs.size() > kMostDescribed) listed += str_cat(", and ", pairs.size() - kMostDescribed, " more");
    throw ResourceError(error_text(rank_, call_, "these pairs of ranks cannot share memory: ", listed,
                                   ". For the first, ", pairs.begin()->second,
                                   ". To join them by the network, give them different values of FERRY_NODE"),
                        {involved.begin(), involved.end()});
  }

  // A connection is queued even before it is accepted, so no rank waits in this stage. Every rank reads every
  // report, so one has only a mark for each lower rank, and the reason for the first that is apart.
  PeerInfo connect_to_lower_ranks() {
    PeerInfo report;
    std::string marks(rank_, '.');
    links_.resize(group_.size());
    for (const auto& [peer, info] : infos_) {
      if (peer >= rank_) break;
      if (same("node", peer)) links_[peer] = Listener::call(info.get("address"), info.get("token"), rank_);
      if (links_[peer]) continue;
      marks[peer] = kApart;
      if (!report.get("why").empty()) continue;
      report.set("why", same("node", peer)
                            ? str_cat("no Unix socket leads from ", host_name(), " to ", info.get("host"),
                                      ", so they are not one user's in one network namespace of one host")
                            : "FERRY_NODE differs");
    }
    report.set("apart", marks);
    return report;
  }

  PeerInfo map_peers() {
    SetupWait wait = waiting("share its window");
    const std::vector<int>& members = next_.topology.ranks_of(next_.topology.node_of(rank_));
    const auto own = std::ranges::find(members, rank_);
    const i64 needed =
        (members.end() - own - 1) + (std::ssize(members) - 1) + kForWindows;  // links and control blocks
    require_descriptors(
        needed, str_cat("the ", members.size(), " ranks of this node need ", needed, " more open files"));
    listener_.value().fill(links_, {own + 1, members.end()},
                           [&](const std::vector<int>& missing) { wait.tick(Late::of(missing)); });
    PeerInfo unreachable;
    std::vector handles{next_.window.handle.get(), member_.peers[rank_].control_block_handle.get()};
    if (net_setup_) std::ranges::copy(net_setup_->forward_buffer_handles(), std::back_inserter(handles));
    // One peer at a time, because the kernel limits how many descriptors a user has in flight.
    const std::size_t place = own - members.begin();
    for (std::size_t distance = 1; distance < members.size(); ++distance) {
      const int to = members[(place + distance) % members.size()];
      const int from = members[(place + members.size() - distance) % members.size()];
      if (!links_[to].send({}, handles)) wait.lost(to, "hung up");
      std::vector<Descriptor> theirs = links_[from].receive_descriptors(from, wait);
      Peer& peer = next_.peers[from];
      peer.control_block_handle = std::move(theirs.at(1));
      peer.control_block = as_control_block(map_host_memory(peer.control_block_handle, kControlBlockBytes));
      try {
        if (net_setup_) net_setup_->map_forward_buffers(from, std::span(theirs).subspan(2));
        peer.window = member_.backend->map_window(theirs[0], static_cast<i64>(infos_[from].number("window")));
      } catch (const ResourceError& error) {
        unreachable.set(str_cat(from), error.what());
      }
    }
    for (const int peer : members) next_.peers[peer].link = std::move(links_[peer]);
    return unreachable;
  }

  // If the last round failed only here, the others would take this rank's closed links for its death.
  void give_up() const {
    mark_gone(member_.own_control_block(), PeerState::kGaveUp);
    for (const Peer& peer : next_.peers) tell_of(member_.own_control_block(), peer);
  }

  // A peer on another node has only a copy of the control block.
  void tell_of(const ControlBlock& gone, const Peer& peer) const {
    if (!peer.link.is_tcp()) return;
    Heartbeat verdict = Heartbeat::of({&gone}, member_.own_control_block());
    verdict.generation = next_.number;
    peer.link.offer(verdict.bytes());
  }

  // If the last round reached only some ranks, those count a newcomer as a member, and this rank does not.
  void turn_away_newcomers() const {
    for (const int peer : next_.members) {
      const Peer& newcomer = next_.peers[peer];
      if (member_.is_member(peer) || !newcomer.control_block) continue;
      mark_gone(*newcomer.control_block, PeerState::kMasked);
      tell_of(*newcomer.control_block, newcomer);
    }
  }

  const Group& group_;
  const Membership& member_;
  const char* call_;
  std::optional<Timeouts> timeouts_;
  const InterruptCheck& interrupt_check_;
  int rank_;
  std::vector<int> awaited_;
  PeerInfos infos_;
  std::optional<Listener> listener_;
  std::vector<Socket> links_;
  Generation next_;
  std::optional<NetSetup> net_setup_;
};

}  // namespace

bool is_own_lack(const std::exception& error) {
  const auto* lack = dynamic_cast<const ResourceError*>(&error);
  return lack != nullptr && lack->ranks().size() <= 1;
}

Membership join(const Group& group, const CommOptions& options, Operation& operation,
                const InterruptCheck& while_waiting) {
  const Creation creation(options.timeout_seconds);
  Membership member;
  member.operation = &operation;
  // A bad `max_ranks` is refused in the first round, where the peers hear of it.
  const auto ranks =
      static_cast<int>(max<i64>(group.size(), min<i64>(options.max_ranks.value_or(0), kMaxRanks)));
  const Group with_room(group.rank(), ranks, [&](const std::string& blob) {
    std::vector<std::string> blobs = group.all_gather(blob);
    blobs.resize(ranks);  // an empty one is that of a masked rank
    return blobs;
  });
  member.enter(
      Join(with_room, member, "Exchange", std::nullopt, options.interrupt_check)
          .run([&] { return member.open(group.rank(), ranks, group.size(), options); },
               [&](int ranks_on_gpu) { member.backend->start(member.comm, ranks_on_gpu, while_waiting); }));
  return member;
}

Generation join_again(const Group& group, const Membership& member, const char* call,
                      const Timeouts& timeouts, const InterruptCheck& interrupt_check, const JoinAim& aim) {
  const auto make_window = [&] {
    return aim.sleeps
               ? member.backend->create_sleeping_window(member.comm.layout.signals, member.window.bytes)
               : member.backend->create_window(member.window.bytes);
  };
  return Join(group, member, call, timeouts, interrupt_check, aim).run(make_window, [](int /*ranks_on_gpu*/) {
  });
}

}  // namespace ferry
