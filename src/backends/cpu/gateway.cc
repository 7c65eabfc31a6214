#include "backends/cpu/gateway.h"

#include "backends/cpu/pieces.h"

namespace ferry::cpu {

Gateway::Gateway(const Self& self, Meeting& meeting, const Ring& ring, const CombineStep* combine,
                 const RowMath* math)
    : self_(self), meeting_(meeting), ring_(ring), combine_(combine), math_(math) {
  if (meeting.span() == nullptr) return;
  for (const int home : meeting.span()->homes_served)
    homes_[home].invited = meeting.span()->mirrors[home].head().errands_done;
}

Turn Gateway::take_turn() {
  if (meeting_.span() == nullptr) return Turn::kDone;
  bool advanced = false;
  bool done = true;
  for (const int home : meeting_.span()->homes_served) {
    const Mirror& mirror = meeting_.span()->mirrors[home];
    while (invite(home, mirror)) advanced = true;
    for (int sent = 0; combine_ != nullptr && sent < kBatchItems && send_run(home, mirror); ++sent)
      advanced = true;
    done &= homes_[home].ended && mirror.head().errands_done == homes_[home].invited;
  }
  return advanced ? Turn::kAdvanced : done ? Turn::kDone : Turn::kBlocked;
}

bool Gateway::invite(int home, const Mirror& mirror) {
  Home& state = homes_[home];
  if (state.ended || state.invited == load_acquire(mirror.head().errands_come)) return false;
  const Errand errand = mirror.errand(state.invited++);
  if (combine_ == nullptr) store_release(mirror.head().errands_done, state.invited);
  state.ended = errand.rank == Errand::kEnd;
  if (!state.ended) {
    meeting_.signal(errand.rank, self_.window_of(errand.rank).invite(home, ring_.slot(errand.item)),
                    errand.item);
  }
  return true;
}

bool Gateway::send_run(int home, const Mirror& mirror) {
  const CombineStep& step = *combine_;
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
    if (!meeting_.reached(mirror.head().written[ring_.slot(last.item)], last.item)) return false;
    addends[count++] = {ring_.memory(self_.window_of(home), last.item), step.format.element_bytes, 1.0F};
  }

  const i32 terms = greater(1, meeting_.headers()[home].panel_items);
  const Panel panel = step.format.panel(lesser(last.item / terms, step.format.panels - 1));
  const i32 side_bytes = panel.first_column == 0 ? step.header.signature.scale_words * i32{sizeof(float)} : 0;
  const Window window = self_.window_of(home);
  std::byte* out = meeting_.writable(home, ring_.memory(window, last.item), panel.bytes() + side_bytes);
  if (count == 1) {
    std::memcpy(out, addends[0].data, panel.bytes() + side_bytes);
  } else {
    math_->sum(step.header.signature.dtype, std::span(addends.data(), count), panel.columns, out);
    std::memset(out + panel.bytes(), 0, side_bytes);
    for (std::size_t at = 0; at < count && side_bytes != 0; ++at)
      merge_side(mirror.errand(first + at), addends[at].data + panel.bytes(), out + panel.bytes());
  }
  store_release(mirror.head().errands_done, first + count);
  meeting_.signal(home, window.reply(self_.rank, ring_.slot(last.item)), last.item);
  return true;
}

void Gateway::merge_side(const Errand& errand, const std::byte* image, std::byte* out) const {
  if (meeting_.headers()[errand.rank].sends_side == 0) return;
  const auto* values = reinterpret_cast<const float*>(image);
  auto* merged = reinterpret_cast<float*>(out);
  for (i32 column = 0; column < combine_->header.signature.scale_words; ++column) {
    if (!errand.copies_side) {
      merged[column] += values[column];
    } else if (has_bit(errand.side_columns, column)) {
      merged[column] = values[column];
    }
  }
}

void drive_as_gateway(const Self& self, Meeting& meeting, const Ring& ring, i32 home_items, ItemHandler home,
                      i32 expert_items, ItemHandler expert) {
  Gateway gateway(self, meeting, ring);
  i32 items_left = home_items;
  bool has_ended = meeting.span() == nullptr;
  const auto send = [&](i32 item) {
    const bool sent = home(item);
    items_left -= sent ? 1 : 0;
    return sent;
  };
  meeting.drive_both(home_items, send, expert_items, expert, [&] {
    if (items_left == 0 && !std::exchange(has_ended, true)) meeting.end_errands();
    return gateway.take_turn();
  });
}

}  // namespace ferry::cpu
