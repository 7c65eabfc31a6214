#pragma once

#include "protocol/steps.h"

// The few FP32 values that a combine through the rings may carry beside each term's first panel.
namespace ferry {

// What this rank sends home for one column of an arrival; null for 0.
FERRY_HD const float* side_place(const CombineStep& step, i32 index, i32 column) {
  const RouteTables& route = step.route;
  if (!route.by_expert()) return &step.side.in.get<float>(index, column);
  const i32 row = route.slots[route.slot_at(index, column)].place;
  return row < 0 ? nullptr : &step.side.in.get<float>(row, 0);
}

// One column of one token, as its terms come in.
class SideSum {
 public:
  FERRY_HD SideSum(const CombineStep& step, i32 token, i32 column)
      : step_(step),
        owner_(step.side.from_owners ? step.route.seats[step.route.slot_at(token, column)].rank : -1) {}

  FERRY_HD void add(i32 rank, float value) {
    if (step_.side.from_owners) {
      if (rank == owner_) total_ = value;
      return;
    }
    if (const i32 node = step_.node_of(rank); node != node_) {
      total_ = total();
      in_node_ = 0.0F;
      node_ = node;
    }
    in_node_ += value;
  }

  [[nodiscard]] FERRY_HD float total() const { return step_.side.from_owners ? total_ : total_ + in_node_; }

 private:
  const CombineStep& step_;
  i32 owner_;
  i32 node_ = 0;
  float in_node_ = 0.0F;
  float total_ = 0.0F;
};

}  // namespace ferry
