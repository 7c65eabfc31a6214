#pragma once

#include "device/cuda/bulk_buffer.cuh"
#include "device/cuda/sum_pipeline.cuh"
#include "ops/moe/compat/combine_extras.cuh"
#include "ops/moe/step_context.cuh"
#include "ops/moe/throughput/combine_roles.cuh"
#include "transport/signal_queue.cuh"

namespace ferry::gpu {

// Lane k gets top-k slot k of an arrival.
__device__ __forceinline__ Slot lane_slot(const RouteTables& route, i32 index) {
  return this_lane() < route.topk ? route.slots[route.slot_at(index, this_lane())] : Slot{-1, 0.0F};
}

// Of the rows that the lanes' slots name.
__device__ __forceinline__ BufferedSum sum_of_own_rows(const CombineStep& step, Slot slot, const Panel& panel,
                                                       std::byte* out) {
  const float weight = step.weighted && step.route.sums_on_each_rank() ? slot.weight : 1.0F;
  return {.own = slot.place < 0 ? Addend{} : Addend::of(step.in.ungrouped(), slot.place, panel, weight),
          .columns = panel.columns,
          .out = out};
}

// A warp that pushes this rank's terms into their homes' rings.
template <class Format, bool kUsual>
class CombineSender {
 public:
  __device__ CombineSender(const CombineStep& step, const Tuning& tuning, const StepContext& context,
                           const PeerView* peers, SignalQueue::Sender signals)
      : step_(step),
        tuning_(tuning),
        context_(context),
        peers_(peers),
        signals_(signals),
        arrivals_(step.route.head->arrivals),
        work_(step.comm.progress().next_peer_item, arrivals_ * step.format.panels) {}

  // For terms that are single rows. A term is signalled while the next is being loaded.
  __device__ void copy_terms(BulkBuffer buffer) {
    for (Place stored{-1};;) {
      const Outgoing term = find_next();
      const Panel panel = panel_of<kUsual>(step_.format, term.panel);
      const bool has_ended = term.place.home < 0;
      if (!has_ended) {
        const i32 row = __reduce_max_sync(kAllLanes, term.slot.place);
        buffer.load(step_.in.at(row, panel.first_column), panel.value_bytes, CachePolicy::of(tuning_.inputs));
      }
      if (stored.home >= 0) {
        BulkBuffer::flush();
        link_model::round_trip();
        signal(stored, has_ended);
      }
      if (has_ended) break;
      const bool invited = await_invitation(term);
      draw_next();
      RowBuffer::fence_async_proxy();
      buffer.store_each(invited && this_lane() == 0 ? image_of(term.place) : nullptr, panel.value_bytes,
                        CachePolicy::of(tuning_.staged));
      if (!invited) break;
      stored = term.place;
    }
    signals_.close();
  }

  // For any others. The next term is looked up while one is being summed.
  __device__ void sum_terms(SumProducer<Format, kUsual> sums) {
    for (Place posted{-1};;) {
      const Outgoing term = find_next();
      if (posted.home >= 0) {
        sums.await();
        signal(posted, term.place.home < 0);
      }
      if (term.place.home < 0 || !await_invitation(term)) break;
      draw_next();
      sums.post(
          sum_of_own_rows(step_, term.slot, panel_of<kUsual>(step_.format, term.panel), image_of(term.place)),
          CachePolicy::of(tuning_.inputs));
      posted = term.place;
    }
    sums.close();
    signals_.close();
  }

 private:
  // In a home's ring.
  struct Place {
    i32 home;  // -1 for none
    i32 item;
    i32 slot;
  };

  // One panel of a term.
  struct Outgoing {
    Place place;
    i32 index;  // of its arrival
    i32 panel;
    Slot slot;  // each of its rows, in some lane
  };

  // Call once for each term, when it waits for no peer any more. An arrival may have several.
  __device__ void draw_next() {
    if (slots_left_ == 0) work_.draw_next();
  }

  __device__ Outgoing find_next() {
    const RouteTables& route = step_.route;
    for (i32 item = 0; work_.take(item); work_.draw_next()) {
      const PanelItem at = panel_item_of<kUsual>(item, arrivals_);
      const Arrival arrival = route.arrivals[at.index];
      if (arrival.source == step_.comm.rank && !route.by_expert()) continue;
      Outgoing term{
          {arrival.source, at.panel * peers_[arrival.source].panel_items},
          arrival.index,
          at.panel,
          route.by_expert() ? lane_slot(route, arrival.index) : Slot{this_lane() == 0 ? arrival.index : -1}};
      term.place.item +=
          route.by_slot ? arrival.token * route.topk + keep_next_slot(term.slot) : arrival.term;
      term.place.slot = step_.ring.slot(term.place.item);
      return term;
    }
    return {{-1}};
  }

  // By slot, each of an arrival's rows is a term, and it has at least one. Returns the number of the next.
  __device__ i32 keep_next_slot(Slot& slot) {
    if (slots_left_ == 0) slots_left_ = __ballot_sync(kAllLanes, slot.place >= 0);
    const i32 lane = __ffs(static_cast<i32>(slots_left_)) - 1;
    slots_left_ &= slots_left_ - 1;
    if (this_lane() != lane) slot.place = -1;
    return lane;
  }

  [[nodiscard]] __device__ std::byte* image_of(Place place) const {
    return step_.ring.slot_memory(context_.window_of(place.home), place.slot);
  }

  // Then also writes the term's side values. False if the step was aborted.
  [[nodiscard]] __device__ bool await_invitation(const Outgoing& term) const {
    const auto [home, item, slot] = term.place;
    const bool has_side = step_.side.width != 0 && term.panel == 0;
    const float side = has_side ? load_side_value(step_, term.index) : 0.0F;
    if (!in_all_lanes(this_lane() != 0 || step_.ring.first_lap(item) ||
                      context_.wait(context_.nodes().invitation(home, slot), item)))
      return false;
    if (has_side && this_lane() < step_.side.width)
      reinterpret_cast<float*>(image_of(term.place) + step_.side.offset)[this_lane()] = side;
    return true;
  }

  // After its last term a warp has time for the fence, which spares a small call the queue.
  __device__ void signal(Place place, bool is_last) {
    u64& word = context_.is_remote(place.home)
                    ? context_.nodes().forward_buffer_of(place.home).written[place.slot]
                    : context_.window_of(place.home).reply(step_.comm.rank, place.slot);
    __syncwarp();
    if (!is_last) {
      signals_.post(word, sequence_value(context_.step_state().epoch, place.item));
    } else if (this_lane() == 0) {
      context_.signal_written(word, place.item);
    }
  }

  const CombineStep& step_;
  const Tuning& tuning_;
  const StepContext& context_;
  const PeerView* peers_;
  SignalQueue::Sender signals_;
  i32 arrivals_;
  WorkCounter work_;
  u32 slots_left_ = 0;  // by slot: those of the present arrival that are still to be sent
};

}  // namespace ferry::gpu
