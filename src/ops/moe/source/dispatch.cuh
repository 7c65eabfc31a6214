#pragma once

#include "device/cuda/cast.cuh"
#include "device/cuda/divisor.cuh"
#include "ops/moe/source/steps.h"
#include "ops/moe/step_context.cuh"

namespace ferry::gpu {

// How a launch goes about it. It changes no result.
struct SourceDispatchShape {
  Divisor pieces;     // of each row
  i32 piece_columns;  // as the row travels
  Divisor flags;      // `SourceDispatchStep::flags`
};

struct SourceDispatchShared {
  StepShared context;
  Seating seating;
  SourceCounts counts;
};

// One block's part in a dispatch to the source layout. It sends its share, raises its share of the flags, and
// ends. Only the last block waits for the peers' rows, so the shares can be dealt out beforehand.
template <bool kCasts>
class SourceDispatch {
 public:
  __device__ SourceDispatch(const SourceDispatchStep& step, const SourceDispatchShape& shape,
                            SourceDispatchShared& shared)
      : step_(step),
        rows_(step.rows),
        comm_(step.rows.comm),
        shape_(shape),
        shared_(shared),
        context_(step.rows.comm, shared.context, blocks()) {}

  __device__ void run() const {
    pdl_wait();
    send();
    const bool has_published = context_.step_state().awaits_headers_before_writing();
    if (!context_.leave_to_wait([&] { signal(has_published); })) return;
    if (context_.all_fine()) receive();
    if (context_.outcome() != Outcome::kFine) [[unlikely]]
      cold_path([&step = step_] { poison(this_block(), step); });
    context_.finish(0);
  }

 private:
  static constexpr i32 kThreads = kSourceWarps * kWarpLanes;
  static constexpr i32 kOpeners = StepContext::kLeastThreads;
  static constexpr i32 kVectorBytes = sizeof(uint4) * kWarpLanes;  // of a warp

  [[nodiscard]] __device__ static i32 blocks() { return static_cast<i32>(gridDim.x); }
  [[nodiscard]] __device__ static i32 block() { return static_cast<i32>(blockIdx.x); }

  // The first warps open the step, so they are the last to get other work.
  [[nodiscard]] __device__ static i32 first_position() {
    return (this_thread() + kThreads - kOpeners) % kThreads;
  }
  [[nodiscard]] __device__ i32 positions() const {
    return block() < comm_.ranks ? step_.capacity() * rows_.route.topk : 0;
  }

  __device__ void send() const {
    const i32 items = rows_.route.tokens * shape_.pieces.value;
    i32 item = (kSourceWarps - 1 - this_warp()) * blocks() + block();
    context_.open([&] { return header_of(step_.count); }, SourceDispatchStep::kPart);
    if (this_warp() == 0) shared_.seating.load({this_lane(), kWarpLanes}, step_.count.placement);
    i32 rank = item < items ? prepare_piece(item) : -1;
    const SourceSlot first =
        first_position() < positions() ? SourceSlot::at(step_, first_position()) : SourceSlot{};
    if (!context_.has_begun() || !context_.await_turn()) [[unlikely]]
      return;
    if (block() == 0) keep_slots(first);
    if (context_.step_state().awaits_headers_before_writing() &&
        !cold_path([context = context_] { return meet(context); })) [[unlikely]]
      return;
    send_slots(first);
    if (block() == 0) raise_spare_flags();
#pragma unroll 1
    while (item < items) {
      const i32 next = item + kSourceWarps * blocks();
      const i32 next_rank = next < items ? prepare_piece(next) : -1;
      send_piece(item, rank);
      item = next;
      rank = next_rank;
    }
  }

  // Block.
  __device__ static bool meet(const StepContext& context) {
    if (block() == 0) context.publish();
    return context.collect([](i32, const Header&) {});
  }

  template <class Visit>
  __device__ void for_each_slot(SourceSlot slot, Visit visit) const {
    for_range(first_position(), positions(), kThreads, [&](i32 position) {
      if (position >= kThreads) slot = SourceSlot::at(step_, position);
      visit(position, slot);
    });
  }

  // Block. A bad id is reported in the header.
  __device__ void keep_slots(const SourceSlot& first) const {
    bool saw_bad_id = false;
    for_each_slot(first, [&](i32 position, const SourceSlot& slot) {
      slot.keep(step_, position);
      saw_bad_id |= slot.is_bad;
    });
    if (__syncthreads_or(saw_bad_id) == 0) [[likely]]
      return;
    cold_path([&step = step_, &header = context_.own_header()] {
      i32 position = 0;
      while (!SourceSlot::at(step, position).is_bad) ++position;
      if (this_thread() == 0) report_bad_id(step.count, position, header);
      __syncthreads();
    });
  }

  __device__ void send_slots(const SourceSlot& first) const {
    for_each_slot(first, [&](i32 position, const SourceSlot& slot) {
      for_range(block(), comm_.ranks, blocks(), [&](i32 peer) {
        if (context_.reaches(peer))
          slot.send(step_, position, peer, context_.window_of(peer), shared_.seating);
      });
    });
  }

  [[nodiscard]] __device__ Panel panel_of(i32 item, i32 token) const {
    RowFormat format = rows_.format;
    format.panel_columns = shape_.piece_columns;
    return format.panel(item - token * shape_.pieces.value);
  }

  // Starts the piece on its way into the cache. Lane k returns the rank of the token's slot k, or -1.
  __device__ i32 prepare_piece(i32 item) const {
    const i32 token = shape_.pieces.quotient(item);
    prefetch(input_panel(rows_, token, panel_of(item, token)));
    bool bad = false;
    return this_lane() < rows_.route.topk ? seat_of_id(step_.count, token, this_lane(), bad).rank : -1;
  }

  __device__ void send_piece(i32 item, i32 rank) const {
    const i32 token = shape_.pieces.quotient(item);
    const Panel panel = panel_of(item, token);
    const InputPanel input = input_panel(rows_, token, panel);
    // A rank's row goes to the first lane that has the rank.
    const bool leads = count_bits_below(__match_any_sync(kAllLanes, rank), this_lane()) == 0 && rank >= 0;
    std::byte* values = rows_.out.at(step_.own_row(token), panel.first_column);
    const i64 to_scales = rows_.out_scales.at(step_.own_row(token), panel.first_word) - values;
    if (leads) values = moved_to(context_.window_of(rank), comm_, values);
    const auto spread = [&](auto store) {
      for_each_lane(leads, [&](i32 lane) { store(pointer_in_lane(values, lane)); });
    };
    if constexpr (kCasts) {
      cast_grains(rows_.cast, rows_.in_dtype, input, [&](const Grain& grain) {
        spread([&](std::byte* to) { grain.store(to, to + to_scales, rows_.cast.cast == Cast::kNvFp4); });
      });
    } else {
      copy_piece(
          input,
          {rows_.in_scales.at(token, panel.first_word), static_cast<i32>(rows_.in_scales.column_stride)},
          panel, to_scales, spread);
    }
  }

  template <class Spread>
  __device__ void copy_piece(const InputPanel& input, const Addend& scales, const Panel& panel, i64 to_scales,
                             Spread spread) const {
    const Addend& row = input.row;
    const auto load_word = [&](i32 word) {
      return word < panel.words ? *reinterpret_cast<const u32*>(scales.data + i64{word} * scales.stride) : 0;
    };
    u32 held = load_word(this_lane());
    if (row.stride == input.element_bytes && low_bits(row.data) % 16 == 0) [[likely]] {
      constexpr i32 kBatch = 4;  // loads in flight
      const CachePolicy loads = CachePolicy::of(L2Policy::kEvictFirst);
      const CachePolicy stores = CachePolicy::of(L2Policy::kNormal);
      for_range(0, panel.value_bytes, kBatch * kVectorBytes, [&](i32 done) {
        const i32 first = done + 16 * this_lane();
        const auto is_in_piece = [&](i32 i) { return first + i * kVectorBytes < panel.value_bytes; };
        uint4 batch[kBatch] = {};
#pragma unroll
        for (i32 i = 0; i < kBatch; ++i)
          load_vector_if(is_in_piece(i), batch[i], row.data + first + i * kVectorBytes, loads);
        spread([&](std::byte* to) {
#pragma unroll
          for (i32 i = 0; i < kBatch; ++i)
            store_vector_if(is_in_piece(i), to + first + i * kVectorBytes, batch[i], stores);
        });
      });
    } else {
      spread([&](std::byte* to) {
        cold_path([to, input] {
          copy_elements(to, input.row.data, input.columns, input.element_bytes, input.row.stride);
        });
      });
    }
    for_range(0, panel.words, kWarpLanes, [&](i32 done) {
      const i32 word = done + this_lane();
      spread([&](std::byte* to) {
        if (word < panel.words) reinterpret_cast<u32*>(to + to_scales)[word] = held;
      });
      held = load_word(word + kWarpLanes);
    });
  }

  // The header's fence and the flags' are in different warps, so they take their time together.
  __device__ void signal(bool has_published) const {
    if (block() == 0 && !has_published) context_.publish();
    const i32 peer = this_thread() - kOpeners;
    if (peer < 0 || peer >= comm_.ranks || !context_.reaches(peer)) return;
    context_.raise_flag(SourceDispatchStep::flag(context_.window_of(peer), comm_.rank, block()));
  }

  // Calls `visit(peer, number)` for each flag of each rank.
  template <class Visit>
  __device__ void for_each_flag(const ThreadGroup& threads, Visit visit) const {
    threads.for_each(comm_.ranks * shape_.flags.value, [&](i32 at) {
      const i32 peer = shape_.flags.quotient(at);
      if (context_.reaches(peer)) visit(peer, at - peer * shape_.flags.value);
    });
  }

  // Those that have no block stand for no writes.
  __device__ void raise_spare_flags() const {
    for_each_flag(this_block(), [&](i32 peer, i32 number) {
      u64& flag = SourceDispatchStep::flag(context_.window_of(peer), comm_.rank, number);
      if (number >= blocks()) system_word(flag).store(context_.number(), cuda::memory_order_relaxed);
    });
  }

  // Block.
  __device__ void receive() const {
    shared_.counts.clear(this_block(), step_);
    if (this_warp() == 0) {
      context_.handshake();
    } else {
      for_each_flag({this_thread() - kWarpLanes, kThreads - kWarpLanes}, [&](i32 peer, i32 number) {
        context_.await_flag_or_failure(SourceDispatchStep::flag(comm_.window(), peer, number));
      });
    }
    if (!context_.all_fine()) [[unlikely]]
      return;
    pdl_launch_dependents();
    end_source_dispatch(this_block(), step_, context_.number(), shared_.counts,
                        [&](i32 peer) { return context_.reaches(peer); });
  }

  const SourceDispatchStep& step_;
  const DispatchStep& rows_;
  const DeviceComm& comm_;
  const SourceDispatchShape& shape_;
  SourceDispatchShared& shared_;
  StepContext context_;
};

}  // namespace ferry::gpu
