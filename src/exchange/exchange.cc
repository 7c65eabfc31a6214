#include "ferry/exchange.h"

#include <unistd.h>

#include <mutex>

#include "exchange/calls.h"
#include "exchange/diagnosis.h"

namespace ferry {

// Guards an endpoint against other threads, use after `close`, and forked children.
class Exchange::Impl {
 public:
  Impl(const Group& group, const ExchangeOptions& options)
      : endpoint_(std::make_unique<Endpoint>(group, options)),
        rank_(group.rank()),
        num_sms_(endpoint_->backend().num_sms()),
        window_bytes_(endpoint_->window_bytes()) {
    for (i32 expert = 0; expert < endpoint_->num_experts(); ++expert) {
      if (endpoint_->placement().seat_of[expert].rank == rank_) local_experts_.push_back(expert);
    }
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

  template <class Use>
  auto use(const char* name, const Use& use) {
    if (forked()) {
      throw Error(text("rank ", rank_, ", ", name, ": a forked child cannot use its parent's Exchange"),
                  {rank_});
    }
    const std::lock_guard lock(mutex_);
    if (!endpoint_) {
      throw InvalidValue(text("rank ", rank_, ", ", name, ": the Exchange is closed; create a new one"),
                         {rank_});
    }
    return use(*endpoint_);
  }

  template <class Result, class Body>
  Result call(const char* name, const Launch& launch, const Body& body) {
    return use(name, [&](Endpoint& endpoint) {
      Result result;
      endpoint.call(name, launch, [&] { result = body(endpoint); });
      if (launch.hook != nullptr) endpoint.hooks().hand_out(*launch.hook);
      return result;
    });
  }

  void close() {
    if (forked()) {
      [[maybe_unused]] const Endpoint* left =
          endpoint_.release();  // its thread and its GPU context exist only in the parent
      return;
    }
    const std::lock_guard lock(mutex_);
    const std::unique_ptr<Endpoint> endpoint = std::move(endpoint_);
    if (endpoint) endpoint->finish_queued_calls();
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int num_sms() const { return num_sms_; }
  [[nodiscard]] i64 window_bytes() const { return window_bytes_; }
  [[nodiscard]] const std::vector<i32>& local_experts() const { return local_experts_; }

 private:
  [[nodiscard]] bool forked() const { return ::getpid() != process_; }

  std::mutex mutex_;
  std::unique_ptr<Endpoint> endpoint_;
  pid_t process_ = ::getpid();
  int rank_;
  int num_sms_;
  i64 window_bytes_;
  std::vector<i32> local_experts_;
};

Exchange::Exchange(const Group& group, const ExchangeOptions& options)
    : impl_(std::make_unique<Impl>(group, options)) {}
Exchange::Exchange(Exchange&&) noexcept = default;
Exchange& Exchange::operator=(Exchange&&) noexcept = default;
Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const Payload& payload, const Routing& routing, const Launch& launch) {
  return impl_->call<Dispatched>("dispatch", launch, [&](Endpoint& endpoint) {
    return plan_and_dispatch(endpoint, payload, routing, launch);
  });
}

Dispatched Exchange::dispatch(const Payload& payload, const Route& route, const Launch& launch) {
  return impl_->call<Dispatched>("dispatch", launch, [&](Endpoint& endpoint) {
    return dispatch_along(endpoint, payload, route, launch);
  });
}

Tensor Exchange::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                         const Launch& launch) {
  return impl_->call<Tensor>("combine", launch, [&](Endpoint& endpoint) {
    return combine_along(endpoint, rows, route, options, launch);
  });
}

void Exchange::receive(const Hook& hook, const Launch& launch) {
  impl_->use("hook", [&](Endpoint& endpoint) { endpoint.receive(hook, launch); });
}

void Exchange::barrier(const Launch& launch) {
  impl_->use("barrier", [&](Endpoint& endpoint) {
    const EmptyStep step{endpoint.self(), {.signature = {.kind = StepKind::kBarrier}}};
    endpoint.call("barrier", launch, [&] { endpoint.backend().run(step, {.stream = launch.stream}); });
  });
}

Counters Exchange::counters() const {
  return impl_->use("counters", [](const Endpoint& endpoint) { return endpoint.counters(); });
}

Tensor Exchange::empty(DType dtype, std::span<const i64> shape) {
  return impl_->use("empty", [&](Endpoint& endpoint) {
    try {
      Tensor tensor = Tensor::view(nullptr, dtype, shape, endpoint.device());
      tensor.owner = endpoint.arena().take(tensor.span_bytes());
      tensor.data = tensor.owner.get();
      return tensor;
    } catch (const Error&) {
      rethrow_naming(std::current_exception(), impl_->rank(), "empty");
    }
  });
}

void Exchange::check(void* stream) {
  impl_->use("check", [&](Endpoint& endpoint) { endpoint.check(stream); });
}

void Exchange::refuse(const std::string& reason, void* stream) {
  const Launch launch{.stream = stream};
  impl_->use("a refused call", [&](Endpoint& endpoint) {
    endpoint.call("a refused call", launch, [&] { endpoint.refuse(reason, launch); });
  });
}

void Exchange::close() { impl_->close(); }
const std::vector<i32>& Exchange::local_experts() const { return impl_->local_experts(); }
int Exchange::num_sms() const { return impl_->num_sms(); }
i64 Exchange::window_bytes() const { return impl_->window_bytes(); }

}  // namespace ferry
