#include <algorithm>

#include "ops/moe/cpu_pieces.h"
#include "ops/moe/cpu_steps.h"
#include "ops/moe/throughput/cpu_writer.h"

namespace ferry::cpu {
namespace {

class Dispatch {
 public:
  Dispatch(const DispatchStep& step, StepContext& context, Tools& tools)
      : step_(step),
        comm_(step.comm),
        route_(step.route),
        context_(context),
        tools_(tools),
        writer_(step, step.route.rows, tools.math, tools.dispatch_staging, context.net() != nullptr),
        peers_(&tools.peers[0], step.comm.ranks),
        ring_used_(std::ranges::any_of(peers_, [](const PeerView& peer) { return !peer.direct; })) {}

  void run() {
    for (i32 expert = 0; expert < route_.local_experts && route_.by_expert(); ++expert)
      zero_gap(step_, route_.gaps[expert]);
    const i32 arrivals = step_.header.exposure.exposed() ? 0 : route_.head->arrivals;
    context_.drive_rings(
        {step_.ring, step_.format, route_.tokens * step_.format.panels, [&](i32 item) { return send(item); },
         arrivals * step_.format.panels, [&](i32 item) { return receive(item); }, [] { return true; }},
        tools_.math);
  }

 private:
  [[nodiscard]] std::span<const Term> terms_of(i32 token) const {
    return {route_.terms + route_.term_begin[token], route_.terms + route_.term_begin[token + 1]};
  }

  [[nodiscard]] bool slot_is_free(i32 item) const {
    if (!ring_used_ || step_.ring.first_lap(item)) return true;
    const i32 previous = item - step_.ring.slots;
    return std::ranges::all_of(terms_of(PanelItem::of(previous, route_.tokens).index), [&](const Term& term) {
      return peers_[term.rank].direct ||
             context_.reached(comm_.window().reply(term.rank, step_.ring.slot(item)), previous);
    });
  }

  bool send(i32 item) {
    if (!slot_is_free(item)) return false;
    const auto [panel_index, token] = PanelItem::of(item, route_.tokens);
    const std::span<const Term> terms = terms_of(token);
    if (terms.empty()) return true;
    const Panel panel = step_.format.panel(panel_index);
    std::byte* image = step_.ring.memory(comm_.window(), item);
    Places places(step_.format, panel);
    bool staged = false;
    for (const Term& term : terms) {
      const PeerView& peer = peers_[term.rank];
      if (peer.direct) places.add_row(RowPlace::of(peer.rows, peer.scales, term.index));
      staged |= !peer.direct;
    }
    const Piece piece = pack(step_, tools_.math, token, panel, &tools_.spare_panel[0]);
    if (!staged) {
      places.fill(writer_.outputs(), piece);
      return true;
    }
    writer_.stage(step_.ring, item, [&](bool non_temporal) {
      places.add_image(image, non_temporal);
      places.fill(writer_.outputs(), piece);
    });

    std::bitset<kMaxRanks> forwarded;  // by node
    for (const Term& term : terms) {
      if (peers_[term.rank].direct) continue;
      if (context_.is_remote(term.rank)) {
        const int node = context_.net()->topology.node_of(term.rank);
        if (!forwarded[node]) context_.forward(term.rank, image, panel.bytes());
        forwarded.set(node);
        context_.send_forward_request({item, term.rank});
      } else {
        context_.signal(term.rank, comm_.window_of(term.rank).invite(comm_.rank, step_.ring.slot(item)),
                        item);
      }
    }
    return true;
  }

  bool receive(i32 item) {
    const auto [panel_index, position] = PanelItem::of(item, route_.head->arrivals);
    const Arrival& arrival = route_.arrivals[position];
    if (arrival.source == comm_.rank && !route_.by_expert()) return true;
    const i32 sent = panel_index * peers_[arrival.source].panel_items + arrival.token;
    if (!context_.is_invited(arrival.source, step_.ring, sent)) return false;

    const Window source = comm_.window_of(arrival.source);
    const Panel panel = step_.format.panel(panel_index);
    const std::byte* image = step_.ring.memory(source, sent);
    Places places(step_.format, panel);
    if (route_.by_expert()) {
      for (const Slot& each : std::span(route_.slots + route_.slot_at(arrival.index, 0), route_.topk)) {
        if (each.place >= 0) places.add_row(RowPlace::of(step_.out, step_.out_scales, each.place));
      }
    } else {
      places.add_row(RowPlace::of(step_.out, step_.out_scales, arrival.index));
    }
    places.fill(writer_.outputs(), {image, image + panel.scale_offset()});
    context_.give_back(arrival.source, step_.ring, sent, step_.format.panels);
    return true;
  }

  const DispatchStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  StepContext& context_;
  Tools& tools_;
  StepWriter writer_;
  std::span<const PeerView> peers_;
  bool ring_used_;
};

}  // namespace

void take(const DispatchStep& step, Tools& tools) {
  StepContext context(step.comm, tools.waiting, step.header);
  if (context.announce(header_of(step)) && context.collect_peers(step, &tools.peers[0]))
    Dispatch(step, context, tools).run();
  context.release_exposed(false);
  if (!context.fine()) poison({}, step);
  context.finish(step.format.panels);
}

}  // namespace ferry::cpu
