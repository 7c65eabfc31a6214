#include "backends/cpu/meeting.h"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "backends/cpu/lines.h"
#include "core/doorbell.h"
#include "core/patience.h"

namespace ferry::cpu {
namespace {

// About what a sleep and a wake-up cost together.
constexpr double kSpinSeconds = 50e-6;

// Handles the next batch of items, and is true if there was any that did not have to wait.
bool advance(i32& next, i32 items, ItemHandler handle) {
  const i32 first = next;
  while (next < lesser(items, first + kBatchItems) && handle(next)) ++next;
  return next != first;
}

}  // namespace

Meeting::Meeting(const Self& self, const Waiting& waiting, const Header& header, Part part)
    : self_(self),
      waiting_(waiting),
      standing_(Standing::at_start(self.progress(), part)),
      outcome_(standing_.outcome),
      kind_(header.signature.kind),
      exposes_(header.exposure.exposed()),
      began_(nanoseconds_now()) {}

bool Meeting::await_turn() {
  return fine() &&
         (standing_.follows_agreement || (await_headers(number() - 1) && await_served(number() - 1)));
}

// Rows that this rank does not wait for may still be on their way from one node, and must not land on those
// that another sends once this rank has said that the bank is free.
bool Meeting::await_served(u64 step) {
  if (span() == nullptr) return true;
  return drive([&] {
    const auto has_served = [&](int peer) { return span()->served_by(peer) >= step; };
    return std::ranges::all_of(span()->remote, has_served) ? Turn::kDone : Turn::kBlocked;
  });
}

// Nobody waits for a slot in the last lap, so that word is not worth a parcel.
void Meeting::give_back(int home, const Ring& ring, i32 item, i32 panels) {
  if (is_remote(home) && item + ring.slots >= headers()[home].panel_items * panels) return;
  signal(home, self_.window_of(home).reply(self_.rank, ring.slot(item)), item);
}

void Meeting::say_served() {
  if (span() == nullptr || !standing_.part.sends() || std::exchange(said_served_, true)) return;
  for (const int peer : span()->remote) {
    if (self_.reaches(peer)) span()->port->parcel_for(peer).add(Record::kServed, number());
  }
}

u64 Meeting::offset_of(int peer, const void* place) const { return self_.window_of(peer).offset_of(place); }

std::byte* Meeting::put(int peer, const void* place, i64 bytes) const {
  return span()->port->parcel_for(peer, bytes).add_bytes(Record::kPut, offset_of(peer, place), bytes);
}

void Meeting::relay(int peer, const void* part, i64 bytes) const {
  const u64 offset = static_cast<const std::byte*>(part) - self_.window().ring();
  Parcel& parcel = span()->port->parcel_for(span()->gateway_to(peer), bytes);
  std::memcpy(parcel.add_bytes(Record::kRelay, offset, bytes), part, bytes);
}

void Meeting::send_errand(const Errand& errand) const {
  span()->port->parcel_for(span()->gateway_to(errand.rank)).add(errand);
}

void Meeting::end_errands() const {
  for (const int peer : span()->remote) {
    if (span()->gateway_to(peer) == peer) span()->port->parcel_for(peer).add(Errand{});
  }
}

bool Meeting::await_bank(const Header& header) {
  if (!await_turn()) return false;
  may_write_banks_ = header.has_usable_route();
  return standing_.credit == 0 || await_peers([&](i32 peer) {
           // A rank that was left out may still give a credit, which then takes the place of its stand-in's.
           if (!self_.reaches(peer)) return true;
           // A peer gives its credit before it sends its header, so they are read in the other order.
           const bool joined = load_acquire(headers()[peer].step) >= number();
           if (load_acquire(self_.window().head().credits[standing_.bank()][peer]) >= standing_.credit)
             return true;
           may_write_banks_ &= !joined;
           return joined;
         });
}

void Meeting::publish(const Header& header) {
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (!self_.reaches(peer)) continue;
    Header& copy = self_.window_of(peer).header(number(), self_.rank);
    constexpr i64 kBytes = offsetof(Header, step);
    std::memcpy(writable(peer, reinterpret_cast<std::byte*>(&copy), kBytes), &header, kBytes);
    raise(peer, copy.step, number());
  }
  wake_signalled();
}

bool Meeting::collect() {
  if (!standing_.settled && !await_headers(number())) return false;
  for (int peer = 0; peer < self_.ranks; ++peer)
    outcome_ = greater(outcome_, judge(headers()[peer], headers()[self_.rank]));
  return fine();
}

bool Meeting::await_headers(u64 step) {
  return await_peers([&](i32 peer) { return load_acquire(self_.window().header(step, peer).step) >= step; });
}

// Keeps count of the time that each takes.
bool Meeting::await_peers(ItemHandler has_arrived) {
  std::bitset<kMaxRanks> arrived;
  std::optional<Clock::time_point> blocked_since;
  return drive([&] {
    for (int peer = 0; peer < self_.ranks; ++peer) {
      if (arrived[peer] || !has_arrived(peer)) continue;
      arrived.set(peer);
      if (!blocked_since) continue;
      self_.window().head().statistics.wait_nanoseconds[peer] +=
          std::chrono::nanoseconds(Clock::now() - *blocked_since).count();
    }
    if (std::cmp_equal(arrived.count(), self_.ranks)) return Turn::kDone;
    if (!blocked_since) blocked_since = Clock::now();
    return Turn::kBlocked;
  });
}

bool Meeting::drive(FunctionRef<Turn()> attempt, bool at_gate) {
  const std::atomic_ref doorbell(self_.window().head().doorbell);
  auto last_progress = Clock::now();
  auto last_check = last_progress;
  while (true) {
    const bool may_sleep = !waiting_.spin || seconds_since(last_progress) > kSpinSeconds;
    if (may_sleep) {
      doorbell.store(1);
      std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    const Turn turn = attempt();
    if (may_sleep && turn != Turn::kBlocked) doorbell.store(0);
    wake_signalled();
    if (span() != nullptr && turn != Turn::kDone) span()->port->flush();  // after the last, more may follow
    if (turn == Turn::kDone) return true;
    if (turn == Turn::kAdvanced) {
      last_progress = Clock::now();
      note_progress();
    } else if (!may_sleep) {
      pause_briefly();
    } else if (load_acquire(self_.board->abort_from) <= number()) {
      store_release(self_.board->waiting_in, number());
      outcome_ = Outcome::kAborted;
      return false;
    } else {
      sleep(at_gate);
      if (Clock::now() - last_check < kWaitSlice) continue;
      look_for_interrupt();
      last_check = Clock::now();
    }
  }
}

void Meeting::look_for_interrupt() {
  try {
    waiting_.while_waiting();
  } catch (...) {
    store_release(self_.window().head().is_sending, 0);
    withdraw();
    throw;
  }
}

void Meeting::sleep(bool at_gate) {
  constexpr std::chrono::microseconds kGateSlice{100};
  store_release(self_.board->waiting_kind, kind_);
  store_release(self_.board->waiting_in, number());
  store_release(self_.board->gated, at_gate ? 1 : 0);
  sleep_at_doorbell(self_.window().head().doorbell, at_gate ? kGateSlice : kWaitSlice);
}

bool Meeting::drive_through(i32 items, ItemHandler handle, bool at_gate) {
  i32 next = 0;
  const auto attempt = [&] {
    const bool advanced = advance(next, items, handle);
    return next == items ? Turn::kDone : advanced ? Turn::kAdvanced : Turn::kBlocked;
  };
  return drive(attempt, at_gate);
}

Duty Meeting::duty_in(const RingWork& work) const {
  Duty duty{};
  duty.begin(standing_, headers()[self_.rank], work.ring, work.format);
  for (int rank = 0; rank < self_.ranks; ++rank) duty.note(rank, headers()[rank]);
  return duty;
}

void Meeting::drive_rings(const RingWork& work, const RowMath& math) {
  std::optional<Gateway> gateway;
  if (span() != nullptr) gateway.emplace(*span(), self_.layout, duty_in(work), math);
  bool errands_ended = !gateway;
  i32 next_home = 0;
  i32 next_expert = 0;
  drive([&] {
    const bool home_advanced = advance(next_home, work.home_items, work.home);
    raise_held();
    const bool expert_advanced = advance(next_expert, work.expert_items, work.expert);
    raise_held();
    // A combine's last errand leaves before its sum is made, and another step's with its last item.
    if (!errands_ended && work.send_errands() &&
        (kind_ == StepKind::kCombine || next_home == work.home_items)) {
      end_errands();
      errands_ended = true;
    }
    const Turn duty = gateway ? gateway->take_turn(signalled_) : Turn::kDone;
    if (next_home == work.home_items && next_expert == work.expert_items && errands_ended &&
        duty == Turn::kDone)
      return Turn::kDone;
    return home_advanced || expert_advanced || duty == Turn::kAdvanced ? Turn::kAdvanced : Turn::kBlocked;
  });
}

void Meeting::release_exposed(bool mutual) {
  const auto exposes = [&](int peer) { return headers()[peer].exposure.exposed(); };
  if (!fine() || standing_.part.phase != Phase::kWhole || (mutual && !exposes_)) return;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (exposes(peer)) raise(peer, self_.window_of(peer).head().done[self_.rank], standing_.done_mark());
  }
  // Pairs with the fence in `withdraw`: a rank that has read an overwritten row sees the withdrawal.
  std::atomic_thread_fence(std::memory_order_acquire);
  bool withdrawn = false;
  drive_through(self_.ranks, [&](i32 peer) {
    const u64 mark = load_acquire(self_.window().head().done[peer]);
    withdrawn |= mark == standing_.withdrawal_mark();
    return withdrawn || !exposes_ || (mutual && !exposes(peer)) || mark >= standing_.done_mark();
  });
  if (withdrawn) outcome_ = Outcome::kAborted;
}

// The caller gets its exposed tensor back while peers may still be reading it, so their steps must fail.
void Meeting::withdraw() {
  for (int peer = 0; peer < self_.ranks && exposes_; ++peer) {
    if (self_.reaches(peer))
      raise(peer, self_.window_of(peer).head().done[self_.rank], standing_.withdrawal_mark());
  }
  std::atomic_thread_fence(std::memory_order_release);
}

void Meeting::note_progress() const {
  u32& items = self_.board->items[self_.rank];
  store_release(items, items + 1);
}

void Meeting::take(const ShrinkStep& step) {
  const Shrinking shrinking(step, standing_);
  if (step.stage == ShrinkStage::kReport) shrinking.report({});
  if (!shrinking.waits()) return;
  const Window own = self_.window();
  const bool came = await_peers([&](i32 peer) {
    return shrinking.needs_no_more(peer, own) || shrinking.try_to_leave_out(peer, own, is_remote(peer));
  });
  shrinking.end(!came);
  if (came) store_release(self_.board->waiting_in, 0);
}

void Meeting::finish(i32 panels) {
  Board& board = *self_.board;
  if (standing_.serves_peers(outcome_)) say_served();
  if (standing_.frees_bank(outcome_)) await_served(number());
  i32 most_items = 0;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (fine() && panels > 0) most_items = greater(most_items, headers()[peer].panel_items);
    if (is_agreed_failure(outcome_)) board.headers[peer] = headers()[peer];
    if (standing_.keeps_headers(outcome_))
      self_.window().head().kept_headers[standing_.part.hook][peer] = headers()[peer];
    if (standing_.gives_credit(outcome_) && self_.reaches(peer)) {
      raise(peer, self_.window_of(peer).head().credits[standing_.bank()][self_.rank], standing_.message);
    }
    if (self_.shrinks && standing_.serves_peers(outcome_) && self_.reaches(peer) && !is_remote(peer))
      raise(peer, self_.window_of(peer).head().served[self_.rank], number());
  }
  if (self_.shrinks && standing_.part.sends()) store_release(self_.window().head().is_sending, 0);
  if (outcome_ == Outcome::kAborted) withdraw();
  wake_signalled();
  if (span() != nullptr) span()->port->flush();
  standing_.log(board, kind_, outcome_, began_, nanoseconds_now());
  standing_.record(self_.progress(), outcome_, headers()[self_.rank], static_cast<u64>(most_items) * panels);
  if (standing_.serves_peers(outcome_)) store_release(board.finished, number());
  if (outcome_ != Outcome::kAborted) {
    store_release(board.waiting_in, 0);
    store_release(board.gated, 0);
  }
  if (is_failure(outcome_)) store_release(board.failure, self_.progress().halted);
}

void Meeting::raise(int peer, u64& word, u64 value) {
  if (is_remote(peer))
    return span()->port->parcel_for(peer).add(Record::kSignal, offset_of(peer, &word), value);
  store_release(word, value);
  if (peer != self_.rank) signalled_.set(peer);
}

// A batch's signals leave together, so they share one fence, and each line of them changes cores once.
void Meeting::signal(int peer, u64& word, i32 item) {
  if (is_remote(peer)) return raise(peer, word, stamp(standing_.epoch, item));
  if (held_count_ == held_.size()) raise_held();
  held_[held_count_++] = {&word, peer, item};
}

void Meeting::raise_held() {
  if (held_count_ == 0) return;
  finish_streamed_stores();
  for (const Held& held : std::span(held_.data(), std::exchange(held_count_, 0)))
    raise(held.peer, *held.word, stamp(standing_.epoch, held.item));
}

void Meeting::wake_signalled() {
  if (signalled_.none()) return;
  for (int peer = 0; peer < self_.ranks; ++peer) {
    if (signalled_[peer] && peer != self_.rank) ring_doorbell(self_.window_of(peer).head().doorbell);
  }
  signalled_.reset();
}

}  // namespace ferry::cpu
