#include "comm/communicator.h"

#include "comm/checks.h"
#include "comm/diagnosis.h"
#include "comm/membership/join.h"
#include "core/atomic.h"

namespace ferry {

Communicator::Communicator(const Group& group, const CommOptions& options, Operation& operation)
    : interrupt_check_(options.interrupt_check),
      member_(join(group, options, operation, while_waiting_)),
      watchdog_(std::make_unique<Watchdog>(member_)),
      hooks_(operation, *member_.backend, member_.comm),
      device_(options.device),
      masks_lost_ranks_(options.auto_mask) {
  await_return_of(member_.awaited);
}

Communicator::~Communicator() {
  mark_gone(control_block(), PeerState::kClosed);
  member_.notify_peers();
}

void Communicator::record(const CallFacts& facts, FunctionRef<void()> work) {
  call_name_ = facts.name;
  record_call(control_block(), facts, work);
}

void Communicator::call(const Launch& launch, FunctionRef<void()> body) {
  require_awake();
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

void Communicator::receive(const Hook& hook, const Launch& launch) {
  backend().call(launch, [&] {
    check_alone([&] {
      check_launch(launch);
      hooks_.check_hook(hook);
    });
    hooks_.receive(hook, launch, [&] {
      throw_own_failure(launch);
      // A hook raises its own call's overflow, since its caller is about to read the rows.
      if (!device_.is_cuda() && OpenHooks::comes_after(hook, load_acquire(control_block().agreed_hook)))
        throw_failure(launch.stream);
    });
  });
}

// A CPU call has ended by now, so it can raise its own error. An overflow still waits for the next call, as
// on a GPU, so that the caller can read how much room was needed.
void Communicator::throw_own_failure(const Launch& launch) {
  if (!device_.is_cuda() && failure() != Outcome::kOverflowed) throw_failure(launch.stream);
}

std::shared_ptr<std::byte> Communicator::retained_window() {
  const std::lock_guard lock(members_mutex_);
  if (!retained_window_) retained_window_ = backend().retain(member_.window.memory);
  return retained_window_;
}

std::shared_ptr<void> Communicator::take_from_arena(i64 bytes) {
  check_awake();
  return member_.arena->take(bytes, retained_window());
}

bool Communicator::in_arena(const Tensor& tensor) const {
  const Extent extent = Extent::of(tensor);
  return arena().holds(extent.begin, extent.end);
}

NetworkReport Communicator::network() const {
  const std::lock_guard lock(members_mutex_);
  const NetContext* net = member_.net.get();
  std::vector<int> nodes = member_.topology.nodes_by_rank();
  if (net != nullptr && !member_.on_fabric)
    return {nodes,
            member_.why_apart,
            net->nic.name,
            net->endpoint->bytes_sent(),
            net->nic.is_rdma(),
            net->send_region != nullptr,
            net->why_staged,
            net->nic.gbps};
  for (int& node : nodes) node = min(node, 0);
  return {nodes};
}

double Communicator::ping(int peer) const {
  const int rank = member_.comm.rank;
  if (!member_.net || std::ranges::count(member_.net->remote, peer) == 0) {
    throw InvalidValue(error_text(rank, "ping", "peer is ", peer,
                                  "; name a member on another node, as network.nodes shows them"),
                       {rank});
  }
  if (const std::optional<double> seconds = member_.net->endpoint->ping(peer)) return *seconds;
  throw PeerTimeout(error_text(rank, "ping", "rank ", peer, " did not answer through ", member_.net->nic.name,
                               "; `ferry status` shows whether it is stopped or gone"),
                    {peer});
}

Tensor Communicator::view_of_window(void* data, DType dtype, std::initializer_list<i64> shape) {
  Tensor tensor = Tensor::view(data, dtype, shape, device_);
  tensor.owner = retained_window();
  return tensor;
}

// As `prepare`, for a call that no peer is waiting in.
void Communicator::check_alone(FunctionRef<void()> checks) const {
  try {
    checks();
  } catch (const Error&) {
    rethrow_naming(std::current_exception(), comm().rank, call_name_);
  }
}

void Communicator::prepare(const Launch& launch, FunctionRef<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::exception_ptr original = std::current_exception();
    refuse(error.what(), launch);
    rethrow_naming(original, comm().rank, call_name_);
  }
}

void Communicator::refuse(const std::string& reason, const Launch& launch) {
  if (backend().capturing()) return;  // a capture runs no step, so no peer is waiting
  ++refusals_;
  // A host that ran ahead would overwrite reasons unread. A refusal ends once the peers have joined the step
  // before it, so after the wait they may still have the last two reasons to read.
  constexpr i64 kBetweenWaits = ControlBlock::kReasons - 2;
  if (refusals_ > ControlBlock::kReasons && refusals_ % kBetweenWaits == 0) backend().drain(launch.stream);
  const auto place = static_cast<i32>(refusals_ % ControlBlock::kReasons);
  put_text(control_block().reasons[place], reason);
  member_.send_reason(place);
  run(BarrierStep{comm(), {.fault = Fault::kRefused, .fault_place = place}}, launch);
}

void Communicator::run(const BarrierStep& step, const Launch& launch) const {
  if (comm().shrinks) member_.operation->run_shrink(ShrinkStep{comm()}, {.stream = launch.stream});
  backend().run(step, {.stream = launch.stream});
}

void Communicator::wait_for(FunctionRef<bool()> ready, const Launch& launch) {
  backend().wait_for([&] { return ready() || failure() != Outcome::kFine; }, launch);
  throw_failure(launch.stream);
}

void Communicator::settle_hooks(void* stream) {
  if (!hooks_.need_settling()) return;
  backend().call({.stream = stream}, [&] { hooks_.settle({.stream = stream}); });
}

void Communicator::check(void* stream) {
  settle_hooks(stream);
  backend().drain(stream);
  align_clocks(control_block());
  throw_failure(stream);
}

void Communicator::finish_queued_calls() {
  try {
    if (!has_halted()) settle_hooks(nullptr);
    backend().drain_window();
  } catch (...) {
    // An interrupt has set the abort word, so the kernels end at once. Their memory must outlast them.
    interrupt_check_ = {};
    backend().drain_window();
    throw;
  }
  member_.await_delivery(while_waiting_);
  // A rank that was masked after its last call has lost nothing.
  if (told_of_halt_ || failure() == Outcome::kFine || is_left_out()) return;
  if (!has_halted()) throw_agreed_failure();
  told_of_halt_ = true;
  std::rethrow_exception(error_for(watchdog_->halt(), false));
}

void Communicator::give_up(const char* reason) {
  own_fault_ = own_fault_ || is_present(control_block());
  told_of_halt_ = true;
  watchdog_->give_up(reason);
}

// Peers may be half way through a step with this rank, so there is no going on after an interrupt.
void Communicator::check_for_interrupt() {
  try {
    if (interrupt_check_) interrupt_check_();
  } catch (...) {
    give_up("a call was interrupted");
    throw;
  }
}

Outcome Communicator::failure() const { return load_acquire(control_block().failure); }

// Every rank fails in the same step and skips all later ones until its host has thrown the error. However far
// each host had run ahead, the first call that each makes afterwards is therefore the same step.
void Communicator::throw_failure(void* stream) {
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
void Communicator::throw_agreed_failure() {
  const std::exception_ptr error = diagnose(member_);
  hooks_.fail(error, load_acquire(control_block().agreed_hook));
  store_release(control_block().failure, Outcome::kFine);
  backend().fill(&comm().progress().halted, 0, sizeof(Outcome));
  std::rethrow_exception(error);
}

}  // namespace ferry
