#pragma once

#include <mutex>
#include <optional>
#include <thread>

#include "transport/net/gateway.h"

namespace ferry {

// A thread that does for kernels what a CPU's steps do for themselves: it sends to other nodes, and is their
// gateway. Both backends thus share one `Gateway`. Without GPUDirect this thread makes the node's sums too,
// which costs no SM, but each term then crosses PCIe.
//
// It makes no CUDA call. Such a call could wait behind one of the caller's, such as a kernel's first load,
// while a kernel waits for this thread.
class SendProxy {
 public:
  SendProxy(const NetContext& net, const WindowLayout& layout, ProxyFifo& fifo, const ControlBlock& own,
            double timeout_seconds);

  // Hands the port every work batch that has been posted.
  void catch_up();

 private:
  void run(const std::stop_token& stop);
  bool poll();
  void send(const WorkRequest& request);

  const NetContext& net_;
  WindowLayout layout_;
  ProxyFifo& fifo_;
  const cpu::RowMath& math_;
  std::unique_ptr<RdmaPuts> direct_;  // null without GPUDirect
  u64 work_batches_read_ = 0;
  std::optional<Gateway> gateway_;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace ferry
