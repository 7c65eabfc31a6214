#pragma once

#include <mutex>
#include <optional>
#include <thread>

#include "backends/gateway.h"

namespace ferry {

// A thread that does for kernels what a CPU's steps do for themselves: it sends to other nodes, and is their
// gateway. It makes no CUDA call, so no wait of the caller's can hold it up.
class Porter {
 public:
  Porter(const Span& span, const WindowLayout& layout, Outbox& outbox, const Board& own,
         double timeout_seconds);

  // Hands the port every letter that has been posted.
  void catch_up();

 private:
  void run(const std::stop_token& stop);
  bool take_turn();
  void send(const Order& order);

  const Span& span_;
  WindowLayout layout_;
  Outbox& outbox_;
  const cpu::RowMath& math_;
  std::unique_ptr<DirectRows> direct_;  // null without GPUDirect
  u64 letters_read_ = 0;
  std::optional<Gateway> gateway_;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace ferry
