#pragma once

#include "core/thread_group.h"
#include "ops/moe/plan/route_tables.h"

namespace ferry {

// A cell of `source_runs`: where one source's rows start in a group, and how many of them fit.
FERRY_HD i64 source_run(i32 first, i32 end, i32 group_rows) {
  return i64{first} << 32 | max(0, min(end, group_rows) - first);
}

// The outputs that `ferry::Provenance` asks for. Each is null unless it is wanted.
struct ProvenanceTables {
  i32* row_tokens = nullptr;
  i32* arrivals = nullptr;
  i32* source_ends = nullptr;
  i64* source_runs = nullptr;
  i32* token_rows = nullptr;
  i32* load = nullptr;
  i32* expert_ends = nullptr;
  std::byte* ids_copy = nullptr;
  i32 arrival_rows = 0;  // those that are not in use hold -1
  i32 source_ends_stride = 1;
  i32 source_stride = 0;

  static constexpr i32 kFixedColumns = 2;  // of `arrivals`, before one for each top-k slot

  // `slots` are those whose experts are on this rank.
  FERRY_HD void note_arrival(const RouteTables& route, i32 index, i32 source, i32 token, u32 slots) const {
    if (row_tokens != nullptr && !route.by_expert()) row_tokens[index] = token;
    if (index >= arrival_rows) return;
    arrival(route, index)[0] = source * source_stride + token;
    arrival(route, index)[1] = source * route.topk + last_bit(slots);
  }

  FERRY_HD void note_slot(const RouteTables& route, i32 index, i32 token, i32 number, i32 place) const {
    if (row_tokens != nullptr && route.by_expert() && place >= 0) row_tokens[place] = token;
    if (index < arrival_rows) arrival(route, index)[kFixedColumns + number] = place;
  }

  // `source_begin` has the first arrival from each rank, and then their number.
  FERRY_HD void note_sources(const ThreadGroup& threads, const RouteTables& route, const i32* source_begin,
                             i32 ranks) const {
    if (source_ends != nullptr)
      threads.for_each(ranks,
                       [&](i64 rank) { source_ends[rank * source_ends_stride] = source_begin[rank + 1]; });
    blank_arrivals_from(threads, route, source_begin[ranks]);
  }

  // After a failure, nothing came from anywhere.
  FERRY_HD void clear(const ThreadGroup& threads, const RouteTables& route, i32 ranks) const {
    if (source_ends != nullptr)
      threads.for_each(ranks, [&](i64 rank) { source_ends[rank * source_ends_stride] = 0; });
    if (source_runs != nullptr)
      threads.for_each(route.local_experts * ranks, [&](i32 at) { source_runs[at] = 0; });
    if (expert_ends != nullptr) threads.for_each(route.local_experts, [&](i32 at) { expert_ends[at] = 0; });
    blank_arrivals_from(threads, route, 0);
  }

 private:
  [[nodiscard]] FERRY_HD i32* arrival(const RouteTables& route, i64 index) const {
    return arrivals + index * (kFixedColumns + route.topk);
  }

  FERRY_HD void blank_arrivals_from(const ThreadGroup& threads, const RouteTables& route, i32 first) const {
    const i64 width = kFixedColumns + route.topk;
    for_range(first * width + threads.index, arrival_rows * width, threads.size,
              [&](i64 at) { arrivals[at] = -1; });
  }
};

}  // namespace ferry
