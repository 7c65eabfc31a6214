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
      opcode_(header.signature.opcode),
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
  may_write_banks_ = header.has_usable_plan();
  return step_state_.credit == 0 || await_peers([&](i32 peer) {
           const BankState bank = bank_state(step_state_, comm_.window(), peer, comm_.reaches(peer));
           may_write_banks_ &= bank != BankState::kNeverFree;
           return bank != BankState::kInUse;
         });
}

void StepContext::publish(const Header& header) {
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (!comm_.reaches(peer)) continue;
    Header& copy = comm_.window_of(peer).header(number(), comm_.rank);
    channel(peer).put_with_signal(&copy, &header, offsetof(Header, step), copy.step, number());
  }
  wake_local_peers();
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
      comm_.window().head().wait_nanoseconds[peer] +=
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
    wake_local_peers();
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

void StepContext::wake_local_peers() {
  if (signalled_.none()) return;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (signalled_[peer] && peer != comm_.rank) ring_doorbell(comm_.window_of(peer).head().doorbell);
  }
  signalled_.reset();
}

void StepContext::sleep(bool for_ready) {
  constexpr std::chrono::microseconds kReadySlice{100};
  store_release(comm_.control_block->waiting_opcode, opcode_);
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
  gateway_args.begin(step_state_, work.node_sums, work.ring, work.format);
  for (int rank = 0; rank < comm_.ranks; ++rank) gateway_args.note(rank, headers()[rank]);
  return gateway_args;
}

void StepContext::drive_rings(const RingWork& work, const RowMath& math) {
  std::optional<Gateway> gateway;
  if (net() != nullptr) gateway.emplace(*net(), comm_.layout, gateway_args_in(work), math);
  bool forward_requests_ended = !gateway;
  i32 next_own = 0;
  i32 next_peer = 0;
  drive([&] {
    const bool own_advanced = advance(next_own, work.own_items, work.own);
    raise_held();
    const bool peer_advanced = advance(next_peer, work.peer_items, work.peer);
    raise_held();
    // A combine's last forward request leaves before its sum is made, and another step's with its last item.
    if (!forward_requests_ended && work.send_forward_requests() &&
        (work.node_sums.wanted || next_own == work.own_items)) {
      end_forward_requests();
      forward_requests_ended = true;
    }
    const PollResult forwarding = gateway ? gateway->poll(signalled_) : PollResult::kDone;
    if (next_own == work.own_items && next_peer == work.peer_items && forward_requests_ended &&
        forwarding == PollResult::kDone)
      return PollResult::kDone;
    return own_advanced || peer_advanced || forwarding == PollResult::kAdvanced ? PollResult::kAdvanced
                                                                                : PollResult::kBlocked;
  });
}

void StepContext::release_exposed(bool mutual) {
  const auto exposes = [&](int peer) { return headers()[peer].exposure.exposed(); };
  const Release release{exposes_, mutual};
  if (!fine() || step_state_.part.phase != Phase::kWhole || !release.is_needed()) return;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (exposes(peer))
      channel(peer).signal(comm_.window_of(peer).head().done[comm_.rank], step_state_.done_mark());
  }
  // Pairs with the fence in `revoke_exposed`: a rank that has read an overwritten row sees the revocation.
  std::atomic_thread_fence(std::memory_order_acquire);
  bool revoked = false;
  drive_through(comm_.ranks, [&](i32 peer) {
    const u64 mark = load_acquire(comm_.window().head().done[peer]);
    revoked |= mark == step_state_.revoked_mark();
    return revoked || mark >= release.awaited_mark(step_state_, exposes(peer));
  });
  if (revoked) outcome_ = Outcome::kAborted;
}

void StepContext::revoke() {
  for (int peer = 0; peer < comm_.ranks && (exposes_ || step_state_.shares_second_bank); ++peer) {
    if (comm_.reaches(peer)) revoke_exposed(comm_, step_state_, channel(peer));
  }
}

void StepContext::note_progress() const {
  u32& items = comm_.control_block->items[comm_.rank];
  store_release(items, items + 1);
}

void StepContext::take(const ShrinkStep& step, FunctionRef<void(i32)> forget) {
  const Shrinking shrinking(step, step_state_);
  if (step.stage == ShrinkStage::kReport) shrinking.report({});
  if (!shrinking.waits()) return;
  const Window own = comm_.window();
  const bool came = await_peers([&](i32 peer) {
    return shrinking.needs_no_more(peer, own) ||
           shrinking.try_to_leave_out(peer, own, is_remote(peer), forget);
  });
  shrinking.end(!came);
  if (came) store_release(comm_.control_block->waiting_in, 0);
}

void StepContext::finish(i32 panels) {
  if (step_state_.serves_peers(outcome_)) send_end_of_step();
  if (step_state_.frees_bank(outcome_)) await_end_of_step(number());
  const Commit commit{comm_, step_state_, outcome_};
  i32 most_items = 0;
  for (int peer = 0; peer < comm_.ranks; ++peer) {
    if (fine() && panels > 0) most_items = max(most_items, headers()[peer].panel_items);
    commit.keep_header(peer);
    if (comm_.reaches(peer)) commit.signal(channel(peer), exposes_);
  }
  commit.end_sending();
  wake_local_peers();
  if (net() != nullptr) net()->endpoint->flush();
  step_state_.log(*comm_.control_block, opcode_, outcome_, began_, nanoseconds_now());
  commit.record(headers()[comm_.rank], static_cast<u64>(most_items) * panels);
  commit.report(true);
}

// A batch's signals leave together, so they share one fence, and each line of them changes cores once.
void StepContext::signal(int peer, u64& word, i32 item) {
  if (is_remote(peer)) return channel(peer).signal(word, sequence_value(step_state_.epoch, item));
  if (held_count_ == held_.size()) raise_held();
  held_[held_count_++] = {&word, peer, item};
}

void StepContext::raise_held() {
  if (held_count_ == 0) return;
  fence_non_temporal_stores();
  for (const Held& held : std::span(held_.data(), std::exchange(held_count_, 0)))
    channel(held.peer).signal(*held.word, sequence_value(step_state_.epoch, held.item));
}

}  // namespace ferry::cpu
