#include "transport/net/send_proxy.h"

#include "core/atomic.h"
#include "core/polling.h"
#include "core/threads.h"

namespace ferry {

SendProxy::SendProxy(const NetContext& net, const WindowLayout& layout, ProxyFifo& fifo,
                     const ControlBlock& own, double timeout_seconds)
    : net_(net),
      layout_(layout),
      fifo_(fifo),
      math_(cpu::RowMath::choose()),
      direct_(net.send_region == nullptr
                  ? nullptr
                  : std::make_unique<RdmaPuts>(net, layout, fifo, own, timeout_seconds)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void SendProxy::catch_up() {
  const cpu::IeeeArithmetic arithmetic;
  while (poll()) {
  }
}

// A kernel cannot wake a thread, so this one polls.
void SendProxy::run(const std::stop_token& stop) {
  become_background_thread("ferry-proxy");
  const cpu::IeeeArithmetic arithmetic;
  for (Poller poller(std::chrono::microseconds{500}); !stop.stop_requested();) poller.pause(poll());
}

bool SendProxy::poll() {
  const std::lock_guard lock(mutex_);
  const u64 first = work_batches_read_;
  while (work_batches_read_ - first < ProxyFifo::kWorkBatches) {
    const WorkBatch& work_batch = fifo_.work_batches[work_batches_read_ % ProxyFifo::kWorkBatches];
    if (load_acquire(work_batch.posted) != work_batches_read_ + 1) break;
    if (work_batch.num_requests == WorkBatch::kHoldsGatewayArgs)
      gateway_.emplace(net_, layout_, *reinterpret_cast<const GatewayArgs*>(&work_batch.content), math_,
                       direct_.get());
    for (i32 number = 0; number < work_batch.num_requests; ++number) send(work_batch.requests[number]);
    ++work_batches_read_;
    if (!direct_) store_release(fifo_.taken, work_batches_read_);
  }
  std::bitset<kMaxRanks> invited;  // kernels need no waking
  const PollResult turn = gateway_ ? gateway_->poll(invited) : PollResult::kBlocked;
  net_.endpoint->flush();
  const u64 gone = direct_ ? direct_->work_batches_gone(work_batches_read_) : work_batches_read_;
  const bool any_gone = gone != fifo_.handed_over;
  if (any_gone) {
    store_release(fifo_.taken, gone);
    store_release(fifo_.handed_over, gone);
  }
  if (gateway_ && turn == PollResult::kDone) {
    store_release(fifo_.gateway_done, gateway_->step());
    gateway_.reset();
  }
  return work_batches_read_ != first || any_gone || turn != PollResult::kBlocked;
}

void SendProxy::send(const WorkRequest& request) {
  if (request.in_send_region) return direct_->send(request);
  ActiveMessage& message = net_.endpoint->message_for(request.peer, request.bytes);
  if (request.kind == WireOp::kPut || request.kind == WireOp::kForward) {
    std::memcpy(message.add_bytes(request.kind, request.value, request.bytes), fifo_.start() + request.word,
                request.bytes);
  } else if (request.kind == WireOp::kForwardRequest) {
    message.add(unpacked(request.value, static_cast<u32>(request.word)));
  } else if (request.kind == WireOp::kSignal) {
    message.add(request.kind, request.value, request.word);
  } else {
    message.add(request.kind, request.value);
  }
}

}  // namespace ferry
