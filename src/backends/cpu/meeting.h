#pragma once

#include <array>
#include <bitset>

#include "backends/gateway.h"
#include "core/atomic.h"
#include "core/function_ref.h"
#include "ferry/group.h"
#include "protocol/peer_view.h"
#include "protocol/shrinking.h"

namespace ferry::cpu {

struct Waiting {
  bool spin = false;  // worth it only if every rank has a core
  InterruptCheck while_waiting;
  const Span* span = nullptr;
};

// Handles the item given and returns true, or returns false if it would have to wait.
using ItemHandler = FunctionRef<bool(i32)>;

// This rank's part in one step: its header, its signals, its waits and its ending.
class Meeting {
 public:
  Meeting(const Self& self, const Waiting& waiting, const Header& header, Part part = {});

  [[nodiscard]] Outcome outcome() const { return outcome_; }
  [[nodiscard]] bool fine() const { return outcome_ == Outcome::kFine; }
  [[nodiscard]] const Standing& standing() const { return standing_; }
  [[nodiscard]] u64 number() const { return standing_.number; }
  [[nodiscard]] const Header* headers() const { return self_.window().headers(standing_); }
  [[nodiscard]] Bank bank_of(int peer) const { return self_.window_of(peer).bank(standing_.bank()); }
  [[nodiscard]] bool may_write_banks() const { return may_write_banks_; }
  void set_outcome(Outcome outcome) { outcome_ = outcome; }

  [[nodiscard]] const Span* span() const { return waiting_.span; }
  [[nodiscard]] bool is_remote(int peer) const { return span() != nullptr && span()->is_remote(peer); }

  // Where to write what belongs at `place` in a peer's window. For a remote peer that is in a parcel, and
  // must be filled before anything else is sent to it.
  template <class T>
  T* writable(int peer, T* place, i64 count) const {
    return is_remote(peer) ? reinterpret_cast<T*>(put(peer, place, count * i64{sizeof(T)})) : place;
  }

  // Sends a part of this rank's ring to its mirror on the node of a remote `peer`.
  void relay(int peer, const void* part, i64 bytes) const;

  // To the gateway on the node of the errand's rank.
  void send_errand(const Errand& errand) const;

  // Tells remote peers that this step has nothing more for them.
  void say_served();

  // Waits until peers have no more use for the places that this step's header and tally go to.
  bool await_turn();

  // Also waits until every peer has emptied the bank, or has shown that this step cannot succeed.
  bool await_bank(const Header& header);

  void publish(const Header& header);

  // Waits for all headers, and is true if they agree with this rank's.
  bool collect();

  template <class Step>
  bool collect_peers(const Step& step, PeerView* peers) {
    if (!collect()) return false;
    for (int peer = 0; peer < self_.ranks; ++peer) peers[peer] = view_of(step, peer, headers()[peer]);
    return true;
  }

  bool announce(const Header& header) {
    if (!await_turn()) return false;
    publish(header);
    return true;
  }

  // For a ring's slot, from an `ItemHandler` of `drive_rings`. Pairs with `reached`.
  void signal(int peer, u64& word, i32 item);
  [[nodiscard]] bool reached(const u64& word, i32 item) const {
    return load_acquire(word) >= stamp(standing_.epoch, item);
  }

  [[nodiscard]] bool is_invited(int home, const Ring& ring, i32 item) const {
    const i32 slot = ring.slot(item);
    return reached(
        is_remote(home) ? span()->mirrors[home].head().invited[slot] : self_.window().invite(home, slot),
        item);
  }

  // Says that this rank has read an item from the ring of `home`.
  void give_back(int home, const Ring& ring, i32 item, i32 panels);

  // For a bank's slot. Pairs with `is_raised`.
  void raise_flag(int peer, u64& flag) { raise(peer, flag, number()); }
  [[nodiscard]] bool is_raised(const u64& flag) const { return load_acquire(flag) >= number(); }

  // Handles items in order, sleeping while it is blocked. False if the step was aborted. No peer wakes a wait
  // `at_gate`, so that one looks again soon.
  bool drive_through(i32 items, ItemHandler handle, bool at_gate = false);

  // What a step through the rings does, side by side, so that waiting in one part never holds up another.
  struct RingWork {
    const Ring& ring;
    RowFormat format;
    i32 home_items;
    ItemHandler home;
    i32 expert_items;
    ItemHandler expert;
    FunctionRef<bool()> send_errands;  // those that `home` does not; true when all have left
  };

  // Is also the gateway of remote homes.
  void drive_rings(const RingWork& work, const RowMath& math);

  // Says that this rank has finished with the peers' exposed tensors, and waits until they have with its own.
  // If `mutual`, only ranks that expose a tensor themselves have used any.
  void release_exposed(bool mutual);

  // In place of all the rest.
  void take(const ShrinkStep& step);

  // Tells the watchdog that the step advances.
  void note_progress() const;

  // Records the outcome. `panels` is how many times each rank's `panel_items` passed through its ring.
  void finish(i32 panels = 0);

 private:
  bool drive(FunctionRef<Turn()> attempt, bool at_gate = false);
  void sleep(bool at_gate);
  void look_for_interrupt();
  void withdraw();
  bool await_headers(u64 step);
  bool await_peers(ItemHandler has_arrived);
  void raise(int peer, u64& word, u64 value);
  void raise_held();
  void wake_signalled();
  bool await_served(u64 step);
  void end_errands() const;
  [[nodiscard]] Duty duty_in(const RingWork& work) const;
  [[nodiscard]] u64 offset_of(int peer, const void* place) const;
  [[nodiscard]] std::byte* put(int peer, const void* place, i64 bytes) const;

  const Self& self_;
  const Waiting& waiting_;
  Standing standing_;
  Outcome outcome_;
  StepKind kind_;
  bool exposes_;
  i64 began_;
  bool may_write_banks_ = false;
  bool said_served_ = false;
  std::bitset<kMaxRanks> signalled_;

  struct Held {
    u64* word;
    i32 peer;
    i32 item;
  };
  std::array<Held, 4 * kBatchItems> held_;
  std::size_t held_count_ = 0;
};

}  // namespace ferry::cpu
