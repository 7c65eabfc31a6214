#include "ops/moe/cpu_pieces.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/latency/metadata_reader.h"
#include "ops/moe/latency/metadata_writer_cpu.h"

namespace ferry::cpu {
namespace {

class SlotDispatch {
 public:
  SlotDispatch(const SlotDispatchStep& step, StepContext& context, Tools& tools)
      : step_(step),
        rows_(step.rows),
        comm_(rows_.comm),
        route_(rows_.route),
        format_(rows_.format),
        context_(context),
        tools_(tools),
        metadata_(step, tools.counts.seating, tools.counts.prefix_sums, context.step_state().bank(),
                  context.headers()) {}

  void run() {
    const bool sends = step_.part.sends();
    if (sends && !plan()) return;
    const bool meets_first =
        !sends || pushes_direct() || context_.step_state().awaits_headers_before_writing();
    if (meets_first && !meet()) return;
    for (i32 token = 0; sends && context_.may_write_banks() && token < route_.tokens; ++token) send(token);
    context_.send_end_of_step();
    if (!step_.part.receives() || (!meets_first && !meet())) return;

    if (step_.plans) {
      metadata_.write_slots({});
      metadata_.write_arrivals({});
      metadata_.write_terms({}, context_.number());
      metadata_.write_summary({});
    }
    for (i32 expert = 0; expert < route_.local_experts && moe_signature(rows_.header).align > 1; ++expert) {
      zero_gap(rows_, metadata_.gap(expert));
    }
    context_.drive_through(metadata_.arrivals(), [&](i32 arrival) { return receive(arrival); });
  }

 private:
  [[nodiscard]] bool pushes_direct() const { return step_.header.exposure.exposed(); }
  [[nodiscard]] const Exposure& exposure_of(i32 peer) const { return context_.headers()[peer].exposure; }

  // A rank that writes into a peer's output must first wait for the histograms. Only one that exposes its own
  // does.
  [[nodiscard]] bool is_direct(i32 peer) const { return pushes_direct() && exposure_of(peer).exposed(); }

  bool plan() {
    Header header = header_of(step_);
    header.piece_columns = format_.halved(0).panel_columns;
    if (!context_.await_bank(header)) return false;
    if (context_.may_write_banks()) {
      write_metadata(step_, context_, tools_.counts.prefix_sums.totals(), tools_.staged_metadata, header);
    }
    context_.publish(header);
    return true;
  }

  // Waits for every header, and adds up the histograms.
  bool meet() {
    if (!context_.collect()) return false;
    if (step_.part.phase == Phase::kSend) return true;
    auto& [seating, prefix_sums] = tools_.counts;
    seating.load({}, step_.count.placement);
    metadata_.add_histograms({});
    context_.set_outcome(prefix_sums.outcome);
    if (!context_.fine()) prefix_sums.report_overflow({}, comm_);
    return context_.fine();
  }

  void send(i32 token) {
    context_.note_progress();
    std::array<RowPlace, kMaxTopk> rows{};
    std::array<std::pair<i32, u64*>, kMaxTopk> flags{};
    std::size_t row_count = 0;
    std::size_t flag_count = 0;
    for (const SentTopk& pick :
         std::span(picks_in(context_.bank_of(comm_.rank)) + route_.slot_at(token, 0), route_.topk)) {
      if (!pick.seat.taken()) continue;
      const bool first_on_rank = pick.term >= 0;
      if (const i32 peer = pick.seat.rank; is_direct(peer)) {
        const i32 row = first_on_rank || route_.padded() ? metadata_.row_of(pick) : -1;
        if (row >= 0) rows[row_count++] = comm_.window_of(peer).exposed_row(exposure_of(peer), row);
      } else if (first_on_rank) {
        const RowSlot slot = context_.bank_of(pick.seat.rank).row_from(comm_.rank, token, format_.slot_bytes);
        std::byte* data = context_.channel(pick.seat.rank).reserve(slot.data, format_.whole().bytes());
        rows[row_count++] = place_of({data, slot.flags}, format_);
        flags[flag_count++] = {pick.seat.rank, slot.flags};
      }
    }
    for (i32 index = 0; index < format_.panels && row_count > 0; ++index) {
      const Panel panel = format_.panel(index);
      Places places(format_, panel);
      for (const RowPlace& row : std::span(rows.data(), row_count)) places.add_row(row);
      places.fill(tools_.math.cached, pack(rows_, tools_.math, token, panel, &tools_.spare_panel[0]));
    }
    for (const auto& [rank, flag] : std::span(flags.data(), flag_count)) context_.raise_flag(rank, *flag);
  }

  bool receive(i32 arrival) {
    const MetadataReader::Listed listed = metadata_.listed(arrival);
    if (is_direct(listed.source)) return true;
    const RowSlot slot =
        context_.bank_of(comm_.rank).row_from(listed.source, listed.entry->token, format_.slot_bytes);
    if (!context_.is_raised(slot.flag(0))) return false;
    const RowPlace from = place_of(slot, format_);
    Places places(format_, format_.whole());
    if (!route_.by_expert()) places.add_row(RowPlace::of(rows_.out, rows_.out_scales, arrival));
    for (i32 number = 0; number < route_.topk && route_.by_expert(); ++number) {
      if (!has_bit(listed.entry->slots, number)) continue;
      const i32 row = metadata_.row_of(listed.source, listed.choices[number]);
      if (row >= 0) places.add_row(RowPlace::of(rows_.out, rows_.out_scales, row));
    }
    places.fill(tools_.math.cached, {from.values, from.scales});
    return true;
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  const RowFormat& format_;
  StepContext& context_;
  Tools& tools_;
  MetadataReader metadata_;
};

}  // namespace

void take(const SlotDispatchStep& step, Tools& tools) {
  StepContext context(step.rows.comm, tools.waiting, step.header, step.part);
  if (context.fine()) SlotDispatch(step, context, tools).run();
  context.release_exposed(true);
  leave_outputs({}, step, context.outcome());
  context.finish();
  if (context.outcome() != Outcome::kRetry) return;
  take(step.count, tools);
  take(step.index, tools);
  take(step.rows, tools);
}

}  // namespace ferry::cpu
