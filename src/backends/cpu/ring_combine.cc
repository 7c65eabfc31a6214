#include "backends/cpu/pieces.h"
#include "backends/cpu/steps.h"

namespace ferry::cpu {
namespace {

class Combine {
 public:
  Combine(const CombineStep& step, Meeting& meeting, const Tools& tools)
      : step_(step),
        self_(step.self),
        route_(step.route),
        meeting_(meeting),
        math_(tools.math),
        peers_(&tools.peers[0]) {}

  void run() {
    const i32 arrivals = step_.header.exposure.exposed() ? 0 : route_.head->arrivals;
    meeting_.drive_both(
        route_.tokens * step_.format.panels, [&](i32 item) { return sum_token(item); },
        arrivals * step_.format.panels, [&](i32 item) { return send_term(item); });
  }

 private:
  bool send_term(i32 item) {
    const auto [panel_index, position] = PanelItem::of(item, route_.head->arrivals);
    const Arrival& arrival = route_.arrivals[position];
    if (arrival.source == self_.rank && !route_.by_expert()) return true;
    const i32 sent = panel_index * peers_[arrival.source].panel_items + arrival.term;
    const i32 slot = step_.ring.slot(sent);
    if (!step_.ring.first_lap(sent) && !meeting_.reached(self_.window().invite(arrival.source, slot), sent)) {
      return false;
    }

    const Window home = self_.window_of(arrival.source);
    write_term(step_, math_, arrival.index, step_.format.panel(panel_index), step_.ring.memory(home, sent));
    meeting_.signal(arrival.source, home.reply(self_.rank, slot), sent);
    return true;
  }

  // Tokens are summed in order by one thread, so a term that skips the ring needs no turn signal here.
  bool sum_token(i32 item) {
    const auto [panel_index, token] = PanelItem::of(item, route_.tokens);
    const Panel panel = step_.format.panel(panel_index);
    const i32 terms = route_.head->terms;
    const i32 begin = route_.term_begin[token];
    const i32 end = route_.term_begin[token + 1];

    i32 count = 0;
    for (; count < step_.num_biases; ++count) addends_[count] = Addend::of(step_.biases[count], token, panel);
    for (i32 at = begin; at < end; ++at) {
      const Term& term = route_.terms[at];
      const i32 awaited = panel_index * terms + at;
      if (peers_[term.rank].direct) {
        addends_[count++] = Addend::of(peers_[term.rank].rows, term.index, panel);
      } else if (meeting_.reached(self_.window().reply(term.rank, step_.ring.slot(awaited)), awaited)) {
        addends_[count++] = {step_.ring.memory(self_.window(), awaited), step_.format.element_bytes, 1.0F};
      } else {
        return false;
      }
    }
    math_.sum(step_.header.signature.dtype, std::span(addends_.data(), count), panel.columns,
              step_.out.at(token, panel.first_column));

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
  const PeerView* peers_;
  std::array<Addend, kMaxAddends> addends_{};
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
