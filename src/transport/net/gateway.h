#pragma once

#include <bitset>

#include "device/cpu/row_math.h"
#include "transport/net/rdma_puts.h"

namespace ferry {

// What one attempt at some work came to.
enum class PollResult { kBlocked, kAdvanced, kDone };

// Items between wake-ups: enough to pay for the system call, few enough to keep a peer's core busy.
inline constexpr int kBatchItems = 16;

// Runs the forward requests of the remote homes whose gateway this rank is, in one step through the rings.
class Gateway {
 public:
  Gateway(const NetContext& net, const WindowLayout& layout, const GatewayArgs& gateway_args,
          const cpu::RowMath& math, RdmaPuts* direct = nullptr);

  // Marks the ranks that it has `invited`.
  PollResult poll(std::bitset<kMaxRanks>& invited);

  [[nodiscard]] u64 step() const { return gateway_args_.step; }

 private:
  struct Home {
    u64 invited;  // forward requests whose invitation has gone out
    bool ended;
  };

  bool invite(int home, const ForwardBuffer& forward_buffer, std::bitset<kMaxRanks>& invited);
  bool send_run(int home, const ForwardBuffer& forward_buffer);
  void put_sum(int home, const ForwardBuffer& forward_buffer, std::span<const ForwardRequest> run,
               const Panel& panel, i32 bytes);
  void merge_side(const ForwardRequest& forward_request, const std::byte* image, std::byte* out) const;

  const NetContext& net_;
  Window staging_window_;
  GatewayArgs gateway_args_;
  const cpu::RowMath& math_;
  RdmaPuts* direct_;
  std::array<Home, kMaxRanks> homes_{};
};

}  // namespace ferry
