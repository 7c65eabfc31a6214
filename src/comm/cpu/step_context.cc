#include "comm/cpu/step_context.h"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "core/timeouts.h"
#include "device/cpu/lines.h"
#include "transport/peer/doorbell.h"

namespace ferry::cpu {
namespace {

// About what a sleep and a wake-up cost together.
constexpr double kSpinSeconds = 50e-6;

// Handles the next batch of items, and is true if there was any that did not have to wait.
bool advance(i32& next, i32 items, ItemHandler handle) {
  const i32 first = next;
  while (next < min(items, first + kBatchItems) && handle(next)) ++next;
  return next != first;
}

}  // namespace

StepContext::StepContext(const DeviceComm& comm, const Waiting& waiting, const Header& header, Part part)
    : comm_(comm),
      waiting_(waiting),
      step_state_(StepState::at_start(comm.progress(), part)),
      outcome_(step_state_.outcome),
      kind_(header.signature.kind),
      exposes_(header.exposure.exposed()),
      began_(nanoseconds_now()) {}

bool StepContext::await_turn() {
  return fine() &&
         (step_state_.follows_agreement || (await_headers(number() - 1) && await_end_of_step(number() - 1)));
}

// Rows that this rank does not wait for may still be on their way from one node, and must not land on those
// that another sends once this rank has said that the bank is free.
bool StepContext::await_end_of_step(u64 step) {
  if (net() == nullptr) return true;
  return drive([&] {
    const auto has_served = [&](int peer) { return net()->end_of_step_from(peer) >= step; };
    return std::ranges::all_of(net()->remote, has_served) ? PollResult::kDone : PollResult::kBlocked;
  });
}

// Nobody waits for a slot in the last lap, so that word is not worth an active message.
void StepContext::give_back(int home, const Ring& ring, i32 item, i32 panels) {
  if (is_remote(home) && item + ring.slots >= headers()[home].panel_items * panels) return;
  signal(home, comm_.window_of(home).reply(comm_.rank, ring.slot(item)), item);
}

void StepContext::send_end_of_step() {
  if (net() == nullptr || !step_state_.part.sends() || std::exchange(sent_end_of_step_, true)) return;
  for (const int peer : net()->remote) {
    if (comm_.reaches(peer)) net()->endpoint->message_for(peer).add(WireOp::kEndOfStep, number());
  }
}

u64 StepContext::offset_of(int peer, const void* place) const {
  return comm_.window_of(peer).offset_of(place);
}

std::byte* StepContext::put(int peer, const void* place, i64 bytes) const {
  return net()->endpoint->message_for(peer, bytes).add_bytes(WireOp::kPut, offset_of(peer, place), bytes);
}

void StepContext::forward(int peer, const void* part, i64 bytes) const {
  const u64 offset = static_cast<const std::byte*>(part) - comm_.window().ring();
  ActiveMessage& message = net()->endpoint->message_for(net()->gateway_to(peer), bytes);
  std::memcpy(message.add_bytes(WireOp::kForward, offset, bytes), part, bytes);
}

void StepContext::send_forward_request(const ForwardRequest& forward_request) const {
  net()->endpoint->message_for(net()->gateway_to(forward_request.rank)).add(forward_request);
}

void StepContext::end_forward_requests() const {
  for (const int peer : net()->remote) {
    if (net()->gateway_to(peer) == peer) net()->endpoint->message_for(peer).add(ForwardRequest{});
  }
}

bool StepContext::await_bank(const Header& header) {
  if (!await_turn()) return false;
  may_write_banks_ = header.has_usable_route();
  return step_state_.credit == 0 || await_peers([&](i32 peer) {
           // A rank that was left out may still give a credit, which then takes the place of its stand-in's.
           if (!comm_.reaches(peer)) return true;
           // A peer gives its credit before it sends its header, so they are read in the other order.
           const bool joined = load_acquire(headers()[peer].step) >= number();
           if (load_acquire(comm_.window().head().credits[step_state_.bank()][peer]) >= step_state_.credit)
             return true;
           may_write_banks_ &= !joined;
           return joined;
         });
}

void StepContext::publish(const Header& header) {
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (!comm_.reaches(peer)) continue;
    Header& copy = comm_.window_of(peer).header(number(), comm_.rank);
    constexpr i64 kBytes = offsetof(Header, step);
    std::memcpy(writable(peer, reinterpret_cast<std::byte*>(&copy), kBytes), &header, kBytes);
    raise(peer, copy.step, number());
  }
  wake_signalled();
}

bool StepContext::collect() {
  if (!step_state_.settled && !await_headers(number())) return false;
  for (int peer = 0; peer < comm_.ranks; ++peer)
    outcome_ = max(outcome_, validate(headers()[peer], headers()[comm_.rank]));
  return fine();
}

bool StepContext::await_headers(u64 step) {
  return await_peers([&](i32 peer) { return load_acquire(comm_.window().header(step, peer).step) >= step; });
}

// Keeps count of the time that each takes.
bool StepContext::await_peers(ItemHandler has_arrived) {
  std::bitset<kMaxRanks> arrived;
  std::optional<Clock::time_point> blocked_since;
  return drive([&] {
    for (int peer = 0; peer < comm_.ranks; ++peer) {
      if (arrived[peer] || !has_arrived(peer)) continue;
      arrived.set(peer);
      if (!blocked_since) continue;
      comm_.window().head().statistics.wait_nanoseconds[peer] +=
          std::chrono::nanoseconds(Clock::now() - *blocked_since).count();
    }
    if (std::cmp_equal(arrived.count(), comm_.ranks)) return PollResult::kDone;
    if (!blocked_since) blocked_since = Clock::now();
    return PollResult::kBlocked;
  });
}

bool StepContext::drive(FunctionRef<PollResult()> attempt, bool for_ready) {
  const std::atomic_ref doorbell(comm_.window().head().doorbell);
  auto last_progress = Clock::now();
  auto last_check = last_progress;
  while (true) {
    const bool may_sleep = !waiting_.spin || seconds_since(last_progress) > kSpinSeconds;
    if (may_sleep) {
      doorbell.store(1);
      std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    const PollResult turn = attempt();
    if (may_sleep && turn != PollResult::kBlocked) doorbell.store(0);
    wake_signalled();
    if (net() != nullptr && turn != PollResult::kDone)
      net()->endpoint->flush();  // after the last, more may follow
    if (turn == PollResult::kDone) return true;
    if (turn == PollResult::kAdvanced) {
      last_progress = Clock::now();
      note_progress();
    } else if (!may_sleep) {
      pause_briefly();
    } else if (load_acquire(comm_.control_block->abort_from) <= number()) {
      store_release(comm_.control_block->waiting_in, number());
      outcome_ = Outcome::kAborted;
      return false;
    } else {
      sleep(for_ready);
      if (Clock::now() - last_check < kWaitSlice) continue;
      look_for_interrupt();
      last_check = Clock::now();
    }
  }
}

void StepContext::look_for_interrupt() {
  try {
    waiting_.while_waiting();
  } catch (...) {
    store_release(comm_.window().head().is_sending, 0);
    revoke();
    throw;
  }
}

void StepContext::sleep(bool for_ready) {
  constexpr std::chrono::microseconds kReadySlice{100};
  store_release(comm_.control_block->waiting_kind, kind_);
  store_release(comm_.control_block->waiting_in, number());
  store_release(comm_.control_block->gated, for_ready ? 1 : 0);
  sleep_at_doorbell(comm_.window().head().doorbell, for_ready ? kReadySlice : kWaitSlice);
}

bool StepContext::drive_through(i32 items, ItemHandler handle, bool for_ready) {
  i32 next = 0;
  const auto attempt = [&] {
    const bool advanced = advance(next, items, handle);
    return next == items ? PollResult::kDone : advanced ? PollResult::kAdvanced : PollResult::kBlocked;
  };
  return drive(attempt, for_ready);
}

GatewayArgs StepContext::gateway_args_in(const RingWork& work) const {
  GatewayArgs gateway_args{};
  gateway_args.begin(step_state_, headers()[comm_.rank], work.ring, work.format);
  for (int rank = 0; rank < comm_.ranks; ++rank) gateway_args.note(rank, headers()[rank]);
  return gateway_args;
}

void StepContext::drive_rings(const RingWork& work, const RowMath& math) {
  std::optional<Gateway> gateway;
  if (net() != nullptr) gateway.emplace(*net(), comm_.layout, gateway_args_in(work), math);
  bool forward_requests_ended = !gateway;
  i32 next_home = 0;
  i32 next_expert = 0;
  drive([&] {
    const bool home_advanced = advance(next_home, work.home_items, work.home);
    raise_held();
    const bool expert_advanced = advance(next_expert, work.expert_items, work.expert);
    raise_held();
    // A combine's last forward request leaves before its sum is made, and another step's with its last item.
    if (!forward_requests_ended && work.send_forward_requests() &&
        (kind_ == StepKind::kCombine || next_home == work.home_items)) {
      end_forward_requests();
      forward_requests_ended = true;
    }
    const PollResult gateway_args = gateway ? gateway->poll(signalled_) : PollResult::kDone;
    if (next_home == work.home_items && next_expert == work.expert_items && forward_requests_ended &&
        gateway_args == PollResult::kDone)
      return PollResult::kDone;
    return home_advanced || expert_advanced || gateway_args == PollResult::kAdvanced ? PollResult::kAdvanced
                                                                                     : PollResult::kBlocked;
  });
}

void StepContext::release_exposed(bool mutual) {
  const auto exposes = [&](int peer) { return headers()[peer].exposure.exposed(); };
  if (!fine() || step_state_.part.phase != Phase::kWhole || (mutual && !exposes_)) return;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (exposes(peer)) raise(peer, comm_.window_of(peer).head().done[comm_.rank], step_state_.done_mark());
  }
  // Pairs with the fence in `revoke`: a rank that has read an overwritten row sees the revocation.
  std::atomic_thread_fence(std::memory_order_acquire);
  bool revoked = false;
  drive_through(comm_.ranks, [&](i32 peer) {
    const u64 mark = load_acquire(comm_.window().head().done[peer]);
    revoked |= mark == step_state_.revoked_mark();
    return revoked || !exposes_ || (mutual && !exposes(peer)) || mark >= step_state_.done_mark();
  });
  if (revoked) outcome_ = Outcome::kAborted;
}

// The caller gets its exposed tensor back while peers may still be reading it, so their steps must fail.
void StepContext::revoke() {
  for (int peer = 0; peer < comm_.ranks && exposes_; ++peer) {
    if (comm_.reaches(peer))
      raise(peer, comm_.window_of(peer).head().done[comm_.rank], step_state_.revoked_mark());
  }
  std::atomic_thread_fence(std::memory_order_release);
}

void StepContext::note_progress() const {
  u32& items = comm_.control_block->items[comm_.rank];
  store_release(items, items + 1);
}

void StepContext::take(const ShrinkStep& step) {
  const Shrinking shrinking(step, step_state_);
  if (step.stage == ShrinkStage::kReport) shrinking.report({});
  if (!shrinking.waits()) return;
  const Window own = comm_.window();
  const bool came = await_peers([&](i32 peer) {
    return shrinking.needs_no_more(peer, own) || shrinking.try_to_leave_out(peer, own, is_remote(peer));
  });
  shrinking.end(!came);
  if (came) store_release(comm_.control_block->waiting_in, 0);
}

void StepContext::finish(i32 panels) {
  ControlBlock& control_block = *comm_.control_block;
  if (step_state_.serves_peers(outcome_)) send_end_of_step();
  if (step_state_.frees_bank(outcome_)) await_end_of_step(number());
  i32 most_items = 0;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (fine() && panels > 0) most_items = max(most_items, headers()[peer].panel_items);
    if (is_agreed_failure(outcome_)) control_block.headers[peer] = headers()[peer];
    if (step_state_.keeps_headers(outcome_))
      comm_.window().head().kept_headers[step_state_.part.hook][peer] = headers()[peer];
    if (step_state_.gives_credit(outcome_) && comm_.reaches(peer)) {
      raise(peer, comm_.window_of(peer).head().credits[step_state_.bank()][comm_.rank], step_state_.message);
    }
    if (comm_.shrinks && step_state_.serves_peers(outcome_) && comm_.reaches(peer) && !is_remote(peer))
      raise(peer, comm_.window_of(peer).head().end_of_step[comm_.rank], number());
  }
  if (comm_.shrinks && step_state_.part.sends()) store_release(comm_.window().head().is_sending, 0);
  if (outcome_ == Outcome::kAborted) revoke();
  wake_signalled();
  if (net() != nullptr) net()->endpoint->flush();
  step_state_.log(control_block, kind_, outcome_, began_, nanoseconds_now());
  step_state_.record(comm_.progress(), outcome_, headers()[comm_.rank],
                     static_cast<u64>(most_items) * panels);
  if (step_state_.serves_peers(outcome_)) store_release(control_block.finished, number());
  if (outcome_ != Outcome::kAborted) {
    store_release(control_block.waiting_in, 0);
    store_release(control_block.gated, 0);
  }
  if (is_failure(outcome_)) store_release(control_block.failure, comm_.progress().halted);
}

void StepContext::raise(int peer, u64& word, u64 value) {
  if (is_remote(peer))
    return net()->endpoint->message_for(peer).add(WireOp::kSignal, offset_of(peer, &word), value);
  store_release(word, value);
  if (peer != comm_.rank) signalled_.set(peer);
}

// A batch's signals leave together, so they share one fence, and each line of them changes cores once.
void StepContext::signal(int peer, u64& word, i32 item) {
  if (is_remote(peer)) return raise(peer, word, sequence_value(step_state_.epoch, item));
  if (held_count_ == held_.size()) raise_held();
  held_[held_count_++] = {&word, peer, item};
}

void StepContext::raise_held() {
  if (held_count_ == 0) return;
  fence_non_temporal_stores();
  for (const Held& held : std::span(held_.data(), std::exchange(held_count_, 0)))
    raise(held.peer, *held.word, sequence_value(step_state_.epoch, held.item));
}

void StepContext::wake_signalled() {
  if (signalled_.none()) return;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (signalled_[peer] && peer != comm_.rank) ring_doorbell(comm_.window_of(peer).head().doorbell);
  }
  signalled_.reset();
}

}  // namespace ferry::cpu
