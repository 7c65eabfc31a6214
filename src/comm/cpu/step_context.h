#pragma once

#include <array>
#include <bitset>

#include "comm/shrink_step.h"
#include "comm/step_rules.h"
#include "core/atomic.h"
#include "core/function_ref.h"
#include "ferry/group.h"
#include "transport/channel.h"
#include "transport/net/gateway.h"

namespace ferry::cpu {

struct Waiting {
  bool spin = false;  // worth it only if every rank has a core
  InterruptCheck while_waiting;
  const NetContext* net = nullptr;
};

// Handles the item given and returns true, or returns false if it would have to wait.
using ItemHandler = FunctionRef<bool(i32)>;

// This rank's part in one step: its header, its signals, its waits and its ending.
class StepContext {
 public:
  StepContext(const DeviceComm& comm, const Waiting& waiting, const Header& header, Part part = {});

  [[nodiscard]] Outcome outcome() const { return outcome_; }
  [[nodiscard]] bool fine() const { return outcome_ == Outcome::kFine; }
  [[nodiscard]] const StepState& step_state() const { return step_state_; }
  [[nodiscard]] u64 number() const { return step_state_.number; }
  [[nodiscard]] const Header* headers() const { return comm_.window().headers(step_state_); }
  [[nodiscard]] Bank bank_of(int peer) const { return comm_.window_of(peer).bank(step_state_.bank()); }
  [[nodiscard]] bool may_write_banks() const { return may_write_banks_; }
  void set_outcome(Outcome outcome) { outcome_ = outcome; }

  [[nodiscard]] const NetContext* net() const { return waiting_.net; }
  [[nodiscard]] bool is_remote(int peer) const { return net() != nullptr && net()->is_remote(peer); }
  [[nodiscard]] Channel channel(int peer) const {
    return {comm_, peer, is_remote(peer) ? net() : nullptr, signalled_};
  }

  // Sends a part of this rank's ring to its forwarding buffer on the node of a remote `peer`.
  void forward(int peer, const void* part, i64 bytes) const;

  // To the gateway on the node of the forward request's rank.
  void send_forward_request(const ForwardRequest& forward_request) const;

  // Tells remote peers that this step has nothing more for them.
  void send_end_of_step();

  // Waits until peers have no more use for the places that this step's header and its payload go to.
  bool await_turn();

  // Also waits until every peer has emptied the bank, or has shown that this step cannot succeed.
  bool await_bank(const Header& header);

  void publish(const Header& header);

  // Waits for all headers, and is true if they agree with this rank's.
  bool collect();

  template <class Step, class View>
  bool collect_peers(const Step& step, View* peers) {
    if (!collect()) return false;
    for (int peer = 0; peer < comm_.ranks; ++peer) peers[peer] = view_of(step, peer, headers()[peer]);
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
    return load_acquire(word) >= sequence_value(step_state_.epoch, item);
  }

  [[nodiscard]] bool is_invited(int home, const Ring& ring, i32 item) const {
    const i32 slot = ring.slot(item);
    return reached(is_remote(home) ? net()->forward_buffers[home].head().invited[slot]
                                   : comm_.window().invite(home, slot),
                   item);
  }

  // Says that this rank has read an item from the ring of `home`.
  void give_back(int home, const Ring& ring, i32 item, i32 panels);

  // For a bank's slot. Pairs with `is_raised`.
  void raise_flag(int peer, u64& flag) const { channel(peer).signal(flag, number()); }
  [[nodiscard]] bool is_raised(const u64& flag) const { return load_acquire(flag) >= number(); }

  // Handles items in order, sleeping while it is blocked. False if the step was aborted. No peer wakes a wait
  // `for_ready`, so that one looks again soon.
  bool drive_through(i32 items, ItemHandler handle, bool for_ready = false);

  // What a step through the rings does, side by side, so that waiting in one part never holds up another.
  struct RingWork {
    const Ring& ring;
    RowFormat format;
    i32 own_items;
    ItemHandler own;
    i32 peer_items;
    ItemHandler peer;
    FunctionRef<bool()> send_forward_requests;  // those that `own` does not; true when all have left
    NodeSums node_sums = {};
  };

  // Is also the gateway of remote homes.
  void drive_rings(const RingWork& work, const RowMath& math);

  // See `Release`.
  void release_exposed(bool mutual);

  // In place of all the rest.
  void take(const ShrinkStep& step, FunctionRef<void(i32)> forget);

  // Tells the watchdog that the step advances.
  void note_progress() const;

  // Records the outcome. `panels` is how many times each rank's `panel_items` passed through its ring.
  void finish(i32 panels = 0);

 private:
  bool drive(FunctionRef<PollResult()> attempt, bool for_ready = false);
  void wake_local_peers();
  void sleep(bool for_ready);
  void look_for_interrupt();
  void revoke();
  bool await_headers(u64 step);
  bool await_peers(ItemHandler has_arrived);
  void raise_held();
  bool await_end_of_step(u64 step);
  void end_forward_requests() const;
  [[nodiscard]] GatewayArgs gateway_args_in(const RingWork& work) const;

  const DeviceComm& comm_;
  const Waiting& waiting_;
  StepState step_state_;
  Outcome outcome_;
  Opcode opcode_;
  bool exposes_;
  i64 began_;
  bool may_write_banks_ = false;
  bool sent_end_of_step_ = false;
  mutable std::bitset<kMaxRanks> signalled_;  // and not woken yet

  struct Held {
    u64* word;
    i32 peer;
    i32 item;
  };
  std::array<Held, 4 * kBatchItems> held_;
  std::size_t held_count_ = 0;
};

}  // namespace ferry::cpu
