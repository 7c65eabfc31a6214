#pragma once

#include "backends/cpu/meeting.h"
#include "backends/cpu/row_math.h"

namespace ferry::cpu {

// This rank's duty, in a step through the rings, to the remote homes whose gateway it is: it runs their
// errands.
class Gateway {
 public:
  // `combine` is null in any other step.
  Gateway(const Self& self, Meeting& meeting, const Ring& ring, const CombineStep* combine = nullptr,
          const RowMath* math = nullptr);

  Turn take_turn();

 private:
  struct Home {
    u64 invited;  // errands whose invitation has gone out
    bool ended;
  };

  bool invite(int home, const Mirror& mirror);
  bool send_run(int home, const Mirror& mirror);
  void merge_side(const Errand& errand, const std::byte* image, std::byte* out) const;

  const Self& self_;
  Meeting& meeting_;
  const Ring& ring_;
  const CombineStep* combine_;
  const RowMath* math_;
  std::array<Home, kMaxRanks> homes_{};
};

// Runs an index or a dispatch step, and ends its errands after the last of its `home_items`.
void drive_as_gateway(const Self& self, Meeting& meeting, const Ring& ring, i32 home_items, ItemHandler home,
                      i32 expert_items, ItemHandler expert);

}  // namespace ferry::cpu
