#include "backends/cpu/pieces.h"
#include "backends/cpu/steps.h"
#include "protocol/side_values.h"

namespace ferry::cpu {
namespace {

class Combine {
 public:
  Combine(const CombineStep& step, Meeting& meeting, Tools& tools)
      : step_(step),
        self_(step.self),
        route_(step.route),
        meeting_(meeting),
        math_(tools.math),
        node_sums_(&tools.node_sums[0]),
        peers_(&tools.peers[0]) {}

  void run() {
    const i32 arrivals = step_.header.exposure.exposed() ? 0 : route_.head->arrivals;
    meeting_.drive_both(
        route_.tokens * step_.format.panels, [&](i32 item) { return sum_token(item); },
        arrivals * step_.format.panels, [&](i32 item) { return send_term(item); });
  }

 private:
  [[nodiscard]] float side_value(i32 index, i32 column) const {
    const float* place = side_place(step_, index, column);
    return place == nullptr ? 0.0F : *place;
  }

  bool send_term(i32 item) {
    const auto [panel_index, position] = PanelItem::of(item, route_.head->arrivals);
    const Arrival& arrival = route_.arrivals[position];
    if (arrival.source == self_.rank && !route_.by_expert()) return true;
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
    if (!step_.ring.first_lap(sent) && !meeting_.reached(self_.window().invite(arrival.source, slot), sent)) {
      return false;
    }

    const Window home = self_.window_of(arrival.source);
    std::byte* image = step_.ring.memory(home, sent);
    write_term(step_, math_, index, step_.format.panel(panel_index), image);
    for (i32 column = 0; column < step_.side.width && panel_index == 0; ++column)
      reinterpret_cast<float*>(image + step_.side.offset)[column] = side_value(arrival.index, column);
    meeting_.signal(arrival.source, home.reply(self_.rank, slot), sent);
    return true;
  }

  void sum_side(i32 token, i32 count) const {
    for (i32 column = 0; column < step_.side.width; ++column) {
      const i32 owner = step_.side.from_owners ? route_.seats[route_.slot_at(token, column)].rank : -1;
      SideSum sum;
      float owners = 0.0F;
      for (i32 at = 0; at < count; ++at) {
        const Term term = terms_[at];
        const float* values =
            side_values_of(step_, term, peers_[term.rank], addends_[step_.num_biases + at].data);
        if (values == nullptr) continue;
        sum.add(step_.node_of(term.rank), values[column]);
        if (term.rank == owner) owners = values[column];
      }
      step_.side.out[i64{token} * step_.side.width + column] = step_.side.from_owners ? owners : sum.total();
    }
  }

  // Replaces the terms of each node by their sum, and returns how many that leaves.
  i32 sum_nodes(i32 count, const Panel& panel) {
    const std::span addends = std::span(addends_).subspan(step_.num_biases);
    i32 nodes = 0;
    for (i32 first = 0, end = 1; first < count; ++end) {
      if (end < count && step_.node_of(terms_[end].rank) == step_.node_of(terms_[first].rank)) continue;
      std::byte* sum = node_sums_ + i64{nodes} * kMaxPanelBytes;
      math_.sum(step_.header.signature.dtype, addends.subspan(first, end - first), panel.columns, sum);
      addends[nodes++] = {sum, step_.format.element_bytes, 1.0F};
      first = end;
    }
    return nodes;
  }

  // Tokens are summed in order by one thread, so a term that skips the ring needs no turn signal here.
  bool sum_token(i32 item) {
    const auto [panel_index, token] = PanelItem::of(item, route_.tokens);
    const Panel panel = step_.format.panel(panel_index);
    const i32 terms = peers_[self_.rank].panel_items;
    const i32 begin = route_.first_term(token);
    const i32 end = route_.first_term(token + 1);

    for (i32 bias = 0; bias < step_.num_biases; ++bias)
      addends_[bias] = Addend::of(step_.biases[bias], token, panel);
    i32 count = 0;
    for (i32 at = begin; at < end; ++at) {
      const Term term = route_.term(at);
      if (term.rank < 0) continue;
      const i32 awaited = panel_index * terms + at;
      Addend& addend = addends_[step_.num_biases + count];
      terms_[count++] = term;
      if (peers_[term.rank].direct) {
        addend = Addend::of(peers_[term.rank].rows, term.index, panel);
      } else if (meeting_.reached(self_.window().reply(term.rank, step_.ring.slot(awaited)), awaited)) {
        addend = {step_.ring.memory(self_.window(), awaited), step_.format.element_bytes, 1.0F};
      } else {
        return false;
      }
    }
    if (panel_index == 0) sum_side(token, count);
    if (step_.node_ranks != 0) count = sum_nodes(count, panel);
    math_.sum(step_.header.signature.dtype, std::span(addends_.data(), step_.num_biases + count),
              panel.columns, step_.out.at(token, panel.first_column));

    for (i32 freed = panel_index * terms + begin; freed < panel_index * terms + end; ++freed) {
      const i32 writer = next_writer(step_, freed, terms);
      if (writer < 0 || peers_[writer].direct) continue;
      meeting_.signal(writer, self_.window_of(writer).invite(self_.rank, step_.ring.slot(freed)),
                      freed + step_.ring.slots);
    }
    return true;
  }

  const CombineStep& step_;
  const Self& self_;
  const RouteTables& route_;
  Meeting& meeting_;
  const RowMath& math_;
  std::byte* node_sums_;
  const PeerView* peers_;
  std::array<Addend, kMaxAddends> addends_{};
  std::array<Term, kMaxTopk> terms_{};  // of the addends that follow the biases
  i32 next_slot_ = 0;                   // of an arrival whose rows are sent one by one
};

}  // namespace

void combine_through_rings(const CombineStep& step, Tools& tools) {
  Meeting meeting(step.self, tools.waiting, step.header);
  if (meeting.announce(header_of(step, *step.route.head, 0)) &&
      meeting.collect_peers(step, &tools.peers[0])) {
    Combine(step, meeting, tools).run();
  }
  meeting.release_exposed(false);
  if (!meeting.fine()) spoil({}, step);
  meeting.finish(step.format.panels);
}

}  // namespace ferry::cpu
