#include "backends/cpu/manifest_writer.h"
#include "backends/cpu/pieces.h"
#include "backends/cpu/steps.h"
#include "protocol/manifest_reader.h"

namespace ferry::cpu {
namespace {

class SlotDispatch {
 public:
  SlotDispatch(const SlotDispatchStep& step, Meeting& meeting, Tools& tools)
      : step_(step),
        rows_(step.rows),
        self_(rows_.self),
        route_(rows_.route),
        format_(rows_.format),
        meeting_(meeting),
        tools_(tools),
        manifests_(step, tools.counts.seating, tools.counts.ledger, meeting.standing().bank(),
                   meeting.headers()) {}

  void run() {
    const bool sends = step_.part.sends();
    if (sends && !plan()) return;
    // After a failure, a slower peer may still be writing that step's rows, until its header comes.
    const bool meets_first = !sends || pushes_direct() || !meeting_.standing().follows_agreement;
    if (meets_first && !meet()) return;
    for (i32 token = 0; sends && meeting_.may_write_banks() && token < route_.tokens; ++token) send(token);
    meeting_.say_served();
    if (!step_.part.receives() || (!meets_first && !meet())) return;

    if (step_.plans) {
      manifests_.write_slots({});
      manifests_.write_arrivals({});
      manifests_.write_terms({}, meeting_.number());
      manifests_.write_summary({});
    }
    for (i32 expert = 0; expert < route_.local_experts && rows_.header.signature.align > 1; ++expert) {
      zero_gap(rows_, manifests_.gap(expert));
    }
    meeting_.drive_through(manifests_.arrivals(), [&](i32 arrival) { return receive(arrival); });
  }

 private:
  [[nodiscard]] bool pushes_direct() const { return step_.header.exposure.exposed(); }
  [[nodiscard]] const Exposure& exposure_of(i32 peer) const { return meeting_.headers()[peer].exposure; }

  // A rank that writes into a peer's output must first wait for the tallies. Only one that exposes its own
  // does.
  [[nodiscard]] bool is_direct(i32 peer) const { return pushes_direct() && exposure_of(peer).exposed(); }

  bool plan() {
    Header header = header_of(step_);
    header.piece_columns = format_.halved(0).panel_columns;
    if (!meeting_.await_bank(header)) return false;
    if (meeting_.may_write_banks()) {
      write_manifests(step_, meeting_, tools_.counts.ledger.totals(), tools_.drafts, header);
    }
    meeting_.publish(header);
    return true;
  }

  // Waits for every header, and adds up the tallies.
  bool meet() {
    if (!meeting_.collect()) return false;
    if (step_.part.phase == Phase::kSend) return true;
    auto& [seating, ledger] = tools_.counts;
    seating.load({}, step_.count.placement);
    manifests_.add_tallies({});
    meeting_.set_outcome(ledger.outcome);
    if (!meeting_.fine()) ledger.report_overflow({}, self_);
    return meeting_.fine();
  }

  void send(i32 token) {
    meeting_.note_progress();
    std::array<RowPlace, kMaxTopk> rows{};
    std::array<std::pair<i32, u64*>, kMaxTopk> flags{};
    std::size_t row_count = 0;
    std::size_t flag_count = 0;
    for (const Pick& pick :
         std::span(meeting_.bank_of(self_.rank).picks() + route_.slot_at(token, 0), route_.topk)) {
      if (!pick.seat.taken()) continue;
      const bool first_on_rank = pick.term >= 0;
      if (const i32 peer = pick.seat.rank; is_direct(peer)) {
        const i32 row = first_on_rank || route_.padded() ? manifests_.row_of(pick) : -1;
        if (row >= 0) rows[row_count++] = self_.window_of(peer).exposed_row(exposure_of(peer), row);
      } else if (first_on_rank) {
        const RowSlot slot = meeting_.bank_of(pick.seat.rank).token(self_.rank, token, format_.slot_bytes);
        std::byte* data = meeting_.writable(pick.seat.rank, slot.data, format_.whole().bytes());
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
    for (const auto& [rank, flag] : std::span(flags.data(), flag_count)) meeting_.raise_flag(rank, *flag);
  }

  bool receive(i32 arrival) {
    const ManifestReader::Listed listed = manifests_.listed(arrival);
    if (is_direct(listed.source)) return true;
    const RowSlot slot =
        meeting_.bank_of(self_.rank).token(listed.source, listed.entry->token, format_.slot_bytes);
    if (!meeting_.is_raised(slot.flag(0))) return false;
    const RowPlace from = place_of(slot, format_);
    Places places(format_, format_.whole());
    if (!route_.by_expert()) places.add_row(RowPlace::of(rows_.out, rows_.out_scales, arrival));
    for (i32 number = 0; number < route_.topk && route_.by_expert(); ++number) {
      if (!has_bit(listed.entry->slots, number)) continue;
      const i32 row = manifests_.row_of(listed.source, listed.choices[number]);
      if (row >= 0) places.add_row(RowPlace::of(rows_.out, rows_.out_scales, row));
    }
    places.fill(tools_.math.cached, {from.values, from.scales});
    return true;
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const Self& self_;
  const RouteTables& route_;
  const RowFormat& format_;
  Meeting& meeting_;
  Tools& tools_;
  ManifestReader manifests_;
};

}  // namespace

void dispatch_through_slots(const SlotDispatchStep& step, Tools& tools) {
  Meeting meeting(step.rows.self, tools.waiting, step.header, step.part);
  if (meeting.fine()) SlotDispatch(step, meeting, tools).run();
  meeting.release_exposed(true);
  leave_outputs({}, step, meeting.outcome());
  meeting.finish();
  if (meeting.outcome() != Outcome::kRetry) return;
  count(step.count, tools);
  index(step.index, tools);
  dispatch_through_rings(step.rows, tools);
}

}  // namespace ferry::cpu
