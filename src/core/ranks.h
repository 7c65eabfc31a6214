#pragma once

#include <vector>

#include "core/function_ref.h"

namespace ferry {

// Rising.
inline std::vector<int> ranks_where(int ranks, FunctionRef<bool(int)> holds) {
  std::vector<int> found;
  for (int rank = 0; rank < ranks; ++rank) {
    if (holds(rank)) found.push_back(rank);
  }
  return found;
}

}  // namespace ferry
