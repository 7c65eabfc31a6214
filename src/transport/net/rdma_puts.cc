#include "transport/net/rdma_puts.h"

namespace ferry {

void RdmaPuts::send(const WorkRequest& request) {
  const std::byte* from = net_.send_region + request.word;
  puts_ =
      request.kind == WireOp::kForward
          ? net_.endpoint->put(request.peer, Region::kSend,
                               net_.ring_in_send_region_of[request.peer] + request.value, from, request.bytes)
          : net_.endpoint->put(request.peer, Region::kRecv, request.value - layout_.ring, from,
                               request.bytes);
}

// The slot is written again only after the home has had this term.
void RdmaPuts::pass_on(int home, i64 offset, i32 bytes) {
  const i64 ring = net_.forward_buffer_rings[home] - net_.net_state.send_region;
  puts_ = net_.endpoint->put(home, Region::kRecv, offset, net_.send_region + ring + offset, bytes);
}

bool RdmaPuts::request_sum(int home, std::span<const ForwardRequest> run) {
  SumRequest& request = fifo_.sums[sums_ % ProxyFifo::kSums];
  if (load_acquire(request.taken) != request.posted) return false;
  request.home = home;
  request.count = static_cast<i32>(run.size());
  std::ranges::copy(run, &request.terms[0]);
  store_release(request.posted, ++sums_);
  return true;
}

// A stopped peer can hold puts up, and kernels wait for them with no way to abort. Any other wait for that
// peer times out first.
NetEndpoint::Stuck RdmaPuts::fate_after(double seconds) const {
  constexpr double kStuckSeconds = 1;
  if (seconds < kStuckSeconds) return NetEndpoint::Stuck::kAwaited;
  // A hooked send has finished before its puts land. No later step begins until they have.
  const u64 step = load_acquire(own_.finished) + (gone_.work_batches < load_acquire(fifo_.owed) ? 0 : 1);
  if (load_acquire(own_.abort_from) <= step) return NetEndpoint::Stuck::kGivenUp;
  return seconds > timeout_seconds_ + kStuckSeconds ? NetEndpoint::Stuck::kCutOff
                                                    : NetEndpoint::Stuck::kAwaited;
}

u64 RdmaPuts::work_batches_gone(u64 work_batches) {
  if (const Mark& last = marks_.empty() ? gone_ : marks_.back();
      work_batches != last.work_batches || puts_ != last.puts)
    marks_.push_back({work_batches, puts_});
  if (marks_.empty()) return gone_.work_batches;
  // In a longer one this process was stopped, and its peers are not to blame.
  constexpr double kLongestTurn = 0.1;
  stuck_seconds_ += min(seconds_since(std::exchange(looked_at_, Clock::now())), kLongestTurn);
  const u64 landed = net_.endpoint->puts_landed(fate_after(stuck_seconds_));
  for (; !marks_.empty() && marks_.front().puts <= landed; marks_.pop_front()) {
    gone_ = marks_.front();
    stuck_seconds_ = 0;
  }
  return gone_.work_batches;
}

}  // namespace ferry
