#pragma once

#include <bitset>

#include "backends/cpu/row_math.h"
#include "backends/direct_rows.h"

namespace ferry {

// What one attempt at some work came to.
enum class Turn { kBlocked, kAdvanced, kDone };

// Items between wake-ups: enough to pay for the system call, few enough to keep a peer's core busy.
inline constexpr int kBatchItems = 16;

// Runs the errands of the remote homes whose gateway this rank is, in one step through the rings.
class Gateway {
 public:
  Gateway(const Span& span, const WindowLayout& layout, const Duty& duty, const cpu::RowMath& math,
          DirectRows* direct = nullptr);

  // Marks the ranks that it has `invited`.
  Turn take_turn(std::bitset<kMaxRanks>& invited);

  [[nodiscard]] u64 step() const { return duty_.step; }

 private:
  struct Home {
    u64 invited;  // errands whose invitation has gone out
    bool ended;
  };

  bool invite(int home, const Mirror& mirror, std::bitset<kMaxRanks>& invited);
  bool send_run(int home, const Mirror& mirror);
  void put_sum(int home, const Mirror& mirror, std::span<const Errand> run, const Panel& panel, i32 bytes);
  void merge_side(const Errand& errand, const std::byte* image, std::byte* out) const;

  const Span& span_;
  Window porch_;
  Duty duty_;
  const cpu::RowMath& math_;
  DirectRows* direct_;
  std::array<Home, kMaxRanks> homes_{};
};

}  // namespace ferry
