#pragma once

#include "comm/health/heartbeat.h"
#include "comm/membership/membership.h"

namespace ferry {

// The watchdog's dealings with members on other nodes. It sends them heartbeats, and keeps its copies of
// their control blocks. Rows take another way than heartbeats, so word that a rank has gone is held back
// until what that rank sent has come, or has stopped coming.
//
// Heartbeats have TCP links of their own. A closed socket shows a death at once, where UCX's keepalive takes
// 20 s, and news does not queue behind rows.
class RemoteMonitor {
 public:
  explicit RemoteMonitor(const Membership& member);

  // False once the link has ended.
  bool read_link(int peer);

  // In each of the watchdog's turns, in this order. Only `poll` shares state with `read_link`.
  void note_connections() { connections_ = net_.endpoint->connections(); }
  void poll();

  // Between heartbeats that have no news.
  [[nodiscard]] double heartbeat_seconds() const;

  // When the last one came, from any rank.
  [[nodiscard]] Clock::time_point last_message() const { return last_message_; }

 private:
  struct Remote {
    u64 finished = 0;                        // by its own account
    std::optional<Heartbeat> last_word;      // if it has halted or left
    PeerState state = PeerState::kPresent;   // if it is known to have gone without a word
    std::optional<int> reporter;             // if only this rank says so
    std::optional<Clock::time_point> since;  // when the final heartbeat or the state was learnt
    std::optional<Clock::time_point> line_failed;
  };

  void hear(int peer, const Heartbeat& heartbeat);
  void note_state(int peer, PeerState state, std::optional<int> reporter = {});
  void drop_word_of_the_lost(Remote& remote) const;
  void conclude(int peer, const NetEndpoint::Connection& connection);
  void send_heartbeats();

  const Membership& member_;
  const NetContext& net_;
  const ControlBlock& own_;
  ControlBlocks control_blocks_;
  std::vector<Remote> remotes_;
  std::vector<NetEndpoint::Connection> connections_;
  Heartbeat told_{};
  Clock::time_point last_heartbeat_;
  Clock::time_point last_message_;
  u64 waited_in_ = 0;
  Clock::time_point waited_since_;
};

}  // namespace ferry
