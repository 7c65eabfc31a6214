#pragma once

#include <deque>
#include <span>

#include "transport/net/context.h"
#include "transport/net/send_region.h"

namespace ferry {

// The send proxy's work with GPUDirect, where it never touches a row: the NIC moves them, and the kernel
// makes the gateway's sums.
class RdmaPuts {
 public:
  RdmaPuts(const NetContext& net, const WindowLayout& layout, ProxyFifo& fifo, const ControlBlock& own,
           double timeout_seconds)
      : net_(net), layout_(layout), fifo_(fifo), own_(own), timeout_seconds_(timeout_seconds) {}

  // A put or a forward from the send region.
  void send(const WorkRequest& request);

  // Sends home a term that needs no sum, from `offset` in its forwarding buffer's ring to the same in the
  // home's.
  void pass_on(int home, i64 offset, i32 bytes);

  // An empty run tells one of the kernel's warps that the step has no more. False if there is no room yet.
  bool request_sum(int home, std::span<const ForwardRequest> run);

  // Is told how many work batches the endpoint has had, and returns how many of them have left.
  u64 work_batches_gone(u64 work_batches);

 private:
  struct Mark {
    u64 work_batches;
    u64 puts;
  };

  [[nodiscard]] NetEndpoint::Stuck fate_after(double seconds) const;

  const NetContext& net_;
  WindowLayout layout_;
  ProxyFifo& fifo_;
  const ControlBlock& own_;
  double timeout_seconds_;
  u64 puts_ = 0;
  u64 sums_ = 0;
  Mark gone_{};
  std::deque<Mark> marks_;
  double stuck_seconds_ = 0;  // since a mark last went
  Clock::time_point looked_at_;
};

}  // namespace ferry
