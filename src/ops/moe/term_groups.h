#pragma once

#include <array>
#include <bit>
#include <span>

#include "comm/cpu/step_context.h"
#include "device/cpu/row_math.h"
#include "ops/moe/peer_view.h"

namespace ferry::cpu {

// The terms of one token that are summed and rounded together before the token's own sum: those of a node, or
// of `node_ranks` ranks, or else each by itself. A group's sum takes the place of its last term.
class TermGroups {
 public:
  TermGroups(const CombineStep& step, const NetContext* net, std::span<const i32> ranks) {
    const bool by_nodes = net != nullptr && step.sums_by_node && !step.route.by_slot;
    if (!by_nodes && step.node_ranks == 0) {
      for (; count_ < ranks.size(); ++count_) masks_[count_] = 1U << count_;
      return;
    }
    u32 grouped = 0;
    for (std::size_t last = ranks.size(); last-- > 0;) {
      if (has_bit(grouped, static_cast<i32>(last))) continue;
      u32& mask = masks_[count_++];
      for (std::size_t at = last + 1; at-- > 0;) {
        if (step.node_ranks != 0 && step.node_of(ranks[at]) != step.node_of(ranks[last])) break;
        if (step.node_ranks != 0 || !net->topology.are_apart(ranks[at], ranks[last])) mask |= 1U << at;
      }
      grouped |= mask;
    }
    std::reverse(masks_.begin(), masks_.begin() + count_);
  }

  // Each has a bit for each of its terms.
  [[nodiscard]] std::span<const u32> masks() const { return {masks_.data(), count_}; }

  // Replaces the addends of each group by one, and returns how many that leaves. An addend with no data has
  // been summed into another. `scratch` holds a panel for each group.
  std::size_t sum(const RowMath& math, const CombineStep& step, std::span<Addend> addends, i32 columns,
                  std::byte* scratch) const {
    if (count_ == addends.size()) return count_;
    std::array<Addend, kMaxTopk> sums{};
    for (std::size_t group = 0; group < count_; ++group) {
      std::array<Addend, kMaxTopk> parts{};
      std::size_t count = 0;
      for (u32 rest = masks_[group]; rest != 0; rest &= rest - 1) {
        if (const Addend& each = addends[std::countr_zero(rest)]; each.data != nullptr) parts[count++] = each;
      }
      std::byte* place = scratch + group * kMaxPanelBytes;
      if (count > 1)
        math.cached.sum(moe_signature(step.header).dtype, std::span(parts.data(), count), columns, place);
      sums[group] = count > 1 ? Addend{place, step.format.element_bytes, 1.0F} : parts[0];
    }
    std::copy_n(sums.begin(), count_, addends.begin());
    return count_;
  }

 private:
  std::array<u32, kMaxTopk> masks_{};
  std::size_t count_ = 0;
};

}  // namespace ferry::cpu
