#pragma once

#include "ops/moe/peer_view.h"

// The few FP32 values that a combine through the rings may carry beside each term's first panel.
namespace ferry {

// What this rank sends home for one column of an arrival; null for 0.
FERRY_HD const float* side_place(const CombineStep& step, i32 index, i32 column) {
  const RouteTables& route = step.route;
  if (!route.by_expert()) return &step.side.in.get<float>(index, column);
  const i32 row = route.slots[route.slot_at(index, column)].place;
  return row < 0 ? nullptr : &step.side.in.get<float>(row, 0);
}

// A term's values at its home, where `image` is its slot in the ring; null if its rank sends none.
FERRY_HD const float* side_values_of(const CombineStep& step, Term term, const PeerView& peer,
                                     const std::byte* image) {
  if (!peer.sends_side) return nullptr;
  return reinterpret_cast<const float*>(peer.direct ? step.side.in.at(term.index, 0)
                                                    : image + step.side.offset);
}

// The sum of one column, in the levels of the rows' sum.
class SideSum {
 public:
  FERRY_HD void add(i32 node, float value) {
    if (node != node_) {
      total_ = total();
      in_node_ = 0.0F;
      node_ = node;
    }
    in_node_ += value;
  }

  [[nodiscard]] FERRY_HD float total() const { return total_ + in_node_; }

 private:
  i32 node_ = 0;
  float in_node_ = 0.0F;
  float total_ = 0.0F;
};

}  // namespace ferry
