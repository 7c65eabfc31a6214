#pragma once

#include "exchange/bulletin.h"
#include "exchange/membership.h"

namespace ferry {

// The watchdog's dealings with members on other nodes. It sends them bulletins, and keeps its copies of their
// boards. Rows take another way than bulletins, so word that a rank has gone is held back until what that
// rank sent has come, or has stopped coming.
class Correspondent {
 public:
  explicit Correspondent(const Membership& member);

  // False once the link has ended.
  bool read_link(int peer);

  // In each of the watchdog's turns.
  void take_turn();

  // Between bulletins that have no news.
  [[nodiscard]] double heartbeat_seconds() const;

  // When the last one came, from any rank.
  [[nodiscard]] Clock::time_point last_parcel() const { return last_parcel_; }

 private:
  struct Remote {
    u64 finished = 0;                        // by its own account
    std::optional<Bulletin> last_word;       // if it has halted or left
    Presence fate = Presence::kPresent;      // if it is known to have gone without a word
    std::optional<int> teller;               // if only this rank says so
    std::optional<Clock::time_point> since;  // when the last word or the fate was learnt
    std::optional<Clock::time_point> line_failed;
  };

  void hear(int peer, const Bulletin& bulletin);
  void note_fate(int peer, Presence fate, std::optional<int> teller = {});
  void drop_word_of_the_lost(Remote& remote) const;
  void conclude(int peer, const Port::Line& line);
  void send_bulletins();

  const Membership& member_;
  const Span& span_;
  const Board& own_;
  Boards boards_;
  std::vector<Remote> remotes_;
  Bulletin told_{};
  Clock::time_point last_heartbeat_;
  Clock::time_point last_parcel_;
  u64 waited_in_ = 0;
  Clock::time_point waited_since_;
};

}  // namespace ferry
