#pragma once

#include "comm/membership/membership.h"
#include "core/tensor_checks.h"

// Checks of the arguments that every operation has. Each throws `InvalidValue`.
namespace ferry {

inline constexpr i64 kMostBytes = i64{1} << 50;

inline void check_options(const CommOptions& options, int ranks) {
  if (!options.refusal.empty()) throw InvalidValue(options.refusal);
  if (ranks > kMaxRanks) {
    throw InvalidValue(str_cat("the group's size is ", ranks, "; it must be from 1 to ", kMaxRanks,
                               ", so pass a group of only the ranks that share these experts"));
  }
  if (options.max_ranks) check_range("max_ranks", *options.max_ranks, ranks, kMaxRanks);
  check_range("arena_bytes", options.arena_bytes, 0, kMostBytes);
  if (options.num_sms) check_range("num_sms", *options.num_sms, 1, INT32_MAX);
  if (options.timeout_seconds && !(*options.timeout_seconds > 0)) {
    throw InvalidValue(
        str_cat("timeout is ", *options.timeout_seconds, "; it must be a positive number of seconds"));
  }
}

inline void check_ranks_to_mask(const std::vector<i64>& ranks, int size) {
  for (const i64 rank : ranks) check_range("an entry of ranks", rank, 0, size - 1);
}

inline void check_launch(const Launch& launch) {
  if (launch.num_sms) check_range("num_sms", *launch.num_sms, 1, INT32_MAX);
}

}  // namespace ferry
