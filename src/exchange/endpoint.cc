#include "exchange/endpoint.h"

#include "core/atomic.h"
#include "exchange/arguments.h"
#include "exchange/diagnosis.h"
#include "exchange/joining.h"

namespace ferry {
namespace {

u64 next_identity() {
  static std::atomic<u64> exchanges{0};
  return ++exchanges;
}

}  // namespace

Endpoint::Endpoint(const Group& group, const ExchangeOptions& options)
    : interrupt_check_(options.interrupt_check),
      member_(join(group, options, [this] { check_for_interrupt(); })),
      watchdog_(std::make_unique<Watchdog>(member_)),
      hooks_(*member_.backend, member_.self),
      device_(options.device),
      identity_(next_identity()),
      num_experts_(static_cast<i32>(options.num_experts)),
      num_seats_(count_of(*seats())),
      own_seats_(static_cast<i32>(seats()->experts[self().rank].size())),
      masks_lost_ranks_(options.auto_mask) {
  call_name_ = "Exchange";
  await_return_of(member_.awaited);
}

Endpoint::~Endpoint() {
  mark_gone(board(), Presence::kClosed);
  member_.nudge();
}

void Endpoint::record(const CallFacts& facts, FunctionRef<void()> work) {
  call_name_ = facts.name;
  record_call(board(), facts, work);
}

void Endpoint::call(const Launch& launch, FunctionRef<void()> body) {
  backend().call(launch, [&] {
    if (!backend().capturing()) throw_failure(launch.stream);
    try {
      prepare(launch, [&] { hooks_.check_capture(); });
      hooks_.settle(launch);
      body();
      throw_own_failure(launch);
    } catch (...) {
      if (!told_of_halt_) ++member_.calls;
      throw;
    }
    ++member_.calls;
  });
}

void Endpoint::receive(const Hook& hook, const Launch& launch) {
  backend().call(launch, [&] {
    try {
      check_launch(launch);
      hooks_.check_hook(hook);
    } catch (const Error&) {
      rethrow_naming(std::current_exception(), self().rank, call_name_);
    }
    hooks_.receive(hook, launch, [&] {
      throw_own_failure(launch);
      // A hook raises its own call's overflow, since its caller is about to read the rows.
      if (!device_.is_cuda() && OpenHooks::comes_after(hook, load_acquire(board().agreed_hook)))
        throw_failure(launch.stream);
    });
  });
}

// A CPU call has ended by now, so it can raise its own error. An overflow still waits for the next call, as
// on a GPU, so that the caller can read how much room was needed.
void Endpoint::throw_own_failure(const Launch& launch) {
  if (!device_.is_cuda() && failure() != Outcome::kOverflowed) throw_failure(launch.stream);
}

std::shared_ptr<std::byte> Endpoint::lent_window() {
  const std::lock_guard lock(members_mutex_);
  if (!lent_window_) lent_window_ = backend().lend(member_.window.memory);
  return lent_window_;
}

std::shared_ptr<void> Endpoint::take_from_arena(i64 bytes) {
  return member_.arena->take(bytes, lent_window());
}

bool Endpoint::in_arena(const Tensor& tensor) const {
  const Extent extent = Extent::of(tensor);
  return arena().holds(extent.begin, extent.end);
}

NetworkReport Endpoint::network() const {
  const std::lock_guard lock(members_mutex_);
  const Span* span = member_.span.get();
  std::vector<int> nodes = member_.topology.nodes_by_rank();
  if (span != nullptr && !member_.on_fabric)
    return {nodes,
            member_.why_apart,
            span->nic.name,
            span->port->bytes_sent(),
            span->nic.is_rdma(),
            span->dock != nullptr,
            span->why_staged};
  for (int& node : nodes) node = lesser(node, 0);
  return {nodes};
}

Counters Endpoint::counters() {
  const auto view = [&](i64* first, i64 count) {
    Tensor tensor = Tensor::view(first, DType::kInt64, {count}, device_);
    tensor.owner = lent_window();
    return tensor;
  };
  Statistics& statistics = self().window().head().statistics;
  return {view(&statistics.expert_load[0], own_seats_), view(&statistics.wait_nanoseconds[0], self().ranks)};
}

void Endpoint::prepare(const Launch& launch, FunctionRef<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::exception_ptr original = std::current_exception();
    refuse(error.what(), launch);
    rethrow_naming(original, self().rank, call_name_);
  }
}

void Endpoint::refuse(const std::string& reason, const Launch& launch) {
  if (backend().capturing()) return;  // a capture runs no step, so no peer is waiting
  ++refusals_;
  // A host that ran ahead would overwrite reasons unread. A refusal ends once the peers have joined the step
  // before it, so after the wait they may still have the last two reasons to read.
  constexpr i64 kBetweenWaits = Board::kReasons - 2;
  if (refusals_ > Board::kReasons && refusals_ % kBetweenWaits == 0) backend().drain(launch.stream);
  const auto place = static_cast<i32>(refusals_ % Board::kReasons);
  put_text(board().reasons[place], reason);
  member_.send_reason(place);
  run(EmptyStep{self(), {.fault = Fault::kRefused, .fault_place = place}}, launch);
}

void Endpoint::run(const EmptyStep& step, const Launch& launch) const {
  if (self().shrinks) backend().run(ShrinkStep{self()}, {.stream = launch.stream});
  backend().run(step, {.stream = launch.stream});
}

const Board& Endpoint::await_count(u64 serial, const Launch& launch) {
  const auto counted = [&] { return load_acquire(board().count_serial) == serial; };
  backend().wait_for([&] { return counted() || failure() != Outcome::kFine; }, launch);
  throw_failure(launch.stream);
  return board();
}

void Endpoint::settle_hooks(void* stream) {
  if (!hooks_.need_settling()) return;
  backend().call({.stream = stream}, [&] { hooks_.settle({.stream = stream}); });
}

void Endpoint::check(void* stream) {
  settle_hooks(stream);
  backend().drain(stream);
  align_clocks(board());
  throw_failure(stream);
}

void Endpoint::place(const Seats& placement, void* stream) {
  meet_at_rest({.kind = StepKind::kPlacement, .route = checksum_of(placement)}, stream, [&] {
    if (self().shrinks) throw InvalidValue("an Exchange that shrinks keeps its placement; create another");
    check_seats(placement, num_experts_, self().ranks);
    check_same_room(placement, *seats());
    member_.seats.propose(placement);
  });
  backend().drain_window();
  member_.take_proposed_seats();
}

// Steps tell the exchange's own placement from consecutive blocks by the number of seats alone.
i32 Endpoint::seats_for(std::optional<i64> experts) const {
  if (!experts || *experts == num_experts_) return num_seats_;
  if (*experts != num_seats_) return static_cast<i32>(*experts);
  throw InvalidValue(text("num_experts is ", *experts, ", the number of seats in this Exchange's placement; ",
                          "leave it out for the ", num_experts_, " experts there, or pass another number"));
}

void Endpoint::finish_queued_calls() {
  try {
    if (!has_halted()) settle_hooks(nullptr);
    backend().drain_window();
  } catch (...) {
    // An interrupt has set the abort word, so the kernels end at once. Their memory must outlast them.
    interrupt_check_ = {};
    backend().drain_window();
    throw;
  }
  member_.await_delivery([this] { check_for_interrupt(); });
  // A rank that was masked after its last call has lost nothing.
  if (told_of_halt_ || failure() == Outcome::kFine || is_left_out()) return;
  if (!has_halted()) throw_agreed_failure();
  told_of_halt_ = true;
  std::rethrow_exception(error_for(watchdog_->halt(), false));
}

void Endpoint::give_up(const char* reason) {
  own_fault_ = own_fault_ || is_present(board());
  told_of_halt_ = true;
  watchdog_->give_up(reason);
}

// Peers may be half way through a step with this rank, so there is no going on after an interrupt.
void Endpoint::check_for_interrupt() {
  try {
    if (interrupt_check_) interrupt_check_();
  } catch (...) {
    give_up("a call was interrupted");
    throw;
  }
}

Outcome Endpoint::failure() const { return load_acquire(board().failure); }

// Every rank fails in the same step and skips all later ones until its host has thrown the error. However far
// each host had run ahead, the first call that each makes afterwards is therefore the same step.
void Endpoint::throw_failure(void* stream) {
  const Outcome outcome = failure();
  if (outcome >= Outcome::kAborted || watchdog_->halted()) {
    if (is_left_out()) return;
    throw_halt(stream);
  }
  if (outcome == Outcome::kFine) return;
  backend().drain(stream);
  throw_agreed_failure();
}

// Nothing may be queued.
void Endpoint::throw_agreed_failure() {
  const std::exception_ptr error = diagnose(member_);
  hooks_.fail(error, load_acquire(board().agreed_hook));
  store_release(board().failure, Outcome::kFine);
  backend().fill(&self().progress().halted, 0, sizeof(Outcome));
  std::rethrow_exception(error);
}

}  // namespace ferry
