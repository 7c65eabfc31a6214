#pragma once

#include "protocol/board.h"
#include "protocol/ring.h"
#include "protocol/route_tables.h"
#include "protocol/team.h"

// The arguments of each kind of step: plain values, which a kernel takes as they are.
namespace ferry {

// This rank's place in the exchange.
struct Self {
  i32 rank = 0;
  i32 ranks = 1;
  std::byte* base = nullptr;
  WindowLayout layout;
  Board* board = nullptr;  // as the backend addresses it

  [[nodiscard]] FERRY_HD Window window() const { return {base, layout}; }
  [[nodiscard]] FERRY_HD Progress& progress() const { return window().head().progress; }
  [[nodiscard]] FERRY_HD Counted& counted() const { return window().head().counted; }
  [[nodiscard]] FERRY_HD Window window_of(i32 peer) const {
    return {window().head().tables.windows[peer], layout};
  }

  // Nothing is written to a masked rank, whose memory may be gone.
  [[nodiscard]] FERRY_HD bool reaches(i32 peer) const {
    return window().head().tables.windows[peer] != nullptr;
  }
};

// A refusal, a barrier, or the barrier that opens an admission.
struct EmptyStep {
  Self self;
  Header header;

  [[nodiscard]] FERRY_HD bool refuses() const { return header.signature.kind == StepKind::kRefusal; }
};

// Counts the rows bound for each expert and rank, swaps the counts, and finds where this rank's rows start.
struct CountStep {
  Self self;
  Header header;
  RouteTables route;
  Placement placement;
  Matrix ids;
  bool wide_ids = false;
  bool second_count = false;  // counts again without the rows that the first count found no room for
  u64 serial = 0;             // if not 0, the result goes to the board under this number
};

// Tells every rank which tokens it will get, which completes the route.
struct IndexStep {
  Self self;
  Header header;
  RouteTables route;
  Placement placement;
  Ring ring;
  Matrix weights;  // null if there are none
  std::byte* out_ids = nullptr;
  bool wide_ids = false;
  float* out_weights = nullptr;
  i32* summary = nullptr;
  i64* expert_load = nullptr;  // null for experts other than the exchange's own
};

struct DispatchStep {
  Self self;
  Header header;
  RouteTables route;
  RowFormat format;  // as the rows travel
  Ring ring;
  DType in_dtype = DType::kFloat32;
  CastSpec cast;
  Matrix in;
  Matrix in_scales;
  Matrix out;
  Matrix out_scales;
  i32* summary = nullptr;  // emptied if the step fails; null when a route is reused
};

// Plans and moves in one step. If a peer chose the rings, it goes on to take the three steps that it holds.
struct SlotDispatchStep {
  Part part;
  bool plans = true;  // false for a route that is reused
  Header header;
  DispatchStep rows;
  CountStep count;
  IndexStep index;
};

// Holds back each block of an expert's rows until its signal has reached the threshold.
struct Gate {
  Matrix signals;  // [local experts, blocks]; null if there is no gate
  i32 block_rows = 1;
  i32 threshold = 1;

  [[nodiscard]] FERRY_HD i32& signal(i32 row, i32 group_rows) const {
    return signals.get<i32>(row / group_rows, row % group_rows / block_rows);
  }
};

enum class SlotUse : i32 { kNever, kIfRouteIsSmall, kAlways };

struct CombineStep {
  Self self;
  Header header;
  RouteTables route;
  RowFormat format;
  Ring ring;
  Part part;
  SlotUse slot_use = SlotUse::kNever;
  bool weighted = true;
  bool sums_own_in_place = false;  // this rank's own rows need not be sent
  Matrix in;
  Gate gate;
  i32 num_biases = 0;
  Matrix biases[kMaxBiases];
  Matrix out;

  [[nodiscard]] FERRY_HD bool in_slots(const RouteHead& head) const {
    return slot_use == SlotUse::kAlways || (slot_use == SlotUse::kIfRouteIsSmall && head.small != 0);
  }
};

// The route's state is read when a step runs, where a graph replay sees it afresh.
FERRY_HD void name_route(const Self& self, const RouteHead& head, Header& header) {
  header.signature.route = head.identity;
  if (head.identity <= self.progress().origin) header.fault = Fault::kFailedRoute;
}

FERRY_HD Header header_of(const DispatchStep& step) {
  Header header = step.header;
  name_route(step.self, *step.route.head, header);
  header.panel_items = step.route.tokens;
  return header;
}

FERRY_HD Header header_of(const SlotDispatchStep& step) {
  Header header = step.header;
  if (!step.plans) name_route(step.rows.self, *step.rows.route.head, header);
  return header;
}

// `piece_columns` is what the rank would send through the slots.
FERRY_HD Header header_of(const CombineStep& step, const RouteHead& head, i32 piece_columns) {
  Header header = step.header;
  name_route(step.self, head, header);
  header.panel_items = head.terms;
  header.piece_columns = step.in_slots(head) ? piece_columns : 0;
  return header;
}

}  // namespace ferry
