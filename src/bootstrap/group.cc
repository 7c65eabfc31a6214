#include "ferry/group.h"

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {

Group::Group(int rank, int size, AllGather all_gather)
    : rank_(rank), size_(size), all_gather_(std::move(all_gather)) {
  if (rank < 0 || rank >= size) {
    throw InvalidValue(
        str_cat("rank is ", rank, " in a group of size ", size, "; it must be from 0 to size - 1"));
  }
  if (size > 1 && !all_gather_)
    throw InvalidValue(str_cat("a group of ", size, " ranks needs an all_gather"));
}

std::vector<std::string> Group::all_gather(const std::string& blob) const {
  if (size_ == 1) return {blob};
  std::vector<std::string> blobs = all_gather_(blob);
  if (std::ssize(blobs) != size_ || blobs[rank_] != blob) {
    throw InvalidValue(str_cat("rank ", rank_,
                               ": the group's all_gather must return one blob for each of the ", size_,
                               " ranks, in rank order"));
  }
  return blobs;
}

}  // namespace ferry
