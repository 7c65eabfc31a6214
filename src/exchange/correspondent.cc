#include "exchange/correspondent.h"

#include "core/atomic.h"

namespace ferry {
namespace {

constexpr std::chrono::milliseconds kQuiet{75};

// A peer that enters a new generation closes its line, a moment after the bulletin that says so.
constexpr double kSecondsToExplain = 1;

}  // namespace

Correspondent::Correspondent(const Membership& member)
    : member_(member),
      span_(*member.span),
      own_(member.own_board()),
      boards_(member.boards()),
      remotes_(boards_.size()) {}

// Every rank hears every other, so in a large group each speaks less often.
double Correspondent::heartbeat_seconds() const {
  constexpr double kLeastSeconds = 0.2;
  return kLeastSeconds * greater(1.0, static_cast<double>(boards_.size()) / kMaxNodeRanks);
}

bool Correspondent::read_link(int peer) {
  std::string bytes;
  Socket::Mail mail = Socket::Mail::kNone;
  while ((mail = member_.peers[peer].link.take(bytes)) == Socket::Mail::kMessage) {
    const std::optional<Bulletin> bulletin = Bulletin::parse(bytes);
    if (!bulletin) break;
    hear(peer, *bulletin);
  }
  if (mail == Socket::Mail::kNone) return true;
  note_fate(peer, mail == Socket::Mail::kHungUp ? Presence::kDied : Presence::kCutOff);
  return false;
}

void Correspondent::hear(int peer, const Bulletin& bulletin) {
  Board& copy = member_.board(peer);
  bulletin.describe_on(copy);
  remotes_[peer].finished = bulletin.finished;
  if (bulletin.presence_of(peer) != Presence::kPresent || bulletin.halt.generation > copy.halt.generation) {
    remotes_[peer].last_word = bulletin;
    if (!remotes_[peer].since) remotes_[peer].since = Clock::now();
  }
  // Passing on who has gone lets all survivors come to one set, even if only some links are cut.
  if (bulletin.generation != own_.generation || !is_present(copy) || !is_present(own_)) return;
  for (const int rank : member_.members) {
    if (rank == peer || !bulletin.reports_loss_of(rank)) continue;
    const Presence said = bulletin.presence_of(rank);
    if (span_.is_remote(rank)) {
      // A mask is a decision and no report, so it stands whatever becomes of the peer that told of it.
      note_fate(rank, said, said == Presence::kMasked ? std::nullopt : std::optional(peer));
    } else {
      mark_gone(member_.board(rank), rank == own_.rank ? Presence::kMasked : said);
    }
  }
}

void Correspondent::note_fate(int peer, Presence fate, std::optional<int> teller) {
  Remote& remote = remotes_[peer];
  if (remote.teller != teller) remote.teller.reset();
  if (remote.fate != Presence::kPresent) return;
  remote.fate = fate;
  remote.teller = teller;
  if (!remote.since) remote.since = Clock::now();
}

// The two ends of a cut link report each other, and once one is out the other can stay.
void Correspondent::drop_word_of_the_lost(Remote& remote) const {
  if (!remote.teller) return;
  const Presence teller = load_acquire(member_.board(*remote.teller).presence);
  if (teller != Presence::kCutOff && teller != Presence::kMasked) return;
  remote.fate = Presence::kPresent;
  remote.teller.reset();
}

void Correspondent::take_turn() {
  const std::vector<Port::Line> lines = span_.port->lines();
  for (const int peer : span_.remote) {
    conclude(peer, lines[peer]);
    last_parcel_ = greater(last_parcel_, lines[peer].heard_at);
  }
  send_bulletins();
}

void Correspondent::conclude(int peer, const Port::Line& line) {
  Remote& remote = remotes_[peer];
  Board& copy = member_.board(peer);
  drop_word_of_the_lost(remote);
  if (line.has_failed && !remote.line_failed) remote.line_failed = Clock::now();
  if (remote.line_failed && seconds_since(*remote.line_failed) > kSecondsToExplain &&
      load_acquire(copy.generation) == own_.generation)
    note_fate(peer, Presence::kCutOff);
  // A step counts as finished once its rows have come. A rank that died could not say so, but they do.
  const u64 served = span_.served_by(peer);
  const bool says_no_more =
      remote.fate != Presence::kPresent && !remote.last_word && !has_halted(copy, own_.generation);
  const u64 delivered = says_no_more ? served : lesser(served, remote.finished);
  raise_to(copy.finished, member_.on_fabric ? remote.finished : delivered);
  if (!remote.since) return;

  const bool is_quiet = line.idle_at - greater(*remote.since, line.heard_at) > kQuiet;
  if (remote.last_word && (is_quiet || load_acquire(copy.finished) >= remote.last_word->finished)) {
    remote.last_word->conclude_on(copy);
    remote.last_word.reset();
  }
  // Peers also hang up on a rank that they have masked.
  if (is_quiet && remote.fate != Presence::kPresent && is_present(own_)) mark_gone(copy, remote.fate);
  if (!remote.last_word && remote.fate == Presence::kPresent) remote.since.reset();
}

void Correspondent::send_bulletins() {
  Bulletin bulletin = Bulletin::of(boards_, own_);
  // A short wait is no news. Turns are no measure of one, since every bulletin that comes starts a turn.
  if (std::exchange(waited_in_, bulletin.waiting_in) != bulletin.waiting_in) waited_since_ = Clock::now();
  if (seconds_since(waited_since_) < heartbeat_seconds() / 5) bulletin.waiting_in = bulletin.gated = 0;
  // After a pause of the whole job, each side would otherwise wait for the other to break the silence.
  const bool has_news = bulletin.differs_from(std::exchange(told_, bulletin), own_.rank) ||
                        seconds_since(last_heartbeat_) > kSilentSeconds;
  if (!has_news && seconds_since(last_heartbeat_) < heartbeat_seconds()) return;
  last_heartbeat_ = Clock::now();
  for (const int peer : span_.remote) {
    // Heartbeats would fill the buffers of a stopped peer, which the kernel then takes for a cut link.
    if (has_news || silent_seconds(member_.board(peer)) < 10 * kSilentSeconds)
      member_.peers[peer].link.offer(bulletin.bytes());
  }
}

}  // namespace ferry
