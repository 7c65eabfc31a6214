#include "transport/net/gateway.h"

#include "core/atomic.h"

namespace ferry {

Gateway::Gateway(const NetContext& net, const WindowLayout& layout, const GatewayArgs& gateway_args,
                 const cpu::RowMath& math, RdmaPuts* direct)
    : net_(net),
      staging_window_(net.staging_window.get(), layout),
      gateway_args_(gateway_args),
      math_(math),
      direct_(direct) {
  for (const int home : net.homes_served)
    homes_[home].invited = net.forward_buffers[home].head().forward_requests_done;
}

PollResult Gateway::poll(std::bitset<kMaxRanks>& invited) {
  bool advanced = false;
  bool done = true;
  for (const int home : net_.homes_served) {
    const ForwardBuffer& forward_buffer = net_.forward_buffers[home];
    while (invite(home, forward_buffer, invited)) advanced = true;
    for (int sent = 0; gateway_args_.sums && sent < kBatchItems && send_run(home, forward_buffer); ++sent)
      advanced = true;
    done &= homes_[home].ended && forward_buffer.head().forward_requests_done == homes_[home].invited;
  }
  for (; done && gateway_args_.summing_warps > 0 && direct_->request_sum(0, {});
       --gateway_args_.summing_warps)
    advanced = true;
  done &= gateway_args_.summing_warps == 0;
  return advanced ? PollResult::kAdvanced : done ? PollResult::kDone : PollResult::kBlocked;
}

bool Gateway::invite(int home, const ForwardBuffer& forward_buffer, std::bitset<kMaxRanks>& invited) {
  Home& state = homes_[home];
  if (state.ended || state.invited == load_acquire(forward_buffer.head().forward_requests_come)) return false;
  const ForwardRequest forward_request = forward_buffer.forward_request(state.invited++);
  if (!gateway_args_.sums) store_release(forward_buffer.head().forward_requests_done, state.invited);
  state.ended = forward_request.rank == ForwardRequest::kEnd;
  if (!state.ended) {
    store_release(forward_buffer.head().invited[gateway_args_.ring.slot(forward_request.item)],
                  sequence_value(gateway_args_.epoch, forward_request.item));
    invited.set(forward_request.rank);
  }
  return true;
}

bool Gateway::send_run(int home, const ForwardBuffer& forward_buffer) {
  const Ring& ring = gateway_args_.ring;
  const u64 first = forward_buffer.head().forward_requests_done;
  std::array<ForwardRequest, kMaxTopk> run;
  std::size_t count = 0;
  ForwardRequest last{.ends_run = false};
  while (!last.ends_run && count < run.size()) {
    if (first + count == homes_[home].invited) return false;
    last = forward_buffer.forward_request(first + count);
    if (last.rank == ForwardRequest::kEnd) {
      store_release(forward_buffer.head().forward_requests_done, first + count + 1);
      return true;
    }
    if (load_acquire(forward_buffer.head().written[ring.slot(last.item)]) <
        sequence_value(gateway_args_.epoch, last.item))
      return false;
    run.at(count++) = last;
  }

  const Panel panel = gateway_args_.format.panel_of_item(last.item, gateway_args_.panel_items[home]);
  const i32 bytes =
      panel.bytes() + (panel.first_column == 0 ? gateway_args_.side_width * i32{sizeof(float)} : 0);
  const bool kernel_sends = direct_ != nullptr && count > 1;
  if (kernel_sends) {
    if (!direct_->request_sum(home, {run.data(), count})) return false;
  } else if (direct_ != nullptr) {
    direct_->pass_on(home, i64{ring.slot(last.item)} * ring.slot_bytes, bytes);
  } else {
    put_sum(home, forward_buffer, {run.data(), count}, panel, bytes);
  }
  store_release(forward_buffer.head().forward_requests_done, first + count);
  if (kernel_sends) return true;
  net_.endpoint->message_for(home).add(
      WireOp::kSignal, staging_window_.offset_of(&staging_window_.reply(net_.rank, ring.slot(last.item))),
      sequence_value(gateway_args_.epoch, last.item));
  return true;
}

void Gateway::put_sum(int home, const ForwardBuffer& forward_buffer, std::span<const ForwardRequest> run,
                      const Panel& panel, i32 bytes) {
  const Ring& ring = gateway_args_.ring;
  std::array<Addend, kMaxTopk> addends{};
  for (std::size_t at = 0; at < run.size(); ++at) {
    addends.at(at) = {forward_buffer.ring() + i64{ring.slot(run[at].item)} * ring.slot_bytes,
                      gateway_args_.format.element_bytes, 1.0F};
  }
  std::byte* out =
      net_.endpoint->message_for(home, bytes)
          .add_bytes(WireOp::kPut, staging_window_.offset_of(ring.memory(staging_window_, run.back().item)),
                     bytes);
  if (run.size() == 1) {
    std::memcpy(out, addends[0].data, bytes);
    return;
  }
  math_.cached.sum(gateway_args_.dtype, std::span(addends.data(), run.size()), panel.columns, out);
  std::memset(out + panel.value_bytes, 0, bytes - panel.value_bytes);
  for (std::size_t at = 0; at < run.size() && bytes != panel.bytes(); ++at)
    merge_side(run[at], addends.at(at).data + panel.bytes(), out + panel.bytes());
}

void Gateway::merge_side(const ForwardRequest& forward_request, const std::byte* image,
                         std::byte* out) const {
  if (!gateway_args_.sends_side[forward_request.rank]) return;
  const auto* values = reinterpret_cast<const float*>(image);
  for (i32 column = 0; column < gateway_args_.side_width; ++column)
    forward_request.merge_side(column, values[column], reinterpret_cast<float*>(out)[column]);
}

}  // namespace ferry
