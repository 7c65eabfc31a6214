#include "ops/moe/cpu_pieces.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/term_groups.h"

namespace ferry::cpu {
namespace {

class SlotCombine {
 public:
  SlotCombine(const CombineStep& step, StepContext& context, Tools& tools)
      : step_(step),
        comm_(step.comm),
        route_(step.route),
        row_(step.format.whole()),
        context_(context),
        tools_(tools) {}

  void run() {
    const bool sends = step_.part.sends();
    if (sends) {
      const Header header = header_of(step_, *route_.head, step_.format.halved(0).panel_columns);
      if (!context_.await_bank(header)) return;
      context_.publish(header);
    }
    const bool meets_first = !sends || context_.step_state().awaits_headers_before_writing();
    if (meets_first && !context_.collect_peers(step_, &tools_.peers[0])) return;
    if (sends && context_.may_write_banks() && !step_.header.exposure.exposed() && !send_terms()) return;
    context_.send_end_of_step();
    if (!step_.part.receives() || (!meets_first && !context_.collect_peers(step_, &tools_.peers[0]))) return;
    context_.drive_through(route_.tokens, [&](i32 token) { return sum_token(token); });
  }

 private:
  bool send_terms() {
    if (!route_.padded()) {
      return context_.drive_through(route_.head->arrivals, [&](i32 position) {
        const Arrival& arrival = route_.arrivals[position];
        if (!route_.by_slot) return send({arrival.index, arrival.source, arrival.term});
        for (i32 slot = 0; slot < route_.topk; ++slot) {
          const i32 row = route_.slots[route_.slot_at(arrival.index, slot)].place;
          if (row >= 0) send({row, arrival.source, route_.first_term(arrival.token) + slot});
        }
        return true;
      });
    }
    const auto send_row = [&](i32 number) { return send(route_.origins[number]); };
    return context_.drive_through(route_.head->origins, send_row, step_.ready_flags.signals.data != nullptr);
  }

  // Unless terms are by slot, `row` is the arrival's index. False if the row is not ready yet.
  bool send(const Origin& origin) {
    if (!comm_.reaches(origin.source)) return true;
    const Bank bank = context_.bank_of(origin.source);
    const i32 slot_bytes = step_.format.slot_bytes;
    if ((origin.source == comm_.rank && step_.sums_own_in_place) || !bank.holds_row(origin.term, slot_bytes))
      return true;
    const ReadyFlags& ready_flags = step_.ready_flags;
    if (ready_flags.signals.data != nullptr &&
        load_acquire(ready_flags.signal(origin.row, route_.group_rows)) < ready_flags.threshold)
      return false;

    const RowSlot slot = bank.row(origin.term, slot_bytes);
    std::byte* place = context_.channel(origin.source).reserve(slot.data, row_.bytes());
    write_whole_term(step_, tools_.math, origin.row, place);
    context_.raise_flag(origin.source, slot.flag(0));
    return true;
  }

  bool sum_token(i32 token) {
    std::size_t count = 0;
    for (const Matrix& bias : std::span(&step_.biases[0], step_.num_biases))
      addends_[count++] = Addend::of(bias, token, row_);
    const i32 begin = route_.first_term(token);
    for (i32 number = begin; number < route_.first_term(token + 1); ++number) {
      const Term term = route_.term(number);
      if (term.rank < 0 || !comm_.reaches(term.rank) || step_.leaves_out(token, number - begin)) continue;
      ranks_[count - step_.num_biases] = term.rank;
      const float weight = step_.weight(token, number - begin);
      if (const PeerView& peer = tools_.peers[term.rank]; peer.direct) {
        addends_[count++] = Addend::of(peer.rows, term.index, row_, weight);
        continue;
      }
      const RowSlot slot = context_.bank_of(comm_.rank).row(number, step_.format.slot_bytes);
      if (!context_.is_raised(slot.flag(0))) return false;
      addends_[count++] = {slot.data, step_.format.element_bytes, weight};
    }
    const std::span addends(addends_.data(), count);
    if (context_.net() != nullptr && !route_.by_slot) {
      sum_by_nodes(addends, token);
    } else {
      write_whole_sum(step_, tools_.math, addends, token);
    }
    return true;
  }

  // Each term has come by itself, but the bits must be those of the rings, where nodes sum their own.
  void sum_by_nodes(std::span<const Addend> rows, i32 token) const {
    const std::size_t terms = rows.size() - step_.num_biases;
    const TermGroups groups(step_, context_.net(), std::span(ranks_.data(), terms));
    for (i32 index = 0; index < step_.format.panels; ++index) {
      const Panel panel = step_.format.panel(index);
      std::array<Addend, kMaxAddends> addends{};
      std::ranges::transform(rows, addends.begin(), [&](const Addend& row) {
        return Addend{row.data + i64{panel.first_column} * row.stride, row.stride, row.weight};
      });
      const std::size_t count =
          groups.sum(tools_.math, step_, std::span(addends).subspan(step_.num_biases, terms), panel.columns,
                     &tools_.node_sums[0]);
      write_sum(step_, tools_.math.cached, {addends.data(), step_.num_biases + count}, token, panel);
    }
  }

  const CombineStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  Panel row_;
  StepContext& context_;
  Tools& tools_;
  std::array<Addend, kMaxAddends> addends_{};
  std::array<i32, kMaxTopk> ranks_{};  // of the addends that follow the biases
};

}  // namespace

void combine_through_slots(const CombineStep& step, Tools& tools) {
  StepContext context(step.comm, tools.waiting, step.header, step.part);
  if (context.fine()) SlotCombine(step, context, tools).run();
  context.release_exposed(false);
  if (!context.fine()) poison({}, step, context.outcome());
  context.finish();
}

}  // namespace ferry::cpu
