#include "comm/health/remote_monitor.h"

#include "core/atomic.h"

namespace ferry {
namespace {

constexpr std::chrono::milliseconds kQuiet{75};

// A peer that enters a new generation closes its connection, a moment after the heartbeat that says so.
constexpr double kSecondsToExplain = 1;

}  // namespace

RemoteMonitor::RemoteMonitor(const Membership& member)
    : member_(member),
      net_(*member.net),
      own_(member.own_control_block()),
      control_blocks_(member.control_blocks()),
      remotes_(control_blocks_.size()) {}

// Every rank hears every other, so in a large group each speaks less often.
double RemoteMonitor::heartbeat_seconds() const {
  constexpr double kLeastSeconds = 0.2;
  return kLeastSeconds * max(1.0, static_cast<double>(control_blocks_.size()) / kMaxNodeRanks);
}

bool RemoteMonitor::read_link(int peer) {
  std::string bytes;
  Socket::Mail mail = Socket::Mail::kNone;
  while ((mail = member_.peers[peer].link.take(bytes)) == Socket::Mail::kMessage) {
    const std::optional<Heartbeat> heartbeat = Heartbeat::parse(bytes);
    if (!heartbeat) break;
    hear(peer, *heartbeat);
  }
  if (mail == Socket::Mail::kNone) return true;
  note_state(peer, mail == Socket::Mail::kHungUp ? PeerState::kDied : PeerState::kCutOff);
  return false;
}

void RemoteMonitor::hear(int peer, const Heartbeat& heartbeat) {
  ControlBlock& copy = member_.control_block(peer);
  heartbeat.describe_on(copy);
  remotes_[peer].finished = heartbeat.finished;
  if (heartbeat.peer_state_of(peer) != PeerState::kPresent ||
      heartbeat.halt.generation > copy.halt.generation) {
    remotes_[peer].last_word = heartbeat;
    if (!remotes_[peer].since) remotes_[peer].since = Clock::now();
  }
  // Passing on who has gone lets all survivors come to one set, even if only some links are cut.
  if (heartbeat.generation != own_.generation || !is_present(copy) || !is_present(own_)) return;
  for (const int rank : member_.members) {
    if (rank == peer || !heartbeat.reports_loss_of(rank)) continue;
    const PeerState said = heartbeat.peer_state_of(rank);
    if (net_.is_remote(rank)) {
      // A mask is a decision and no report, so it stands whatever becomes of the peer that told of it.
      note_state(rank, said, said == PeerState::kMasked ? std::nullopt : std::optional(peer));
    } else {
      mark_gone(member_.control_block(rank), rank == own_.rank ? PeerState::kMasked : said);
    }
  }
}

void RemoteMonitor::note_state(int peer, PeerState state, std::optional<int> reporter) {
  Remote& remote = remotes_[peer];
  if (remote.reporter != reporter) remote.reporter.reset();
  if (remote.state != PeerState::kPresent) return;
  remote.state = state;
  remote.reporter = reporter;
  if (!remote.since) remote.since = Clock::now();
}

// The two ends of a cut link report each other, and once one is out the other can stay.
void RemoteMonitor::drop_word_of_the_lost(Remote& remote) const {
  if (!remote.reporter) return;
  const PeerState reporter = load_acquire(member_.control_block(*remote.reporter).peer_state);
  if (reporter != PeerState::kCutOff && reporter != PeerState::kMasked) return;
  remote.state = PeerState::kPresent;
  remote.reporter.reset();
}

void RemoteMonitor::poll() {
  for (const int peer : net_.remote) {
    conclude(peer, connections_[peer]);
    last_message_ = std::max(last_message_, connections_[peer].heard_at);
  }
  send_heartbeats();
}

void RemoteMonitor::conclude(int peer, const NetEndpoint::Connection& connection) {
  Remote& remote = remotes_[peer];
  ControlBlock& copy = member_.control_block(peer);
  drop_word_of_the_lost(remote);
  if (connection.has_failed && !remote.line_failed) remote.line_failed = Clock::now();
  if (remote.line_failed && seconds_since(*remote.line_failed) > kSecondsToExplain &&
      load_acquire(copy.generation) == own_.generation)
    note_state(peer, PeerState::kCutOff);
  // A step counts as finished once its rows have come. A rank that died could not say so, but they do.
  const u64 end_of_step = net_.end_of_step_from(peer);
  const bool says_no_more =
      remote.state != PeerState::kPresent && !remote.last_word && !has_halted(copy, own_.generation);
  const u64 delivered = says_no_more ? end_of_step : min(end_of_step, remote.finished);
  raise_to(copy.finished, member_.on_fabric ? remote.finished : delivered);
  if (!remote.since) return;

  const bool is_quiet = connection.idle_at - std::max(*remote.since, connection.heard_at) > kQuiet;
  if (remote.last_word && (is_quiet || load_acquire(copy.finished) >= remote.last_word->finished)) {
    remote.last_word->conclude_on(copy);
    remote.last_word.reset();
  }
  // Peers also hang up on a rank that they have masked.
  if (is_quiet && remote.state != PeerState::kPresent && is_present(own_)) mark_gone(copy, remote.state);
  if (!remote.last_word && remote.state == PeerState::kPresent) remote.since.reset();
}

void RemoteMonitor::send_heartbeats() {
  Heartbeat heartbeat = Heartbeat::of(control_blocks_, own_);
  // A short wait is no news. Turns are no measure of one, since every heartbeat that comes starts a turn.
  if (std::exchange(waited_in_, heartbeat.waiting_in) != heartbeat.waiting_in) waited_since_ = Clock::now();
  if (seconds_since(waited_since_) < heartbeat_seconds() / 5) heartbeat.waiting_in = heartbeat.gated = 0;
  // After a pause of the whole job, each side would otherwise wait for the other to break the silence.
  const bool has_news = heartbeat.differs_from(std::exchange(told_, heartbeat), own_.rank) ||
                        seconds_since(last_heartbeat_) > kSilentSeconds;
  if (!has_news && seconds_since(last_heartbeat_) < heartbeat_seconds()) return;
  last_heartbeat_ = Clock::now();
  for (const int peer : net_.remote) {
    // Heartbeats would fill the buffers of a stopped peer, which the kernel then takes for a cut link.
    if (has_news || silent_seconds(member_.control_block(peer)) < 10 * kSilentSeconds)
      member_.peers[peer].link.offer(heartbeat.bytes());
  }
}

}  // namespace ferry
