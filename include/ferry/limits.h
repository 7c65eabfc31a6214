#pragma once

#include <cstdint>

namespace ferry {

inline constexpr int kMaxRanks = 256;     // on all nodes together
inline constexpr int kMaxNodeRanks = 72;  // the kernels for one node size their shared memory by it
inline constexpr int kMaxTopk = 32;
inline constexpr int kMaxExperts = 4096;  // also the seats on all ranks together
inline constexpr int kMaxBiases = 2;
inline constexpr std::int32_t kMaxHidden = 1 << 24;
inline constexpr std::int32_t kMaxSlotTokens = 1 << 16;  // for `ExchangeOptions::max_tokens`
inline constexpr std::int32_t kMaxRows = (1 << 30) - 1;  // a rank's tokens times top-k, and its received rows

}  // namespace ferry
