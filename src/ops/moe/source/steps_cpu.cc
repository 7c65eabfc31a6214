#include "ops/moe/cpu_pieces.h"
#include "ops/moe/cpu_steps.h"

namespace ferry::cpu {
namespace {

using TokenRanks = std::array<i32, kMaxTopk>;

// Each once, rising.
std::span<const i32> ranks_of(const RouteTables& route, i32 token, TokenRanks& ranks) {
  auto* end = ranks.begin();
  for (const Seat seat : std::span(route.seats + route.slot_at(token, 0), route.topk)) {
    if (seat.taken()) *end++ = seat.rank;
  }
  std::sort(ranks.begin(), end);
  return {ranks.begin(), std::unique(ranks.begin(), end)};
}

Header keep_slots(const SourceDispatchStep& step) {
  Header header = header_of(step.count);
  for (i32 position = 0; position < step.rows.route.tokens * step.rows.route.topk; ++position) {
    const SourceSlot slot = SourceSlot::at(step, position);
    slot.keep(step, position);
    if (slot.is_bad && header.fault == Fault::kNone) report_bad_id(step.count, position, header);
  }
  return header;
}

void send_slots(const SourceDispatchStep& step, Seating& seating) {
  const DeviceComm& comm = step.rows.comm;
  seating.load({}, step.count.placement);
  for (i32 position = 0; position < step.capacity() * step.rows.route.topk; ++position) {
    const SourceSlot slot = SourceSlot::at(step, position);
    for (i32 peer = 0; peer < comm.ranks; ++peer) {
      if (comm.reaches(peer)) slot.send(step, position, peer, comm.window_of(peer), seating);
    }
  }
}

void send_token(const SourceDispatchStep& step, Tools& tools, i32 token) {
  const DispatchStep& rows = step.rows;
  const RowPlace own = RowPlace::of(rows.out, rows.out_scales, step.own_row(token));
  TokenRanks room{};
  const std::span ranks = ranks_of(rows.route, token, room);
  for (i32 index = 0; index < rows.format.panels && !ranks.empty(); ++index) {
    const Panel panel = rows.format.panel(index);
    Places places(rows.format, panel);
    for (const i32 rank : ranks) {
      const Window window = rows.comm.window_of(rank);
      places.add_row({moved_to(window, rows.comm, own.values), moved_to(window, rows.comm, own.scales),
                      own.scale_stride});
    }
    places.fill(tools.math.cached, pack(rows, tools.math, token, panel, &tools.spare_panel[0]));
  }
}

void dispatch_by_source(const SourceDispatchStep& step, StepContext& context, Tools& tools) {
  const DeviceComm& comm = step.rows.comm;
  if (!context.announce(keep_slots(step))) return;
  if (context.step_state().awaits_headers_before_writing() && !context.collect()) return;
  send_slots(step, tools.counts.seating);
  for (i32 token = 0; token < step.rows.route.tokens; ++token) {
    context.note_progress();
    send_token(step, tools, token);
  }
  // One of the flags is enough among CPUs.
  for (i32 peer = 0; peer < comm.ranks; ++peer) {
    if (comm.reaches(peer))
      context.raise_flag(peer, SourceDispatchStep::flag(comm.window_of(peer), comm.rank, 0));
  }
  const auto has_sent = [&](i32 peer) {
    return !comm.reaches(peer) || context.is_raised(SourceDispatchStep::flag(comm.window(), peer, 0));
  };
  if (!context.collect() || !context.drive_through(comm.ranks, has_sent)) return;
  SourceCounts counts;  // NOLINT(cppcoreguidelines-pro-type-member-init): `clear` does what is needed
  counts.clear({}, step);
  end_source_dispatch({}, step, context.number(), counts, [&](i32 peer) { return comm.reaches(peer); });
}

void sum_source_token(const SourceCombineStep& step, const RowMath& math, i32 token) {
  const CombineStep& sums = step.sums;
  const Panel row = sums.format.whole();
  std::array<Addend, kMaxAddends> addends{};
  std::size_t count = 0;
  for (const Matrix& bias : std::span(&sums.biases[0], sums.num_biases))
    addends[count++] = Addend::of(bias, token, row);
  TokenRanks room{};
  for (const i32 rank : ranks_of(sums.route, token, room))
    addends[count++] = {step.term_at(sums.comm.window_of(rank), token), sums.format.element_bytes, 1.0F};
  write_whole_sum(sums, math, {addends.data(), count}, token);
}

bool is_any_revoked(const DeviceComm& comm, const StepState& step_state) {
  std::atomic_thread_fence(std::memory_order_acquire);  // pairs with the fence in `revoke_exposed`
  for (i32 peer = 0; peer < comm.ranks; ++peer) {
    if (comm.reaches(peer) && step_state.is_revocation(load_acquire(comm.window().head().done[peer])))
      return true;
  }
  return false;
}

}  // namespace

void take(const SourceDispatchStep& step, Tools& tools) {
  StepContext context(step.rows.comm, tools.waiting, step.count.header, SourceDispatchStep::kPart);
  if (context.fine()) dispatch_by_source(step, context, tools);
  if (!context.fine()) poison({}, step);
  context.finish();
}

void take(const StagingJob& job, Tools& tools) {
  const CombineStep& sums = job.step.sums;
  if (!job.step.has_open_views()) return;
  for (i32 row = 0; row < sums.route.rows; ++row) {
    if (sums.route.arrivals[row].index >= 0)
      write_whole_term(sums, tools.math, row, job.step.buffer.row(row));
  }
}

void take(const SourceCombineStep& step, Tools& tools) {
  const CombineStep& sums = step.sums;
  StepContext context(sums.comm, tools.waiting, sums.header, SourceCombineStep::kPart);
  if (context.announce(header_of(step)) && context.collect()) {
    for (i32 token = 0; token < sums.route.tokens; ++token) {
      context.note_progress();
      sum_source_token(step, tools.math, token);
    }
    if (is_any_revoked(sums.comm, context.step_state())) context.set_outcome(Outcome::kAborted);
  }
  if (!context.fine()) poison({}, sums, context.outcome());
  context.finish();
}

}  // namespace ferry::cpu
