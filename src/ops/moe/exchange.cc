#include "ferry/exchange.h"

#include <mutex>
#include <set>
#include <thread>

#include "comm/diagnosis.h"
#include "core/forking.h"
#include "ops/moe/calls.h"
#include "ops/moe/compat/extra_arguments.h"
#include "ops/moe/source/calls.h"

namespace ferry {

// Guards the communicator against other threads, signal handlers, use after `close`, and forked children.
class Exchange::Impl {
 public:
  Impl(const Group& group, const ExchangeOptions& options)
      : moe_(std::make_unique<Moe>(group, options)),
        interrupt_check_(options.interrupt_check),
        rank_(group.rank()),
        num_sms_(moe_->communicator().backend().num_sms()),
        window_bytes_(moe_->communicator().window_bytes()),
        name_(moe_->communicator().ticket().name),
        seats_(moe_->shared_seats()) {
    renew_ticket(*moe_);
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    try {
      close();
    } catch (const ResourceError&) {
      return;  // CUDA has shut down already, as it may at exit
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }

  // For what neither waits nor belongs in the flight recorder.
  template <class Use>
  auto use(const char* name, const Use& use) {
    refuse_if_forked(name);
    if (in_own_call()) {
      throw InvalidValue(error_text(rank_, name, "this thread is inside another call of the Exchange, as a ",
                                    "signal handler may be; only close() can be called there"),
                         {rank_});
    }
    const CallLock lock(*this);
    return use(open_moe(name));
  }

  // For what the communicator lets any thread read, even while another is in a call.
  template <class Read>
  auto peek(const char* name, const Read& read) {
    refuse_if_forked(name);
    const std::lock_guard lock(lifetime_mutex_);
    return read(open_moe(name));
  }

  void record(const CallFacts& facts, FunctionRef<void(Moe&)> work) {
    use(facts.name, [&](Moe& moe) { moe.communicator().record(facts, [&] { work(moe); }); });
  }

  template <class Result, class Body>
  Result call(CallFacts facts, const Launch& launch, const Body& body) {
    Result result;
    facts.hooked = launch.hook != nullptr;
    record(facts, [&](Moe& moe) {
      moe.communicator().call(launch, [&] { result = body(moe); });
      if (launch.hook != nullptr) moe.communicator().hooks().hand_out(*launch.hook);
    });
    return result;
  }

  // `check` makes the job, for tensors on the device that it is given.
  template <class Check>
  void run_alone(const char* name, const Tensor& input, const Launch& launch, const Check& check) {
    use(name, [&](Moe& moe) {
      try {
        check_launch(launch);
        Runner& runner = moe.runner();
        if (!input.device.is_cuda()) return runner.Runner::run_alone(check(moe, input.device), launch);
        runner.run_alone(check(moe, moe.communicator().device()), launch);
      } catch (const Error&) {
        rethrow_naming(std::current_exception(), rank_, name);
      }
    });
  }

  void close() {
    if (forked()) {
      // Its thread and its GPU context exist only in the parent.
      [[maybe_unused]] const Moe* left = moe_.release();
      return;
    }
    // The interrupted call is still using the resources, so they go at the next close, or with this object.
    if (in_own_call()) return moe_->communicator().give_up("the Exchange was closed during a call");
    const CallLock lock(*this);
    if (!moe_) return;
    try {
      moe_->communicator().record({"close"}, [&] { moe_->communicator().finish_queued_calls(); });
    } catch (...) {
      release_moe();
      throw;
    }
    release_moe();
  }

  // It lists where the members of an exchange that spans nodes take calls.
  void renew_ticket(const Moe& moe) {
    ticket_ = &*tickets_.insert(moe.communicator().ticket().written()).first;
  }

  [[nodiscard]] bool is_idle() const { return !forked() && caller_ == std::thread::id() && moe_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& ticket() const { return *ticket_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int num_sms() const { return num_sms_; }
  [[nodiscard]] i64 window_bytes() const { return window_bytes_; }
  [[nodiscard]] std::shared_ptr<const Seats> seats() const { return seats_->get(); }

 private:
  // One thread's use of the communicator. Waiting for it can be interrupted, since the other may wait for a
  // peer.
  class CallLock {
   public:
    explicit CallLock(Impl& impl) : impl_(impl), lock_(impl.mutex_, std::try_to_lock) {
      while (!lock_ && !lock_.try_lock_for(kWaitSlice)) {
        if (impl.interrupt_check_) impl.interrupt_check_();
      }
      impl.caller_ = std::this_thread::get_id();
    }
    CallLock(const CallLock&) = delete;
    CallLock& operator=(const CallLock&) = delete;
    ~CallLock() { impl_.caller_ = std::thread::id(); }

   private:
    Impl& impl_;
    std::unique_lock<std::timed_mutex> lock_;
  };

  void refuse_if_forked(const char* name) const {
    if (!forked()) return;
    throw Error(error_text(rank_, name, "a forked child cannot use its parent's Exchange"), {rank_});
  }

  [[nodiscard]] Moe& open_moe(const char* name) const {
    if (moe_) return *moe_;
    throw InvalidValue(error_text(rank_, name, "the Exchange is closed; create a new one"), {rank_});
  }

  void release_moe() {
    std::unique_ptr<Moe> closing;  // goes after the lock
    const std::lock_guard lock(lifetime_mutex_);
    closing.swap(moe_);
  }

  [[nodiscard]] bool forked() const { return this_process() != process_; }
  [[nodiscard]] bool in_own_call() const { return caller_ == std::this_thread::get_id(); }

  std::timed_mutex mutex_;
  std::mutex lifetime_mutex_;  // of the communicator
  std::atomic<std::thread::id> caller_;
  std::unique_ptr<Moe> moe_;
  InterruptCheck interrupt_check_;
  pid_t process_ = this_process();
  int rank_;
  int num_sms_;
  i64 window_bytes_;
  std::string name_;
  std::set<std::string> tickets_;  // callers may hold references to earlier ones
  std::atomic<const std::string*> ticket_;
  std::shared_ptr<const SharedSeats> seats_;
};

Exchange::Exchange(const Group& group, const ExchangeOptions& options)
    : impl_(std::make_unique<Impl>(group, options)) {}
Exchange::Exchange(Exchange&&) noexcept = default;
Exchange& Exchange::operator=(Exchange&&) noexcept = default;
Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Payload& payload, const Routing& routing, const Launch& launch) {
  return impl_->call<Dispatched>({"dispatch", &payload.x, routing.layout, payload.x.shape[0]}, launch,
                                 [&](Moe& moe) { return plan_and_dispatch(moe, payload, routing, launch); });
}

Dispatched Exchange::dispatch(const Payload& payload, const Route& route, const Launch& launch) {
  return impl_->call<Dispatched>({"dispatch", &payload.x, route.layout, route.tokens}, launch,
                                 [&](Moe& moe) { return dispatch_along(moe, payload, route, launch); });
}

Tensor Exchange::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                         const Launch& launch) {
  return impl_->call<Tensor>({"combine", &rows, route.layout, route.tokens}, launch,
                             [&](Moe& moe) { return combine_along(moe, rows, route, options, launch); });
}

Tensor Exchange::combine_buffer(const Route& route, DType dtype, i64 hidden) {
  return impl_->use("combine_buffer", [&](Moe& moe) {
    try {
      moe.communicator().check_awake();
      return combine_buffer_of(moe, route, dtype, hidden);
    } catch (const Error&) {
      rethrow_naming(std::current_exception(), impl_->rank(), "combine_buffer");
    }
  });
}

void Exchange::receive(const Hook& hook, const Launch& launch) {
  impl_->record({"hook"}, [&](Moe& moe) { moe.communicator().receive(hook, launch); });
}

void Exchange::barrier(const Launch& launch) {
  impl_->record({"barrier"}, [&](Moe& moe) {
    const auto flags = static_cast<u8>(static_cast<i32>(launch.gradients) << kGradientsShift);
    const BarrierStep step{moe.comm(),
                           {.signature = MoeSignature{.opcode = Opcode::kBarrier, .flags = flags}.opaque()}};
    moe.communicator().call(launch, [&] { moe.communicator().run(step, launch); });
  });
}

void Exchange::follow(const Launch& launch) {
  impl_->use("follow", [&](Moe& moe) { moe.communicator().backend().call(launch, [] {}); });
}

void Exchange::survey(const Tensor& topk_ids, const Survey& results, const Launch& launch) {
  impl_->run_alone("survey", topk_ids, launch, [&](const Moe& moe, Device device) {
    return checked_survey(topk_ids, results, moe.comm().ranks, device);
  });
}

void Exchange::list_experts(const ExpertLists& lists, const Launch& launch) {
  impl_->run_alone("list_experts", lists.map, launch,
                   [&](const Moe&, Device device) { return checked_listing(lists, device); });
}

void Exchange::reduce(const Tensor& rows, const Route& route, const Tensor& arrivals, const Tensor& out,
                      const Launch& launch) {
  impl_->run_alone("reduce", rows, launch, [&](const Moe&, Device device) {
    return checked_reduce(rows, route, arrivals, out, device);
  });
}

Counters Exchange::counters() const {
  return impl_->peek("counters", [](Moe& moe) { return moe.counters(); });
}

Tensor Exchange::empty(DType dtype, std::span<const i64> shape) {
  return impl_->use("empty", [&](Moe& moe) {
    try {
      Tensor tensor = Tensor::view(nullptr, dtype, shape, moe.communicator().device());
      tensor.owner = moe.communicator().take_from_arena(tensor.span_bytes());
      tensor.data = tensor.owner.get();
      return tensor;
    } catch (const Error&) {
      rethrow_naming(std::current_exception(), impl_->rank(), "empty");
    }
  });
}

i64 Exchange::arena_room() const {
  return impl_->use("arena_room", [](const Moe& moe) { return moe.communicator().arena().room(); });
}

bool Exchange::in_arena(const Tensor& tensor) const {
  return impl_->peek("in_arena", [&](const Moe& moe) { return moe.communicator().in_arena(tensor); });
}

void Exchange::check(void* stream) {
  impl_->record({"check"}, [&](Moe& moe) { moe.communicator().check(stream); });
}

void Exchange::finish_if_idle() {
  if (impl_->is_idle()) impl_->record({"exit"}, [&](Moe& moe) { moe.communicator().finish_queued_calls(); });
}

void Exchange::mask(const std::vector<i64>& ranks, void* stream) {
  impl_->record({"mask"}, [&](Moe& moe) { moe.communicator().mask(ranks, stream); });
}

std::vector<int> Exchange::admit(void* stream) {
  std::vector<int> admitted;
  impl_->record({"admit"}, [&](Moe& moe) {
    admitted = moe.communicator().admit(stream);
    impl_->renew_ticket(moe);
  });
  return admitted;
}

void Exchange::sleep(void* stream) {
  impl_->record({"sleep"}, [&](Moe& moe) { moe.communicator().sleep(stream); });
}

void Exchange::wake(void* stream) {
  impl_->record({"wake"}, [&](Moe& moe) { moe.communicator().wake(stream); });
}

bool Exchange::is_asleep() const {
  return impl_->peek("is_asleep", [](const Moe& moe) { return moe.communicator().is_asleep(); });
}

void Exchange::mark_left_out(const Tensor& status, const Launch& launch) {
  impl_->record({"mark_left_out"}, [&](Moe& moe) { moe.communicator().mark_left_out(status, launch); });
}

std::vector<int> Exchange::left_out(void* stream) {
  std::vector<int> ranks;
  impl_->record({"left_out"}, [&](Moe& moe) { ranks = moe.communicator().left_out(stream); });
  return ranks;
}

void Exchange::take_back(const std::vector<i64>& ranks, Position position, void* stream) {
  impl_->record({"take_back"}, [&](Moe& moe) {
    moe.communicator().take_back(ranks, position, stream);
    impl_->renew_ticket(moe);
  });
}

void Exchange::place(const Seats& placement, void* stream) {
  impl_->record({"place"}, [&](Moe& moe) { moe.place(placement, stream); });
}

std::vector<int> Exchange::masked() const {
  return impl_->peek("masked", [](const Moe& moe) { return moe.communicator().masked(); });
}

NetworkReport Exchange::network() const {
  return impl_->peek("network", [](const Moe& moe) { return moe.communicator().network(); });
}

double Exchange::ping(int peer) {
  double seconds = 0;
  impl_->use("ping", [&](const Moe& moe) { seconds = moe.communicator().ping(peer); });
  return seconds;
}

void Exchange::refuse(const std::string& reason, void* stream) {
  const Launch launch{.stream = stream};
  impl_->record({"a refused call"}, [&](Moe& moe) {
    moe.communicator().call(launch, [&] { moe.communicator().refuse(reason, launch); });
  });
}

void Exchange::close() { impl_->close(); }
std::vector<i32> Exchange::local_experts() const { return impl_->seats()->experts[impl_->rank()]; }
Seats Exchange::placement() const { return *impl_->seats(); }
const std::string& Exchange::name() const { return impl_->name(); }
const std::string& Exchange::ticket() const { return impl_->ticket(); }
int Exchange::num_sms() const { return impl_->num_sms(); }
i64 Exchange::window_bytes() const { return impl_->window_bytes(); }

}  // namespace ferry
