#include "backends/gateway.h"

#include "core/atomic.h"

namespace ferry {

Gateway::Gateway(const Span& span, const WindowLayout& layout, const Duty& duty, const cpu::RowMath& math,
                 DirectRows* direct)
    : span_(span), porch_(span.porch.get(), layout), duty_(duty), math_(math), direct_(direct) {
  for (const int home : span.homes_served) homes_[home].invited = span.mirrors[home].head().errands_done;
}

Turn Gateway::take_turn(std::bitset<kMaxRanks>& invited) {
  bool advanced = false;
  bool done = true;
  for (const int home : span_.homes_served) {
    const Mirror& mirror = span_.mirrors[home];
    while (invite(home, mirror, invited)) advanced = true;
    for (int sent = 0; duty_.sums && sent < kBatchItems && send_run(home, mirror); ++sent) advanced = true;
    done &= homes_[home].ended && mirror.head().errands_done == homes_[home].invited;
  }
  for (; done && duty_.summing_warps > 0 && direct_->order_sum(0, {}); --duty_.summing_warps) advanced = true;
  done &= duty_.summing_warps == 0;
  return advanced ? Turn::kAdvanced : done ? Turn::kDone : Turn::kBlocked;
}

bool Gateway::invite(int home, const Mirror& mirror, std::bitset<kMaxRanks>& invited) {
  Home& state = homes_[home];
  if (state.ended || state.invited == load_acquire(mirror.head().errands_come)) return false;
  const Errand errand = mirror.errand(state.invited++);
  if (!duty_.sums) store_release(mirror.head().errands_done, state.invited);
  state.ended = errand.rank == Errand::kEnd;
  if (!state.ended) {
    store_release(mirror.head().invited[duty_.ring.slot(errand.item)], stamp(duty_.epoch, errand.item));
    invited.set(errand.rank);
  }
  return true;
}

bool Gateway::send_run(int home, const Mirror& mirror) {
  const Ring& ring = duty_.ring;
  const u64 first = mirror.head().errands_done;
  std::array<Errand, kMaxTopk> run;
  std::size_t count = 0;
  Errand last{.ends_run = false};
  while (!last.ends_run && count < run.size()) {
    if (first + count == homes_[home].invited) return false;
    last = mirror.errand(first + count);
    if (last.rank == Errand::kEnd) {
      store_release(mirror.head().errands_done, first + count + 1);
      return true;
    }
    if (load_acquire(mirror.head().written[ring.slot(last.item)]) < stamp(duty_.epoch, last.item))
      return false;
    run.at(count++) = last;
  }

  const Panel panel = duty_.format.panel_of_item(last.item, duty_.panel_items[home]);
  const i32 bytes = panel.bytes() + (panel.first_column == 0 ? duty_.side_width * i32{sizeof(float)} : 0);
  const bool kernel_sends = direct_ != nullptr && count > 1;
  if (kernel_sends) {
    if (!direct_->order_sum(home, {run.data(), count})) return false;
  } else if (direct_ != nullptr) {
    direct_->pass_on(home, i64{ring.slot(last.item)} * ring.slot_bytes, bytes);
  } else {
    put_sum(home, mirror, {run.data(), count}, panel, bytes);
  }
  store_release(mirror.head().errands_done, first + count);
  if (kernel_sends) return true;
  span_.port->parcel_for(home).add(Record::kSignal,
                                   porch_.offset_of(&porch_.reply(span_.rank, ring.slot(last.item))),
                                   stamp(duty_.epoch, last.item));
  return true;
}

void Gateway::put_sum(int home, const Mirror& mirror, std::span<const Errand> run, const Panel& panel,
                      i32 bytes) {
  const Ring& ring = duty_.ring;
  std::array<Addend, kMaxTopk> addends{};
  for (std::size_t at = 0; at < run.size(); ++at) {
    addends.at(at) = {mirror.ring() + i64{ring.slot(run[at].item)} * ring.slot_bytes,
                      duty_.format.element_bytes, 1.0F};
  }
  std::byte* out =
      span_.port->parcel_for(home, bytes)
          .add_bytes(Record::kPut, porch_.offset_of(ring.memory(porch_, run.back().item)), bytes);
  if (run.size() == 1) {
    std::memcpy(out, addends[0].data, bytes);
    return;
  }
  math_.cached.sum(duty_.dtype, std::span(addends.data(), run.size()), panel.columns, out);
  std::memset(out + panel.value_bytes, 0, bytes - panel.value_bytes);
  for (std::size_t at = 0; at < run.size() && bytes != panel.bytes(); ++at)
    merge_side(run[at], addends.at(at).data + panel.bytes(), out + panel.bytes());
}

void Gateway::merge_side(const Errand& errand, const std::byte* image, std::byte* out) const {
  if (!duty_.sends_side[errand.rank]) return;
  const auto* values = reinterpret_cast<const float*>(image);
  for (i32 column = 0; column < duty_.side_width; ++column)
    errand.merge_side(column, values[column], reinterpret_cast<float*>(out)[column]);
}

}  // namespace ferry
