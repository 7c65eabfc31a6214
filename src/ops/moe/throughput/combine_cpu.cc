#include "ops/moe/compat/side_values.h"
#include "ops/moe/cpu_pieces.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/term_groups.h"
#include "ops/moe/throughput/cpu_writer.h"

namespace ferry::cpu {
namespace {

class Combine {
 public:
  Combine(const CombineStep& step, StepContext& context, Tools& tools)
      : step_(step),
        comm_(step.comm),
        route_(step.route),
        context_(context),
        math_(tools.math),
        writer_(step, step.route.tokens, tools.math, tools.combine_staging, context.net() != nullptr),
        node_sums_(&tools.node_sums[0]),
        peers_(&tools.peers[0]) {}

  void run() {
    const i32 arrivals = step_.header.exposure.exposed() ? 0 : route_.head->arrivals;
    context_.drive_rings({step_.ring, step_.format, route_.tokens * step_.format.panels,
                          [&](i32 item) { return sum_token(item); }, arrivals * step_.format.panels,
                          [&](i32 item) { return send_term(item); }, [&] { return send_forward_requests(); },
                          node_sums_of(step_.header)},
                         math_);
  }

 private:
  // The terms of one panel of one token that have a row.
  struct Terms {
    i32 first_item = 0;
    i32 end_item = 0;
    std::size_t count = 0;
    std::array<i32, kMaxTopk> items{};
    std::array<i32, kMaxTopk> ranks{};
    std::array<i32, kMaxTopk> indices{};

    [[nodiscard]] std::span<const i32> all_ranks() const { return {ranks.data(), count}; }
  };

  [[nodiscard]] Terms terms_of(const PanelItem& at) const {
    const i32 before = at.panel * peers_[comm_.rank].panel_items;
    Terms terms{before + route_.first_term(at.index), before + route_.first_term(at.index + 1)};
    for (i32 item = terms.first_item; item < terms.end_item; ++item) {
      const Term term = route_.term(item - before);
      if (term.rank < 0) continue;
      terms.items[terms.count] = item;
      terms.ranks[terms.count] = term.rank;
      terms.indices[terms.count++] = term.index;
    }
    return terms;
  }

  // True if the group lies on one other node, whose gateway then sums it.
  [[nodiscard]] bool is_summed_away(const Terms& terms, u32 group) const {
    const i32 last = terms.ranks[last_bit(group)];
    if (!context_.is_remote(last)) return false;
    for (u32 rest = group; rest != 0; rest &= rest - 1) {
      if (context_.net()->topology.are_apart(terms.ranks[std::countr_zero(rest)], last)) return false;
    }
    return true;
  }

  // These take the place of invitations to remote ranks, and leave once all of a token's slots are free. True
  // when all have left.
  bool send_forward_requests() {
    for (; next_forward_requests_ < route_.tokens * step_.format.panels; ++next_forward_requests_) {
      const PanelItem at = PanelItem::of(next_forward_requests_, route_.tokens);
      const Terms terms = terms_of(at);
      if (terms.end_item - step_.ring.slots > freed_items_) return false;
      const TermGroups groups(step_, context_.net(), terms.all_ranks());
      for (const u32 group : groups.masks()) {
        const bool is_run = is_summed_away(terms, group);
        const bool copies_side = is_run && at.panel == 0 && step_.side.from_owners && count_bits(group) > 1;
        for (u32 rest = group; rest != 0; rest &= rest - 1) {
          const i32 term = std::countr_zero(rest);
          const i32 rank = terms.ranks[term];
          if (!context_.is_remote(rank)) continue;
          context_.send_forward_request({terms.items[term], rank, !is_run || term == last_bit(group),
                                         copies_side,
                                         copies_side ? step_.columns_owned_by(rank, at.index) : 0});
        }
      }
    }
    return true;
  }

  [[nodiscard]] float side_value(i32 index, i32 column) const {
    const float* place = side_place(step_, index, column);
    return place == nullptr ? 0.0F : *place;
  }

  bool send_term(i32 item) {
    const auto [panel_index, position] = PanelItem::of(item, route_.head->arrivals);
    const Arrival& arrival = route_.arrivals[position];
    if (arrival.source == comm_.rank && !route_.by_expert()) return true;
    if (!route_.by_slot) return send(arrival, arrival.index, arrival.term, panel_index);
    for (; next_slot_ < route_.topk; ++next_slot_) {
      const i32 row = route_.slots[route_.slot_at(arrival.index, next_slot_)].place;
      if (row >= 0 && !send(arrival, row, route_.first_term(arrival.token) + next_slot_, panel_index))
        return false;
    }
    next_slot_ = 0;
    return true;
  }

  bool send(const Arrival& arrival, i32 index, i32 term, i32 panel_index) {
    const i32 sent = panel_index * peers_[arrival.source].panel_items + term;
    const i32 slot = step_.ring.slot(sent);
    if (!step_.ring.first_lap(sent) && !context_.is_invited(arrival.source, step_.ring, sent)) return false;

    const Window home = comm_.window_of(arrival.source);
    std::byte* image = step_.ring.memory(home, sent);
    const auto write = [&](bool non_temporal) {
      write_term(step_, non_temporal ? math_.non_temporal : math_.cached, index,
                 step_.format.panel(panel_index), image);
    };
    if (arrival.source == comm_.rank) {
      write(false);
    } else {
      writer_.stage(step_.ring, sent, write);
    }
    for (i32 column = 0; column < step_.side.width && panel_index == 0; ++column)
      reinterpret_cast<float*>(image + step_.side.offset)[column] = side_value(arrival.index, column);
    if (const NetContext* net = context_.net(); context_.is_remote(arrival.source)) {
      context_.signal(net->gateway_for(arrival.source),
                      net->forward_buffers[arrival.source].head().written[slot], sent);
    } else {
      context_.signal(arrival.source, home.reply(comm_.rank, slot), sent);
    }
    return true;
  }

  [[nodiscard]] bool is_merged(const Terms& terms, u32 group) const {
    return count_bits(group) > 1 && is_summed_away(terms, group);
  }

  // A term's side values; null if it has none. A gateway leaves those of a whole group with its last term.
  [[nodiscard]] const float* side_of(const Terms& terms, u32 group, i32 term) const {
    const auto image = [&](i32 number) { return addends_[step_.num_biases + number].data; };
    if (is_merged(terms, group))
      return reinterpret_cast<const float*>(image(last_bit(group)) + step_.side.offset);
    return side_values_of(step_, {terms.ranks[term], terms.indices[term]}, peers_[terms.ranks[term]],
                          image(term));
  }

  void copy_side(const Terms& terms, u32 group, i32 token, float* out) const {
    for (u32 rest = group; rest != 0; rest &= rest - 1) {
      const i32 term = std::countr_zero(rest);
      const float* values = side_of(terms, group, term);
      const u32 owned = values == nullptr ? 0 : step_.columns_owned_by(terms.ranks[term], token);
      for (i32 column = 0; column < step_.side.width; ++column) {
        if (has_bit(owned, column)) out[column] = values[column];
      }
    }
  }

  void add_side(const Terms& terms, u32 group, float* out) const {
    std::array<float, kMaxTopk> sums{};
    for (u32 rest = is_merged(terms, group) ? std::bit_floor(group) : group; rest != 0; rest &= rest - 1) {
      const float* values = side_of(terms, group, std::countr_zero(rest));
      for (i32 column = 0; values != nullptr && column < step_.side.width; ++column)
        sums[column] += values[column];
    }
    for (i32 column = 0; column < step_.side.width; ++column) out[column] += sums[column];
  }

  void sum_side(i32 token, const Terms& terms, const TermGroups& groups) const {
    std::array<float, kMaxTopk> totals{};
    for (const u32 group : groups.masks()) {
      if (step_.side.from_owners) {
        copy_side(terms, group, token, totals.data());
      } else {
        add_side(terms, group, totals.data());
      }
    }
    std::copy_n(totals.begin(), step_.side.width, step_.side.out + i64{token} * step_.side.width);
  }

  // False if the term has yet to come.
  bool find_addend(const Terms& terms, i32 term, const Panel& panel) {
    const i32 rank = terms.ranks[term];
    const i32 item = terms.items[term];
    Addend& addend = addends_[step_.num_biases + term];
    if (peers_[rank].direct) {
      addend = Addend::of(peers_[rank].rows, terms.indices[term], panel);
      return true;
    }
    addend = {step_.ring.memory(comm_.window(), item), step_.format.element_bytes, 1.0F};
    const i32 writer = context_.is_remote(rank) ? context_.net()->gateway_to(rank) : rank;
    return context_.reached(comm_.window().reply(writer, step_.ring.slot(item)), item);
  }

  // Tokens are summed in order by one thread, so a term that skips the ring needs no turn signal here.
  bool sum_token(i32 item) {
    const PanelItem at = PanelItem::of(item, route_.tokens);
    const Panel panel = step_.format.panel(at.panel);
    const Terms terms = terms_of(at);
    const TermGroups groups(step_, context_.net(), terms.all_ranks());
    const std::span addends = std::span(addends_).subspan(step_.num_biases, terms.count);
    std::ranges::fill(addends, Addend{});
    for (const u32 group : groups.masks()) {
      for (u32 rest = is_summed_away(terms, group) ? std::bit_floor(group) : group; rest != 0;
           rest &= rest - 1) {
        if (!find_addend(terms, std::countr_zero(rest), panel)) return false;
      }
    }
    for (i32 bias = 0; bias < step_.num_biases; ++bias)
      addends_[bias] = Addend::of(step_.biases[bias], at.index, panel);
    if (at.panel == 0 && step_.side.width != 0) sum_side(at.index, terms, groups);
    const std::size_t count = groups.sum(math_, step_, addends, panel.columns, node_sums_);
    write_sum(step_, writer_.outputs(), {addends_.data(), step_.num_biases + count}, at.index, panel);

    for (; freed_items_ < terms.end_item; ++freed_items_) {
      const i32 writer = next_writer(step_, freed_items_, peers_[comm_.rank].panel_items);
      if (writer < 0 || peers_[writer].direct || context_.is_remote(writer)) continue;
      context_.signal(writer, comm_.window_of(writer).invite(comm_.rank, step_.ring.slot(freed_items_)),
                      freed_items_ + step_.ring.slots);
    }
    return true;
  }

  const CombineStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  StepContext& context_;
  const RowMath& math_;
  StepWriter writer_;
  std::byte* node_sums_;
  const PeerView* peers_;
  std::array<Addend, kMaxAddends> addends_{};
  i32 freed_items_ = 0;
  i32 next_forward_requests_ = 0;  // the panel of a token whose forward requests leave next
  i32 next_slot_ = 0;              // of an arrival whose rows are sent one by one
};

}  // namespace

void combine_through_rings(const CombineStep& step, Tools& tools) {
  StepContext context(step.comm, tools.waiting, step.header);
  if (context.announce(header_of(step, *step.route.head, 0)) &&
      context.collect_peers(step, &tools.peers[0])) {
    Combine(step, context, tools).run();
  }
  context.release_exposed(false);
  if (!context.fine()) poison({}, step, context.outcome());
  context.finish(step.format.panels);
}

}  // namespace ferry::cpu
