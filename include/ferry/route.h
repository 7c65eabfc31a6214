#pragma once

#include <cstdint>

#include "ferry/tensor.h"

namespace ferry {

// How a dispatch arranges the rows that a rank receives.
enum class Layout : std::int32_t {
  kExpert,  // one row for each (token, slot), grouped by local expert
  kRank,    // one row for each token that chose any local expert
  kPadded,  // as `kExpert`, with the same number of rows set aside for every expert
  kSource,  // [ranks, capacity]: a fixed row for each token of each rank, in views of the window
};

struct RouteChecks;

// Where every row of one dispatch went. A plain value: it points into no window, many can be alive at once,
// and each serves any number of combines and further dispatches. One in the source layout serves one combine.
struct Route {
  Layout layout = Layout::kExpert;
  std::int32_t num_experts = 0;  // replicas and empty seats included, as in `local_experts`
  std::int32_t local_experts = 0;
  std::int32_t topk = 0;
  std::int32_t align = 1;
  std::int32_t tokens = 0;        // rows on the token side
  std::int32_t rows = 0;          // rows on the expert side, padding and unused capacity included
  std::int32_t group_rows = 0;    // padded layout: rows for each local expert; source layout: each rank
  std::int32_t max_arrivals = 0;  // tokens that `received` has room for
  std::uint64_t exchange = 0;     // identifies the exchange that made the route
  bool tried_slots = false;       // its dispatch was small enough for the decoding path on this rank

  // Opaque int32 tables on the exchange's device.
  Tensor sent;
  Tensor received;

  // A portable route also serves any other exchange in which this rank has the same place and the experts lie
  // alike, until that masks a rank. A padded one can be combined even then, less the masked ranks' rows.
  bool portable = false;
  bool by_ranks = false;   // it was made from a `RankChoice`
  bool in_blocks = false;  // its experts were dealt in consecutive blocks, whatever the placement
  std::int32_t rank = 0;
  std::int32_t ranks = 0;
  std::shared_ptr<const RouteChecks> checks;  // see extras.h
};

// How many int32 values the tables of such a route take.
struct RouteWords {
  std::int64_t sent;
  std::int64_t received;
};
[[nodiscard]] RouteWords words_of(const Route& route);

// Positions in the int32 tensor `Dispatched::summary`.
namespace summary {
inline constexpr int kRows = 0;    // rows in use, alignment included
inline constexpr int kNeeded = 1;  // rows that this rank (padded: its fullest expert) needed, fitting or not
inline constexpr int kOverflow = 2;  // 1 if any rank had too little room
inline constexpr int kCounts = 4;    // then one count for each local expert, then one more offset than that
}  // namespace summary

}  // namespace ferry
