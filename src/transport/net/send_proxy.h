#pragma once

#include <mutex>
#include <optional>
#include <thread>

#include "transport/net/gateway.h"

namespace ferry {

// A thread that does for kernels what a CPU's steps do for themselves: it sends to other nodes, and is their
// gateway. It makes no CUDA call, so no wait of the caller's can hold it up.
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
