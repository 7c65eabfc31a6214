#include "backends/gateway.h"

#include "core/atomic.h"

namespace ferry {

Gateway::Gateway(const Span& span, const WindowLayout& layout, const Duty& duty, const cpu::RowMath& math)
    : span_(span), porch_(span.porch.get(), layout), duty_(duty), math_(math) {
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
  const RowFormat& format = duty_.format;
  const u64 first = mirror.head().errands_done;
  std::array<Addend, kMaxTopk> addends{};
  std::size_t count = 0;
  Errand last{.ends_run = false};
  while (!last.ends_run && count < addends.size()) {
    if (first + count == homes_[home].invited) return false;
    last = mirror.errand(first + count);
    if (last.rank == Errand::kEnd) {
      store_release(mirror.head().errands_done, first + count + 1);
      return true;
    }
    const i64 slot = ring.slot(last.item);
    if (load_acquire(mirror.head().written[slot]) < stamp(duty_.epoch, last.item)) return false;
    addends[count++] = {mirror.ring() + slot * ring.slot_bytes, format.element_bytes, 1.0F};
  }

  const Panel panel =
      format.panel(lesser(last.item / greater(1, duty_.panel_items[home]), format.panels - 1));
  const i32 side_bytes = panel.first_column == 0 ? duty_.side_width * i32{sizeof(float)} : 0;
  const i32 bytes = panel.bytes() + side_bytes;
  Parcel& parcel = span_.port->parcel_for(home, bytes);
  std::byte* out = parcel.add_bytes(Record::kPut, porch_.offset_of(ring.memory(porch_, last.item)), bytes);
  if (count == 1) {
    std::memcpy(out, addends[0].data, bytes);
  } else {
    math_.cached.sum(duty_.dtype, std::span(addends.data(), count), panel.columns, out);
    std::memset(out + panel.value_bytes, 0, bytes - panel.value_bytes);
    for (std::size_t at = 0; at < count && side_bytes != 0; ++at)
      merge_side(mirror.errand(first + at), addends[at].data + panel.bytes(), out + panel.bytes());
  }
  store_release(mirror.head().errands_done, first + count);
  parcel.add(Record::kSignal, porch_.offset_of(&porch_.reply(span_.rank, ring.slot(last.item))),
             stamp(duty_.epoch, last.item));
  return true;
}

void Gateway::merge_side(const Errand& errand, const std::byte* image, std::byte* out) const {
  if (!duty_.sends_side[errand.rank]) return;
  const auto* values = reinterpret_cast<const float*>(image);
  auto* merged = reinterpret_cast<float*>(out);
  for (i32 column = 0; column < duty_.side_width; ++column) {
    if (!errand.copies_side) {
      merged[column] += values[column];
    } else if (has_bit(errand.side_columns, column)) {
      merged[column] = values[column];
    }
  }
}

}  // namespace ferry
