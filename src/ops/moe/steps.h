#pragma once

#include "core/thread_group.h"
#include "device/addend.h"
#include "device/casts.h"
#include "ops/moe/compat/provenance.h"
#include "ops/moe/latency/metadata.h"
#include "ops/moe/plan/route_tables.h"
#include "ops/moe/signature.h"
#include "protocol/ring.h"

// The arguments of each kind of step: plain values, which a kernel takes as they are.
namespace ferry {

// A ring must hold one panel from every rank that a token can go to, or its sum could wait for its own
// credit.
inline i64 least_ring_bytes(int ranks) { return max(min(ranks, kMaxTopk), 2) * i64{kMaxPanelBytes}; }

// A dispatch stages each token once and a combine each term, so a dispatch needs less, and stays in cache.
inline i64 ring_bytes_for(Opcode kind, i64 ring_bytes) {
  return kind == Opcode::kDispatch ? max<i64>(ring_bytes / 3, 2 * kMaxPanelBytes) : ring_bytes;
}

// Counts the rows bound for each expert and rank, swaps the counts, and finds where this rank's rows start.
struct CountStep {
  DeviceComm comm;
  Header header;
  RouteTables route;
  Placement placement;
  Matrix ids;
  bool wide_ids = false;
  bool second_count = false;  // counts again without the rows that the first count found no room for
  u64 serial = 0;             // if not 0, the result goes to the control block under this number
  bool any_negative_id = false;
  const float* global_scale = nullptr;  // if it is in a tensor

  // Only if the route is `by_ranks`.
  Matrix chosen_ranks;
  const i32* given_counts = nullptr;
};

// Tells every rank which tokens it will get, which completes the route.
struct IndexStep {
  DeviceComm comm;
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
  bool by_last_slot = false;
  bool all_weights = false;
  bool tells_provenance = false;
  ProvenanceTables provenance;
  bool guessed = false;
};

struct DispatchStep {
  DeviceComm comm;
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
  bool guessed = false;
};

// A step whose room was `guessed` before the count is not taken if that is too little. The host queues it
// again, and its peers only see it come later.
template <class Step>
FERRY_HD bool was_guessed_short(const Step& step) {
  return step.guessed && moe_state(step.comm).counted.rows > step.route.rows;
}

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
struct ReadyFlags {
  Matrix signals;  // [local experts, blocks]; null if there are none
  i32 block_rows = 1;
  i32 threshold = 1;

  [[nodiscard]] FERRY_HD i32& signal(i32 row, i32 group_rows) const {
    return signals.get<i32>(row / group_rows, row % group_rows / block_rows);
  }
};

// Values that go home beside each term's first panel. See side_values.h.
struct Side {
  i32 width = 0;   // 0 if there are none
  i32 offset = 0;  // in a slot of the ring
  bool from_owners = false;
  Matrix in;
  float* out = nullptr;
};

enum class SlotUse : i32 { kNever, kIfRouteIsSmall, kAlways };

struct CombineStep {
  DeviceComm comm;
  Header header;
  RouteTables route;
  Matrix weights;  // padded layout: [tokens, topk]; null if all are 1
  RowFormat format;
  Ring ring;
  Part part;
  SlotUse slot_use = SlotUse::kNever;
  bool weighted = true;
  bool sums_own_in_place = false;  // this rank's own rows need not be sent
  bool adds_to_out = false;        // `out` is one of the biases
  bool widens = false;             // `out` is FP32, and the rows are not
  Matrix in;
  ReadyFlags ready_flags;
  i32 num_biases = 0;
  Matrix biases[kMaxBiases];
  Matrix out;
  Matrix ids;  // padded layout: a negative one leaves its slot out; null if none does
  bool wide_ids = false;
  bool log_format = false;
  bool casts = false;        // the terms travel as FP8, which `format` describes
  bool sums_by_node = true;  // if the ranks are on several
  i32 node_ranks = 0;
  Side side;

  [[nodiscard]] FERRY_HD bool encodes_terms() const { return log_format || casts; }
  [[nodiscard]] FERRY_HD i32 node_of(i32 rank) const { return node_ranks == 0 ? 0 : rank / node_ranks; }
  [[nodiscard]] FERRY_HD bool leaves_out(i32 token, i32 slot) const {
    return ids.data != nullptr && id_at(ids, wide_ids, token, slot) < 0;
  }
  [[nodiscard]] FERRY_HD float weight(i32 token, i32 slot) const {
    return weights.data == nullptr ? 1.0F : weights.get<float>(token, slot);
  }

  // The side's columns whose top-k slots went to `rank`.
  [[nodiscard]] FERRY_HD u32 columns_owned_by(i32 rank, i32 token) const {
    u32 columns = 0;
    for_range(0, side.width, 1, [&](i32 column) {
      columns |= (route.seats[route.slot_at(token, column)].rank == rank ? 1U : 0U) << column;
    });
    return columns;
  }

  [[nodiscard]] FERRY_HD bool in_slots(const RouteHead& head) const {
    return slot_use == SlotUse::kAlways || (slot_use == SlotUse::kIfRouteIsSmall && head.small != 0);
  }
};

// The route's state is read when a step runs, where a graph replay sees it afresh.
// If `skips_masked`, the step copes with ranks that were masked after the route was made.
FERRY_HD void name_route(const DeviceComm& comm, const RouteTables& route, const RouteHead& head,
                         Header& header, bool skips_masked = false) {
  moe_signature(header).route = head.identity;
  moe_signature(header).route_exchange = head.exchange;
  const Progress& progress = comm.progress();
  const u64 void_up_to = route.portable && skips_masked ? progress.admission : progress.origin;
  // Another exchange's steps say nothing of when the route was made.
  if (head.identity <= void_up_to || (head.exchange != comm.tag && void_up_to != 0))
    header.fault = Fault::kFailedPlan;
  if (route.checked && progress.plan_fault != Fault::kNone) header.fault = progress.plan_fault;
}

// A scale in a tensor is read when the step runs, too.
FERRY_HD Header with_global_scale(Header header, const float* scale) {
  if (scale != nullptr) moe_signature(header).global_scale = *scale;
  return header;
}

FERRY_HD Header header_of(const CountStep& step) { return with_global_scale(step.header, step.global_scale); }

FERRY_HD Header header_of(const DispatchStep& step) {
  Header header = with_global_scale(step.header, step.cast.global_scale_at);
  name_route(step.comm, step.route, *step.route.head, header);
  header.panel_items = step.route.tokens;
  return header;
}

FERRY_HD Header header_of(const SlotDispatchStep& step) {
  Header header = with_global_scale(step.header, step.rows.cast.global_scale_at);
  if (!step.plans) name_route(step.rows.comm, step.rows.route, *step.rows.route.head, header);
  return header;
}

// `piece_columns` is what the rank would send through the slots.
FERRY_HD Header header_of(const CombineStep& step, const RouteHead& head, i32 piece_columns) {
  Header header = step.header;
  name_route(step.comm, step.route, head, header, step.route.padded());
  header.panel_items = step.route.by_slot ? step.route.tokens * step.route.topk : head.terms;
  header.piece_columns = step.in_slots(head) ? piece_columns : 0;
  return header;
}

// See `Exchange::reduce`.
struct ReduceJob {
  Matrix in;
  Matrix slots;  // i32 [tokens, topk]: each slot's row of `in`
  Matrix out;
  DType dtype = DType::kFloat32;
  i32 in_rows = 0;
  i32 tokens = 0;
  i32 topk = 0;
  i32 columns = 0;

  // Null for a slot with no row here.
  [[nodiscard]] FERRY_HD Addend addend(i32 token, i32 slot) const {
    const i32 row = slots.get<i32>(token, slot);
    return row >= 0 && row < in_rows ? Addend::of(in, row, {}) : Addend{};
  }
};

}  // namespace ferry
