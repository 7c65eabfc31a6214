#pragma once

#include <deque>
#include <span>

#include "network/dock.h"
#include "network/span.h"

namespace ferry {

// The porter's work with GPUDirect, where it never touches a row: the NIC moves them, and the kernel makes
// the gateway's sums.
class DirectRows {
 public:
  DirectRows(const Span& span, const WindowLayout& layout, Outbox& outbox, const Board& own,
             double timeout_seconds)
      : span_(span), layout_(layout), outbox_(outbox), own_(own), timeout_seconds_(timeout_seconds) {}

  // A put or a relay from the dock.
  void send(const Order& order);

  // Sends home a term that needs no sum, from `offset` in its mirror's ring to the same in the home's.
  void pass_on(int home, i64 offset, i32 bytes);

  // An empty run tells one of the kernel's warps that the step has no more. False if there is no room yet.
  bool order_sum(int home, std::span<const Errand> run);

  // Is told how many letters the port has had, and returns how many of them have left.
  u64 letters_gone(u64 letters);

 private:
  struct Mark {
    u64 letters;
    u64 puts;
  };

  [[nodiscard]] Port::Stuck fate_after(double seconds) const;

  const Span& span_;
  WindowLayout layout_;
  Outbox& outbox_;
  const Board& own_;
  double timeout_seconds_;
  u64 puts_ = 0;
  u64 sums_ = 0;
  Mark gone_{};
  std::deque<Mark> marks_;
  double stuck_seconds_ = 0;  // since a mark last went
  Clock::time_point looked_at_;
};

}  // namespace ferry
