#include "ferry/exchange.h"

#include <unistd.h>

#include <mutex>
#include <set>
#include <thread>

#include "exchange/calls.h"
#include "exchange/diagnosis.h"
#include "exchange/extra_arguments.h"

namespace ferry {

// Guards an endpoint against other threads, signal handlers, use after `close`, and forked children.
class Exchange::Impl {
 public:
  Impl(const Group& group, const ExchangeOptions& options)
      : endpoint_(std::make_unique<Endpoint>(group, options)),
        interrupt_check_(options.interrupt_check),
        rank_(group.rank()),
        num_sms_(endpoint_->backend().num_sms()),
        window_bytes_(endpoint_->window_bytes()),
        name_(endpoint_->ticket().name),
        seats_(endpoint_->seats()) {
    renew_ticket(*endpoint_);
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
    if (forked()) {
      throw Error(text("rank ", rank_, ", ", name, ": a forked child cannot use its parent's Exchange"),
                  {rank_});
    }
    if (in_own_call()) {
      throw InvalidValue(
          text("rank ", rank_, ", ", name, ": this thread is inside another call of the Exchange, as a ",
               "signal handler may be; only close() can be called there"),
          {rank_});
    }
    const Turn turn(*this);
    if (!endpoint_) {
      throw InvalidValue(text("rank ", rank_, ", ", name, ": the Exchange is closed; create a new one"),
                         {rank_});
    }
    return use(*endpoint_);
  }

  void record(const CallFacts& facts, FunctionRef<void(Endpoint&)> work) {
    use(facts.name, [&](Endpoint& endpoint) { endpoint.record(facts, [&] { work(endpoint); }); });
  }

  template <class Result, class Body>
  Result call(CallFacts facts, const Launch& launch, const Body& body) {
    Result result;
    facts.hooked = launch.hook != nullptr;
    record(facts, [&](Endpoint& endpoint) {
      endpoint.call(launch, [&] { result = body(endpoint); });
      if (launch.hook != nullptr) endpoint.hooks().hand_out(*launch.hook);
    });
    return result;
  }

  // `check` makes the job, for tensors on the device that it is given.
  template <class Check>
  void run_alone(const char* name, const Tensor& input, const Launch& launch, const Check& check) {
    use(name, [&](Endpoint& endpoint) {
      try {
        check_launch(launch);
        Backend& backend = endpoint.backend();
        if (!input.device.is_cuda()) return backend.Backend::run_alone(check(endpoint, input.device), launch);
        backend.run_alone(check(endpoint, endpoint.device()), launch);
      } catch (const Error&) {
        rethrow_naming(std::current_exception(), rank_, name);
      }
    });
  }

  void close() {
    if (forked()) {
      // Its thread and its GPU context exist only in the parent.
      [[maybe_unused]] const Endpoint* left = endpoint_.release();
      return;
    }
    // The interrupted call is still using the resources, so they go at the next close, or with this object.
    if (in_own_call()) return endpoint_->give_up("the Exchange was closed during a call");
    const Turn turn(*this);
    if (!endpoint_) return;
    try {
      endpoint_->record({"close"}, [&] { endpoint_->finish_queued_calls(); });
    } catch (...) {
      endpoint_.reset();
      throw;
    }
    endpoint_.reset();
  }

  // It lists where the members of an exchange that spans nodes take calls.
  void renew_ticket(const Endpoint& endpoint) {
    ticket_ = &*tickets_.insert(endpoint.ticket().written()).first;
  }

  [[nodiscard]] bool is_idle() const { return !forked() && caller_ == std::thread::id() && endpoint_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& ticket() const { return *ticket_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int num_sms() const { return num_sms_; }
  [[nodiscard]] i64 window_bytes() const { return window_bytes_; }
  [[nodiscard]] const Seats& seats() const { return *seats_; }

 private:
  // One thread's use of the endpoint. Waiting for it can be interrupted, since the other may wait for a peer.
  class Turn {
   public:
    explicit Turn(Impl& impl) : impl_(impl), lock_(impl.mutex_, std::try_to_lock) {
      while (!lock_ && !lock_.try_lock_for(kWaitSlice)) {
        if (impl.interrupt_check_) impl.interrupt_check_();
      }
      impl.caller_ = std::this_thread::get_id();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { impl_.caller_ = std::thread::id(); }

   private:
    Impl& impl_;
    std::unique_lock<std::timed_mutex> lock_;
  };

  [[nodiscard]] bool forked() const { return ::getpid() != process_; }
  [[nodiscard]] bool in_own_call() const { return caller_ == std::this_thread::get_id(); }

  std::timed_mutex mutex_;
  std::atomic<std::thread::id> caller_;
  std::unique_ptr<Endpoint> endpoint_;
  InterruptCheck interrupt_check_;
  pid_t process_ = ::getpid();
  int rank_;
  int num_sms_;
  i64 window_bytes_;
  std::string name_;
  std::set<std::string> tickets_;  // callers may hold references to earlier ones
  std::atomic<const std::string*> ticket_;
  std::shared_ptr<const Seats> seats_;
};

Exchange::Exchange(const Group& group, const ExchangeOptions& options)
    : impl_(std::make_unique<Impl>(group, options)) {}
Exchange::Exchange(Exchange&&) noexcept = default;
Exchange& Exchange::operator=(Exchange&&) noexcept = default;
Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Payload& payload, const Routing& routing, const Launch& launch) {
  return impl_->call<Dispatched>(
      {"dispatch", &payload.x, routing.layout, payload.x.shape[0]}, launch,
      [&](Endpoint& endpoint) { return plan_and_dispatch(endpoint, payload, routing, launch); });
}

Dispatched Exchange::dispatch(const Payload& payload, const Route& route, const Launch& launch) {
  return impl_->call<Dispatched>(
      {"dispatch", &payload.x, route.layout, route.tokens}, launch,
      [&](Endpoint& endpoint) { return dispatch_along(endpoint, payload, route, launch); });
}

Tensor Exchange::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                         const Launch& launch) {
  return impl_->call<Tensor>({"combine", &rows, route.layout, route.tokens}, launch, [&](Endpoint& endpoint) {
    return combine_along(endpoint, rows, route, options, launch);
  });
}

void Exchange::receive(const Hook& hook, const Launch& launch) {
  impl_->record({"hook"}, [&](Endpoint& endpoint) { endpoint.receive(hook, launch); });
}

void Exchange::barrier(const Launch& launch) {
  impl_->record({"barrier"}, [&](Endpoint& endpoint) {
    const i32 flags = static_cast<i32>(launch.gradients) << kGradientsShift;
    const EmptyStep step{endpoint.self(), {.signature = {.kind = StepKind::kBarrier, .flags = flags}}};
    endpoint.call(launch, [&] { endpoint.backend().run(step, {.stream = launch.stream}); });
  });
}

void Exchange::follow(const Launch& launch) {
  impl_->use("follow", [&](Endpoint& endpoint) { endpoint.backend().call(launch, [] {}); });
}

void Exchange::survey(const Tensor& topk_ids, const Survey& results, const Launch& launch) {
  impl_->run_alone("survey", topk_ids, launch, [&](const Endpoint& endpoint, Device device) {
    return checked_survey(topk_ids, results, endpoint.self().ranks, device);
  });
}

void Exchange::list_experts(const ExpertLists& lists, const Launch& launch) {
  impl_->run_alone("list_experts", lists.map, launch,
                   [&](const Endpoint&, Device device) { return checked_listing(lists, device); });
}

Counters Exchange::counters() const {
  return impl_->use("counters", [](Endpoint& endpoint) { return endpoint.counters(); });
}

Tensor Exchange::empty(DType dtype, std::span<const i64> shape) {
  return impl_->use("empty", [&](Endpoint& endpoint) {
    try {
      Tensor tensor = Tensor::view(nullptr, dtype, shape, endpoint.device());
      tensor.owner = endpoint.take_from_arena(tensor.span_bytes());
      tensor.data = tensor.owner.get();
      return tensor;
    } catch (const Error&) {
      rethrow_naming(std::current_exception(), impl_->rank(), "empty");
    }
  });
}

i64 Exchange::arena_room() const {
  return impl_->use("arena_room", [](const Endpoint& endpoint) { return endpoint.arena().room(); });
}

bool Exchange::in_arena(const Tensor& tensor) const {
  return impl_->use("in_arena", [&](const Endpoint& endpoint) { return endpoint.in_arena(tensor); });
}

void Exchange::check(void* stream) {
  impl_->record({"check"}, [&](Endpoint& endpoint) { endpoint.check(stream); });
}

void Exchange::finish_if_idle() {
  if (impl_->is_idle()) impl_->record({"exit"}, [&](Endpoint& endpoint) { endpoint.finish_queued_calls(); });
}

void Exchange::mask(const std::vector<i64>& ranks, void* stream) {
  impl_->record({"mask"}, [&](Endpoint& endpoint) { endpoint.mask(ranks, stream); });
}

std::vector<int> Exchange::admit(void* stream) {
  std::vector<int> admitted;
  impl_->record({"admit"}, [&](Endpoint& endpoint) {
    admitted = endpoint.admit(stream);
    impl_->renew_ticket(endpoint);
  });
  return admitted;
}

void Exchange::place(const Seats& placement, void* stream) {
  impl_->record({"place"}, [&](Endpoint& endpoint) { endpoint.place(placement, stream); });
}

std::vector<int> Exchange::masked() const {
  return impl_->use("masked", [](const Endpoint& endpoint) { return endpoint.masked(); });
}

NetworkReport Exchange::network() const {
  return impl_->use("network", [](const Endpoint& endpoint) { return endpoint.network(); });
}

void Exchange::refuse(const std::string& reason, void* stream) {
  const Launch launch{.stream = stream};
  impl_->record({"a refused call"},
                [&](Endpoint& endpoint) { endpoint.call(launch, [&] { endpoint.refuse(reason, launch); }); });
}

void Exchange::close() { impl_->close(); }
const std::vector<i32>& Exchange::local_experts() const { return placement().experts[impl_->rank()]; }
const Seats& Exchange::placement() const { return impl_->seats(); }
const std::string& Exchange::name() const { return impl_->name(); }
const std::string& Exchange::ticket() const { return impl_->ticket(); }
int Exchange::num_sms() const { return impl_->num_sms(); }
i64 Exchange::window_bytes() const { return impl_->window_bytes(); }

}  // namespace ferry
