#pragma once

#include <bitset>
#include <functional>

#include "core/atomic.h"
#include "ferry/group.h"
#include "protocol/peer_view.h"

namespace ferry::cpu {

struct Waiting {
  bool spin = false;  // worth it only if every rank has a core
  InterruptCheck while_waiting;
};

// What one attempt at some work came to.
enum class Turn { kBlocked, kAdvanced, kDone };

// This rank's part in one step: its header, its signals, its waits and its ending.
class Meeting {
 public:
  Meeting(const Self& self, const Waiting& waiting);

  [[nodiscard]] bool fine() const { return outcome_ == Outcome::kFine; }
  [[nodiscard]] u64 number() const { return number_; }
  [[nodiscard]] const Header& header_of(int peer) const { return self_.window().header(number_, peer); }
  void set_outcome(Outcome outcome) { outcome_ = outcome; }

  // Waits until peers have no more use for the places that this step's header and tally go to.
  bool await_turn();
  void publish(const Header& header);

  // Waits for all headers, and is true if they agree with this rank's.
  bool collect();

  bool open(const Header& header) {
    if (!await_turn()) return false;
    publish(header);
    return collect();
  }

  // Pairs with `reached`.
  void signal(int peer, u64& word, i32 item) { raise(peer, word, stamp(epoch_, item)); }
  [[nodiscard]] bool reached(const u64& word, i32 item) const {
    return load_acquire(word) >= stamp(epoch_, item);
  }

  // Repeats `attempt` until it is done, sleeping while it is blocked. False if the step was aborted.
  bool drive(const std::function<Turn()>& attempt);

  // Drives two lists of items side by side, so that waiting in one never holds up the other. Each callback
  // handles the item given and returns true, or returns false if it would have to wait.
  bool drive_both(i32 home_items, const std::function<bool(i32)>& home, i32 expert_items,
                  const std::function<bool(i32)>& expert);

  // If this rank exposed a tensor, waits until all peers have finished with it.
  void release_exposed();

  // Records the outcome. `panels` is how many times each rank's `panel_items` passed through its ring.
  void finish(i32 panels = 0);

 private:
  void raise(int peer, u64& word, u64 value);
  void wake_signalled();
  bool until_all(const std::function<bool(int)>& arrived);

  const Self& self_;
  const Waiting& waiting_;
  u64 number_;
  u64 epoch_;
  Outcome outcome_;
  std::bitset<kMaxRanks> signalled_;
};

template <class Step>
std::vector<PeerView> views_of_peers(const Step& step, const Meeting& meeting) {
  std::vector<PeerView> views(step.self.ranks);
  for (int peer = 0; peer < step.self.ranks; ++peer)
    views[peer] = view_of(step, peer, meeting.header_of(peer));
  return views;
}

}  // namespace ferry::cpu
