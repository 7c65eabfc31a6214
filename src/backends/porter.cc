#include "backends/porter.h"

#include "core/atomic.h"
#include "core/threads.h"

namespace ferry {

Porter::Porter(const Span& span, const WindowLayout& layout, Outbox& outbox, const Board& own,
               double timeout_seconds)
    : span_(span),
      layout_(layout),
      outbox_(outbox),
      math_(cpu::RowMath::choose()),
      direct_(span.dock == nullptr
                  ? nullptr
                  : std::make_unique<DirectRows>(span, layout, outbox, own, timeout_seconds)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Porter::catch_up() {
  const cpu::IeeeArithmetic arithmetic;
  while (take_turn()) {
  }
}

// A kernel cannot wake a thread, so this one polls: more slowly the longer that nothing has come.
void Porter::run(const std::stop_token& stop) {
  constexpr std::chrono::microseconds kEager{1000};
  constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::microseconds{500};
  become_background_thread("ferry-porter");
  const cpu::IeeeArithmetic arithmetic;
  for (auto last_work = Clock::now(); !stop.stop_requested();) {
    if (take_turn()) {
      last_work = Clock::now();
    } else if (const std::chrono::nanoseconds idle = Clock::now() - last_work; idle < kEager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(idle / 16, kLongestSleep));
    }
  }
}

bool Porter::take_turn() {
  const std::lock_guard lock(mutex_);
  const u64 first = letters_read_;
  while (letters_read_ - first < Outbox::kLetters) {
    const Letter& letter = outbox_.letters[letters_read_ % Outbox::kLetters];
    if (load_acquire(letter.posted) != letters_read_ + 1) break;
    if (letter.num_orders == Letter::kHoldsDuty)
      gateway_.emplace(span_, layout_, *reinterpret_cast<const Duty*>(&letter.content), math_, direct_.get());
    for (i32 number = 0; number < letter.num_orders; ++number) send(letter.orders[number]);
    ++letters_read_;
    if (!direct_) store_release(outbox_.taken, letters_read_);
  }
  std::bitset<kMaxRanks> invited;  // kernels need no waking
  const Turn turn = gateway_ ? gateway_->take_turn(invited) : Turn::kBlocked;
  span_.port->flush();
  const u64 gone = direct_ ? direct_->letters_gone(letters_read_) : letters_read_;
  const bool any_gone = gone != outbox_.handed_over;
  if (any_gone) {
    store_release(outbox_.taken, gone);
    store_release(outbox_.handed_over, gone);
  }
  if (gateway_ && turn == Turn::kDone) {
    store_release(outbox_.duty_done, gateway_->step());
    gateway_.reset();
  }
  return letters_read_ != first || any_gone || turn != Turn::kBlocked;
}

void Porter::send(const Order& order) {
  if (order.in_dock) return direct_->send(order);
  Parcel& parcel = span_.port->parcel_for(order.peer, order.bytes);
  if (order.kind == Record::kPut || order.kind == Record::kRelay) {
    std::memcpy(parcel.add_bytes(order.kind, order.value, order.bytes), outbox_.start() + order.word,
                order.bytes);
  } else if (order.kind == Record::kErrand) {
    parcel.add(unpacked(order.value, static_cast<u32>(order.word)));
  } else if (order.kind == Record::kSignal) {
    parcel.add(order.kind, order.value, order.word);
  } else {
    parcel.add(order.kind, order.value);
  }
}

}  // namespace ferry
