#pragma once

#include "ops/moe/plan/counting.h"
#include "ops/moe/poison.h"

// The source layout needs no plan, because token t of rank r always has row r * capacity + t. A dispatch
// writes that row in the first bank of each rank that the token goes to. A combine reads it in their second
// banks.
namespace ferry {

// The same place in another rank's window.
template <class T>
FERRY_HD T* moved_to(const Window& window, const DeviceComm& comm, T* own) {
  return reinterpret_cast<T*>(&window.head()) + (own - reinterpret_cast<T*>(comm.base));
}

struct SourceDispatchStep {
  static constexpr Part kPart{.needs_bank = true, .views = Views::kOpens};
  static constexpr i32 kMostFlags = 64;

  CountStep count;    // for its header and its ids
  DispatchStep rows;  // its outputs are in this rank's bank, like the next two
  i32* out_ids = nullptr;
  float* out_weights = nullptr;
  Matrix weights;  // null if there are none
  i64* expert_load = nullptr;

  [[nodiscard]] FERRY_HD i32 capacity() const { return rows.route.group_rows; }
  [[nodiscard]] FERRY_HD i32 own_row(i32 token) const { return rows.comm.rank * capacity() + token; }

  // A rank raises so many at each peer. The number is fixed, so that a peer can wait before it has the
  // header.
  [[nodiscard]] FERRY_HD i32 flags() const {
    return static_cast<i32>(min<i64>(kMostFlags, rows.comm.layout.slots.source_bytes / kFlagSpacing));
  }
  [[nodiscard]] FERRY_HD static u64& flag(const Window& window, i32 source, i32 number) {
    return window.bank(0).row_from(source, 0, 0).flags[number];
  }
};

// One of the `capacity * topk` slots that a rank describes to every peer.
struct SourceSlot {
  Seat seat;
  float weight = 0.0F;
  bool is_bad = false;

  FERRY_HD static SourceSlot at(const SourceDispatchStep& step, i32 position) {
    const RouteTables& route = step.rows.route;
    const auto token = static_cast<i32>(static_cast<u32>(position) / static_cast<u32>(route.topk));
    const i32 slot = position - token * route.topk;
    SourceSlot found;
    if (token >= route.tokens) return found;
    found.weight = step.weights.data == nullptr ? 1.0F : step.weights.get<float>(token, slot);
    found.seat = seat_of_id(step.count, token, slot, found.is_bad);
    return found;
  }

  FERRY_HD void keep(const SourceDispatchStep& step, i32 position) const {
    const RouteTables& route = step.rows.route;
    if (position < route.tokens * route.topk) route.seats[position] = seat;
  }

  FERRY_HD void send(const SourceDispatchStep& step, i32 position, i32 peer, const Window& window,
                     const Seating& seating) const {
    const i32 at = step.own_row(0) * step.rows.route.topk + position;
    const bool is_there = seat.rank == peer;
    moved_to(window, step.rows.comm, step.out_ids)[at] = is_there ? seat.number - seating.first[peer] : -1;
    moved_to(window, step.rows.comm, step.out_weights)[at] = is_there ? weight : 0.0F;
  }
};

// Fast memory, shared by the thread group that ends a dispatch.
struct SourceCounts {
  i32 used_rows;
  i32 slots[kMaxExperts];  // that chose each local expert

  // A barrier must follow.
  FERRY_HD void clear(const ThreadGroup& threads, const SourceDispatchStep& step) {
    threads.for_each(step.rows.route.local_experts, [&](i32 expert) { slots[expert] = 0; });
    if (threads.index == 0) used_rows = 0;
  }
};

namespace detail {

FERRY_HD void blank_slots(const SourceDispatchStep& step, i32 row) {
  for_range(row * step.rows.route.topk, (row + 1) * step.rows.route.topk, 1, [&](i32 at) {
    step.out_ids[at] = -1;
    step.out_weights[at] = 0.0F;
  });
}

// True if the row is in use.
FERRY_HD bool count_slots(const SourceDispatchStep& step, i32 row, SourceCounts& counts) {
  constexpr i32 kBatch = 8;  // loads in flight
  const i32 topk = step.rows.route.topk;
  bool is_used = false;
  for_range(0, topk, kBatch, [&](i32 first) {
    i32 batch[kBatch];
    for (i32 i = 0; i < kBatch; ++i) batch[i] = first + i < topk ? step.out_ids[row * topk + first + i] : -1;
    for (const i32 expert : batch) {
      if (expert >= 0) ThreadGroup::add(counts.slots[expert], 1);
      is_used |= expert >= 0;
    }
  });
  return is_used;
}

FERRY_HD void write_summary(const ThreadGroup& threads, const SourceDispatchStep& step, i32 used_rows) {
  i32* cells = step.rows.summary;
  threads.for_each(summary::kCounts, [&](i32 at) { cells[at] = at <= summary::kNeeded ? used_rows : 0; });
  const i32 experts = step.rows.route.local_experts;
  threads.for_each(experts + 1, [&](i32 at) { cells[summary::kCounts + experts + at] = 0; });
}

}  // namespace detail

// Once every peer's flags are up. The route notes which rows are in use, because the caller may edit the ids.
template <class Reaches>
FERRY_HD void end_source_dispatch(const ThreadGroup& threads, const SourceDispatchStep& step, u64 number,
                                  SourceCounts& counts, Reaches reaches) {
  const RouteTables& route = step.rows.route;
  threads.for_each(route.rows, [&](i32 row) {
    const auto source = static_cast<i32>(static_cast<u32>(row) / static_cast<u32>(step.capacity()));
    if (!reaches(source)) [[unlikely]]
      detail::blank_slots(step, row);
    const bool is_used = detail::count_slots(step, row, counts);
    route.arrivals[row].index = is_used ? row : -1;
    if (is_used) ThreadGroup::add(counts.used_rows, 1);
  });
  ThreadGroup::sync();
  threads.for_each(route.local_experts, [&](i32 expert) {
    step.rows.summary[summary::kCounts + expert] = counts.slots[expert];
    if (step.expert_load != nullptr) ThreadGroup::add(step.expert_load[expert], i64{counts.slots[expert]});
  });
  detail::write_summary(threads, step, counts.used_rows);
  if (threads.index == 0) *route.head = {.identity = number, .exchange = step.rows.comm.tag};
}

// The experts then find no row in use, unless a peer's ids come late.
FERRY_HD void poison(const ThreadGroup& threads, const SourceDispatchStep& step) {
  const RouteTables& route = step.rows.route;
  threads.for_each(route.rows, [&](i32 row) { detail::blank_slots(step, row); });
  threads.for_each(route.local_experts,
                   [&](i32 expert) { step.rows.summary[summary::kCounts + expert] = 0; });
  detail::write_summary(threads, step, 0);
  if (threads.index == 0) *route.head = {};
}

// Its header is its only signal: it says that this rank's results are in `buffer`.
struct SourceCombineStep {
  static constexpr Part kPart{.needs_bank = true, .views = Views::kCloses};

  CombineStep sums;
  Matrix buffer;  // in this rank's second bank

  // False unless the route's dispatch was the last call to take the slots.
  [[nodiscard]] FERRY_HD bool has_open_views() const {
    const u64 identity = sums.route.head->identity;
    return identity == sums.comm.progress().views && identity != 0;
  }

  [[nodiscard]] FERRY_HD const std::byte* term_at(const Window& window, i32 token) const {
    return moved_to(window, sums.comm, buffer.at(sums.comm.rank * sums.route.group_rows + token, 0));
  }
};

// Comes before that step if the results are elsewhere, and copies the rows in use.
struct StagingJob {
  SourceCombineStep step;
};

FERRY_HD Header header_of(const SourceCombineStep& step) {
  Header header = step.sums.header;
  name_route(step.sums.comm, step.sums.route, *step.sums.route.head, header);
  if (!step.has_open_views()) header.fault = Fault::kFailedPlan;
  return header;
}

}  // namespace ferry
