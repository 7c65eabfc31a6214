#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backends/cpu/steps.h"
#include "protocol/spoiling.h"

namespace ferry::cpu {
namespace {

// One panel of one row, ready to be copied.
struct Piece {
  const std::byte* values;
  const std::byte* scales;
};

class Dispatch {
 public:
  Dispatch(const DispatchStep& step, Meeting& meeting, const RowMath& math)
      : step_(step),
        self_(step.self),
        route_(step.route),
        meeting_(meeting),
        math_(math),
        peers_(views_of_peers(step, meeting)),
        ring_used_(std::ranges::any_of(peers_, [](const PeerView& peer) { return !peer.direct; })) {}

  void run() {
    if (route_.by_expert()) zero_gaps();
    const i32 arrivals = step_.header.exposure.exposed() ? 0 : route_.head->arrivals;
    meeting_.drive_both(
        route_.tokens * step_.format.panels, [&](i32 item) { return send(item); },
        arrivals * step_.format.panels, [&](i32 item) { return receive(item); });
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
             meeting_.reached(self_.window().reply(term.rank, step_.ring.slot(item)), previous);
    });
  }

  // Brings a panel into its travelling form at `image`. If it has that form already and need not be `staged`,
  // its values stay where they are.
  Piece pack(i32 token, const Panel& panel, std::byte* image, bool staged) const {
    const Addend row = Addend::of(step_.in, token, panel);
    std::byte* scales = image + panel.scale_offset();
    if (step_.cast != Cast::kNone) {
      std::memset(scales, 0, std::size_t{4} * panel.words);
      math_.cast(step_.in_dtype, row, panel.columns, step_.cast, image, scales);
      return {image, scales};
    }
    for (i64 word = 0; word < panel.words; ++word) {
      std::memcpy(scales + 4 * word, step_.in_scales.at(token, panel.first_word + word), 4);
    }
    if (!staged && row.stride == step_.format.element_bytes) return {row.data, scales};
    gather_columns(image, row, panel.columns, step_.format.element_bytes);
    return {image, scales};
  }

  static void place(const Piece& piece, const Panel& panel, const Matrix& rows, const Matrix& scales,
                    i32 row) {
    std::memcpy(rows.at(row, panel.first_column), piece.values, panel.value_bytes);
    for (i64 word = 0; word < panel.words; ++word) {
      std::memcpy(scales.at(row, panel.first_word + word), piece.scales + 4 * word, 4);
    }
  }

  bool send(i32 item) {
    if (!slot_is_free(item)) return false;
    const auto [panel_index, token] = PanelItem::of(item, route_.tokens);
    const std::span<const Term> terms = terms_of(token);
    if (terms.empty()) return true;
    const Panel panel = step_.format.panel(panel_index);
    const bool staged =
        std::ranges::any_of(terms, [&](const Term& term) { return !peers_[term.rank].direct; });
    const Piece piece =
        pack(token, panel, staged ? step_.ring.memory(self_.window(), item) : spare_.data(), staged);
    for (const Term& term : terms) {
      const PeerView& peer = peers_[term.rank];
      if (peer.direct) {
        place(piece, panel, peer.rows, peer.scales, term.index);
      } else {
        meeting_.signal(term.rank, self_.window_of(term.rank).invite(self_.rank, step_.ring.slot(item)),
                        item);
      }
    }
    return true;
  }

  bool receive(i32 item) {
    const auto [panel_index, position] = PanelItem::of(item, route_.head->arrivals);
    const Arrival& arrival = route_.arrivals[position];
    if (arrival.source == self_.rank && !route_.by_expert()) return true;
    const i32 sent = panel_index * peers_[arrival.source].panel_items + arrival.token;
    const i32 slot = step_.ring.slot(sent);
    if (!meeting_.reached(self_.window().invite(arrival.source, slot), sent)) return false;

    const Window source = self_.window_of(arrival.source);
    const Panel panel = step_.format.panel(panel_index);
    const std::byte* image = step_.ring.memory(source, sent);
    const Piece piece{image, image + panel.scale_offset()};
    if (route_.by_expert()) {
      for (const Slot& each : std::span(route_.slots + route_.slot_at(arrival.index, 0), route_.topk)) {
        if (each.place >= 0) place(piece, panel, step_.out, step_.out_scales, each.place);
      }
    } else {
      place(piece, panel, step_.out, step_.out_scales, arrival.index);
    }
    meeting_.signal(arrival.source, source.reply(self_.rank, slot), sent);
    return true;
  }

  void zero_gaps() const {
    const RowFormat& format = step_.format;
    for (const Gap& gap : std::span(route_.gaps, route_.local_experts)) {
      for (i32 row = gap.begin; row < gap.end; ++row) {
        std::memset(step_.out.at(row, 0), 0, i64{format.hidden} * format.element_bytes);
        for (i32 word = 0; word < format.scale_words; ++word) step_.out_scales.get<u32>(row, word) = 0;
      }
    }
  }

  const DispatchStep& step_;
  const Self& self_;
  const RouteTables& route_;
  Meeting& meeting_;
  const RowMath& math_;
  std::vector<PeerView> peers_;
  bool ring_used_;
  alignas(64) std::array<std::byte, kMaxPanelBytes> spare_{};
};

}  // namespace

void dispatch(const DispatchStep& step, const Waiting& waiting, const RowMath& math) {
  Meeting meeting(step.self, waiting);
  if (meeting.open(header_with_route(step))) Dispatch(step, meeting, math).run();
  meeting.release_exposed();
  if (!meeting.fine()) spoil({}, step);
  meeting.finish(step.format.panels);
}

}  // namespace ferry::cpu
