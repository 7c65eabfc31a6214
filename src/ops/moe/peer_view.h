#pragma once

#include "device/addend.h"
#include "ops/moe/steps.h"

namespace ferry {

// How this rank's tokens reach one peer's expert side during a step that moves rows.
struct PeerView {
  bool direct = false;  // `rows` and `scales` are in reach, so nothing is staged
  i32 panel_items = 0;
  Matrix rows;
  Matrix scales;
  bool sends_side = false;
};

namespace detail {

template <class Step>
FERRY_HD PeerView view_of(const Step& step, i32 peer, const Header& header) {
  if (!header.exposure.exposed()) return {false, header.panel_items};
  const Window window = step.comm.window_of(peer);
  return {true, header.panel_items, window.exposed_rows(header.exposure, step.format.element_bytes),
          window.exposed_scales(header.exposure)};
}

}  // namespace detail

FERRY_HD PeerView view_of(const DispatchStep& step, i32 peer, const Header& header) {
  if (peer != step.comm.rank) return detail::view_of(step, peer, header);
  return {!step.route.by_expert(), header.panel_items, step.out, step.out_scales};
}

FERRY_HD PeerView view_of(const CombineStep& step, i32 peer, const Header& header) {
  PeerView view = peer == step.comm.rank ? PeerView{step.sums_own_in_place, header.panel_items, step.in}
                                         : detail::view_of(step, peer, header);
  view.sends_side = header.sends_side != 0;
  return view;
}

inline constexpr i32 kNoNextTerm = -2;

// The rank whose term passes through the same slot one lap after `item`; -1 for a top-k slot with no expert.
template <bool kHasOnePanel = false>
FERRY_HD i32 next_writer(const CombineStep& step, i32 item, i32 terms) {
  const i32 next = item + step.ring.slots;
  if (next >= terms * step.format.panels) return kNoNextTerm;
  return step.route.term(kHasOnePanel ? next : PanelItem::of(next, terms).index).rank;
}

// The values of a token that go into one panel.
FERRY_HD InputPanel input_panel(const DispatchStep& step, i32 token, const Panel& panel) {
  if (step.cast.cast == Cast::kNone)
    return {Addend::of(step.in, token, panel), panel.columns, step.format.element_bytes};
  const i32 packing = CastShape::of(step.cast.cast).values_per_byte;
  const i32 first = panel.first_column * packing;
  return {Addend::of(step.in, token, {first}), min(panel.columns * packing, step.cast.columns - first),
          step.in_dtype == DType::kFloat32 ? 4 : 2};
}

}  // namespace ferry
