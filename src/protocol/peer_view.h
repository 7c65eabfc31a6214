#pragma once

#include "protocol/steps.h"

namespace ferry {

// How this rank's tokens reach one peer's expert side during a step that moves rows.
struct PeerView {
  bool direct = false;  // `rows` and `scales` are in reach, so the ring is not used
  i32 panel_items = 0;
  Matrix rows;
  Matrix scales;
};

namespace detail {

template <class Step>
FERRY_HD PeerView view_of(const Step& step, i32 peer, const Header& header, Matrix own_rows,
                          Matrix own_scales) {
  // In the expert layout one arrival is several rows, and only one may cross the link.
  if (step.route.by_expert()) return {false, header.panel_items, {}, {}};
  if (peer == step.self.rank) return {true, header.panel_items, own_rows, own_scales};
  const Window window = step.self.window_of(peer);
  return {header.exposure.exposed(), header.panel_items,
          window.exposed_rows(header.exposure, step.format.element_bytes),
          window.exposed_scales(header.exposure)};
}

}  // namespace detail

FERRY_HD PeerView view_of(const DispatchStep& step, i32 peer, const Header& header) {
  return detail::view_of(step, peer, header, step.out, step.out_scales);
}

FERRY_HD PeerView view_of(const CombineStep& step, i32 peer, const Header& header) {
  return detail::view_of(step, peer, header, step.in, {});
}

// The rank whose term passes through the same slot one lap after `item`, or -1 if there is none.
FERRY_HD i32 next_writer(const CombineStep& step, i32 item, i32 terms) {
  const i32 next = item + step.ring.slots;
  if (next >= terms * step.format.panels) return -1;
  return step.route.terms[PanelItem::of(next, terms).index].rank;
}

// One row of a sum, at the first column to be summed.
struct alignas(16) Addend {
  const std::byte* data;
  i32 stride;  // bytes from one column to the next
  float weight;

  FERRY_HD static Addend of(const Matrix& matrix, i32 row, const Panel& panel, float weight = 1.0F) {
    return {matrix.at(row, panel.first_column), static_cast<i32>(matrix.column_stride), weight};
  }
};

inline constexpr int kMaxAddends = kMaxBiases + kMaxTopk;

}  // namespace ferry
