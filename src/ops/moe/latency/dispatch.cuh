#pragma once

#include "device/cuda/cast.cuh"
#include "device/cuda/row_buffer.cuh"
#include "ops/moe/latency/metadata_reader.h"
#include "ops/moe/latency/metadata_writer.cuh"
#include "ops/moe/poison.h"

namespace ferry::gpu {

// How a launch goes about a dispatch through the slots. It changes no result.
struct SlotDispatchShape {
  i32 prefix_sums_bytes;  // dynamic shared memory holds these, and then the buffers; before either, the
                          // planner's tables
  i32 buffer_bytes;       // for each warp
  i32 piece_bits;         // of the rows that this rank sends
  ChunkShift pieces;      // of those that it receives
};

struct SlotDispatchShared {
  StepShared context;
  Seating seating;
  Mbarrier mbarrier[kSlotDispatchWarps];
};

// One block's part in a dispatch through the slots. Block 0 plans while the others push rows, so no block
// waits to learn its role. That relies on block 0 being scheduled first, as CUB's scans do.
class SlotDispatch {
 public:
  __device__ SlotDispatch(const SlotDispatchStep& step, const SlotDispatchShape& shape, const Tuning& tuning,
                          SlotDispatchShared& shared, std::byte* memory)
      : step_(step),
        rows_(step.rows),
        shape_(shape),
        tuning_(tuning),
        shared_(shared),
        memory_(memory),
        context_(step.rows.comm, shared.context, static_cast<i32>(gridDim.x)),
        buffer_(memory + shape.prefix_sums_bytes + this_warp() * shape.buffer_bytes,
                &shared.mbarrier[this_warp()], tuning.bulk) {}

  [[nodiscard]] __device__ const StepContext& context() const { return context_; }

  // All of the block's own work.
  __device__ void run() {
    pdl_wait();
    const i32 items = step_.part.sends() ? rows_.route.tokens << shape_.piece_bits : 0;
    const bool has_items = this_warp() < items;
    WarpWorkCounter work(rows_.comm.progress(), this_warp(), kSlotDispatchWarps,
                         has_items && blockIdx.x != 0);
    MetadataWriter::Choosing first;
    if (step_.part.sends() && blockIdx.x == 0) first = MetadataWriter::read(step_, 0);
    if (this_warp() == kSlotDispatchWarps / 2)
      shared_.seating.load({this_lane(), kWarpLanes}, step_.count.placement);
    if (!context_.begin([&] { return header_of(step_); }, step_.part)) return;
    if (step_.part.sends()) {
      if (!context_.await_bank()) return;
      if (context_.is_leader()) plan(first);
      if (has_items && blockIdx.x == 0) work.draw_next();
    }
    if (send_and_meet(work, context_.may_write_banks() ? items : 0) && step_.part.receives()) receive();
  }

  // True in the last block, which ends the step.
  __device__ bool leave() const {
    if (!context_.leave(pushes_direct() ? Wrote::kToPeers : Wrote::kOnlyRows)) return false;
    context_.release_exposed(true);
    if (context_.outcome() != Outcome::kFine || step_.part.phase == Phase::kSend) {
      cold_path([&step = step_, &prefix_sums = prefix_sums(), outcome = context_.outcome()] {
        if (outcome == Outcome::kOverflowed) prefix_sums.report_overflow(this_block(), step.rows.comm);
        leave_outputs(this_block(), step, outcome);
      });
    }
    context_.finish(0);
    return true;
  }

 private:
  // The block's last warps write the route while the others copy rows.
  static constexpr i32 kRouteWarps = 4;
  static constexpr i32 kRowWarps = kSlotDispatchWarps - kRouteWarps;

  // Where a lane's piece goes, if anywhere, and the flag that will say so.
  struct Destination {
    RowPlace row;
    u64* flags = nullptr;
  };

  [[nodiscard]] __device__ bool pushes_direct() const { return step_.header.exposure.exposed(); }
  [[nodiscard]] __device__ PrefixSums& prefix_sums() const { return *reinterpret_cast<PrefixSums*>(memory_); }

  [[nodiscard]] __device__ MetadataReader reader() const {
    return {step_, shared_.seating, prefix_sums(), context_.step_state().bank(), context_.headers()};
  }

  __device__ void plan(const MetadataWriter::Choosing& first) const {
    if (context_.may_write_banks()) MetadataWriter(step_, memory_).write(step_, context_, first);
    context_.publish();
  }

  // Reads each piece of each token once, and writes it to every rank that it goes to. Each warp also meets
  // the peers, once: after its last piece, or while it holds its first if it must know their headers to send
  // that.
  __device__ bool send_and_meet(WarpWorkCounter& work, i32 items) {
    const bool meets_first = pushes_direct() || context_.step_state().awaits_headers_before_writing();
    const RowFormat pieces = rows_.format.halved(shape_.piece_bits);
    bool met = !meets_first && step_.part.phase == Phase::kSend;
#pragma unroll 1
    while (true) {
      i32 item = 0;
      const bool holds = work.take(items, item);
      const i32 token = item >> shape_.piece_bits;
      const Panel panel = pieces.panel(item & ((1 << shape_.piece_bits) - 1));
      Seat seat;
      if (holds && panel.columns > 0) seat = pack(token, panel);
      if (holds) work.draw_next();
      if (!met && (meets_first || !holds)) {
        met = true;
        if (!meet()) return false;
      }
      if (!holds) return true;
      if (kAcrossNodes && panel.columns > 0) post_piece(token, panel, seat);
      if (panel.columns > 0) send_piece(token, panel, lane_destination(token, seat));
    }
  }

  // Brings a piece to the buffer. Lane k returns the seat of the token's slot k.
  __device__ Seat pack(i32 token, const Panel& panel) {
    const InputPanel input = input_panel(rows_, token, panel);
    const bool casts = rows_.cast.cast != Cast::kNone;
    buffer_.wait_store_read();
    if (casts) {
      prefetch(input);
    } else {
      buffer_.load(input.row, input.columns, input.element_bytes, CachePolicy::of(tuning_.inputs));
    }
    bool bad = false;
    const Seat seat = this_lane() < rows_.route.topk ? chosen_seat(step_, token, this_lane(), bad) : Seat{};
    if (casts)
      cast_panel(rows_.cast, rows_.in_dtype, input, buffer_.data(), buffer_.data() + panel.scale_offset());
    buffer_.settle();
    return seat;
  }

  // Block. Waits for every header, and adds up the histograms.
  __device__ bool meet() const {
    if (context_.await_headers() && this_warp() == kSlotDispatchWarps / 2) context_.validate_headers();
    if (step_.part.phase == Phase::kSend) return context_.all_fine();
    reader().add_histograms(this_block());
    if (context_.outcome() != Outcome::kFine) return false;
    if (prefix_sums().outcome == Outcome::kFine) return true;
    __syncthreads();
    context_.fail(Outcome::kOverflowed);
    return false;
  }

  // A rank's slot goes to the first lane that has the rank.
  [[nodiscard]] __device__ Destination lane_destination(i32 token, Seat seat) const {
    const bool first =
        count_bits_below(__match_any_sync(kAllLanes, static_cast<i32>(seat.rank)), this_lane()) == 0;
    if (!seat.taken() || context_.is_remote(seat.rank)) return {};
    if (pushes_direct() && context_.exposes(seat.rank)) {
      const i32 row = reader().row_of(picks_in(context_.own_bank())[token * rows_.route.topk + this_lane()]);
      if (row < 0 || !(first || rows_.route.padded())) return {};
      return {context_.window_of(seat.rank).exposed_row(context_.headers()[seat.rank].exposure, row)};
    }
    if (!first) return {};
    const RowSlot slot =
        context_.bank_of(seat.rank).row_from(rows_.comm.rank, token, rows_.format.slot_bytes);
    return {place_of(slot, rows_.format), slot.flags};
  }

  // One work batch serves all the token's remote ranks.
  __device__ void post_piece(i32 token, const Panel& panel, Seat seat) const {
    const i32 peer = context_.is_remote(seat.rank) ? seat.rank : -1;
    if (__ballot_sync(kAllLanes, peer >= 0) == 0) return;
    const bool sends = last_bit(__match_any_sync(kAllLanes, peer)) == this_lane() && peer >= 0;
    const bool casts = rows_.cast.cast != Cast::kNone;
    WorkBatchWriter batch(rows_.comm);
    std::byte* scales = batch.send_buffer() + panel.scale_offset();
    RowBuffer::fence_async_proxy();
    buffer_.store(batch.send_buffer(), panel.value_bytes, CachePolicy::of(tuning_.staged));
    copy_words<u32, 2>(
        scales, casts ? buffer_.data() + panel.scale_offset() : rows_.in_scales.at(token, panel.first_word),
        panel.words, casts ? sizeof(u32) : rows_.in_scales.column_stride);

    const RowSlot slot = context_.own_bank().row_from(rows_.comm.rank, token, rows_.format.slot_bytes);
    const i32 offset = panel.first_column * rows_.format.element_bytes;
    batch.put_rows(sends, peer, slot.data + offset, batch.send_buffer(), panel.value_bytes);
    batch.put_rows(sends, peer, place_of(slot, rows_.format).scales + panel.first_word * sizeof(u32), scales,
                   panel.words * i64{sizeof(u32)});
    batch.signal(sends, peer, slot.flag(offset), context_.number());
    buffer_.flush();
    batch.send();
  }

  __device__ void send_piece(i32 token, const Panel& panel, const Destination& to) const {
    const bool casts = rows_.cast.cast != Cast::kNone;
    spread(panel, casts ? buffer_.data() + panel.scale_offset() : rows_.in_scales.at(token, panel.first_word),
           casts ? sizeof(u32) : rows_.in_scales.column_stride, to.row, pushes_direct());
    buffer_.flush();
    if (to.flags != nullptr)
      context_.raise_flag(RowSlot{nullptr, to.flags}.flag(panel.first_column * rows_.format.element_bytes));
  }

  // Writes the buffer's values, and the panel's scales from `scales`, to the row of every lane that has one.
  __device__ void spread(const Panel& panel, const std::byte* scales, i64 scale_stride, const RowPlace& to,
                         bool to_outputs) const {
    const bool has_row = to.values != nullptr;
    const auto load_word = [&](i32 word) {
      return word < panel.words ? *reinterpret_cast<const u32*>(scales + word * scale_stride) : 0;
    };
    const CachePolicy scale_policy = CachePolicy::for_scales(to_outputs, rows_.out_scales);
    const CachePolicy policy = CachePolicy::of(to_outputs ? tuning_.outputs : tuning_.staged);
    u32 held = load_word(this_lane());
    buffer_.store_each(has_row ? to.values + panel.first_column * rows_.format.element_bytes : nullptr,
                       panel.value_bytes, policy);
    for_range(0, panel.words, kWarpLanes, [&](i32 done) {
      const i32 word = done + this_lane();
      const u32 next = load_word(word + kWarpLanes);
      for_each_lane(has_row, [&](i32 lane) {
        std::byte* at = pointer_in_lane(to.scales, lane) +
                        i64{panel.first_word + word} * __shfl_sync(kAllLanes, to.scale_stride, lane);
        if (word < panel.words) store_word(at, held, scale_policy);
      });
      held = next;
    });
  }

  // No peer waits for any of this, so it can be dealt out beforehand, whichever blocks are resident.
  __device__ void receive() {
    const MetadataReader metadata_blocks = reader();
    const i32 blocks = static_cast<i32>(gridDim.x);
    const i32 job = this_warp() - kRowWarps;
    if (step_.plans && (job >= 0 || pushes_direct())) write_route(metadata_blocks, job);
    if (job < 0) {
      const i32 bits = shape_.pieces.for_warps(metadata_blocks.arrivals(), blocks * kRowWarps);
      const RowFormat pieces = rows_.format.halved(bits);
      bool going = true;
      // From the last block down, because the first are still busy with their own rows.
      for_range(blocks * kRowWarps - 1 - grid_warp(kRowWarps), metadata_blocks.arrivals() << bits,
                blocks * kRowWarps, [&](i32 item) {
                  const Panel panel = pieces.panel(item & ((1 << bits) - 1));
                  going =
                      going && (panel.columns <= 0 || receive_piece(metadata_blocks, item >> bits, panel));
                });
      buffer_.wait_store_read();
    }
    if (moe_signature(rows_.header).align > 1)
      cold_path([&rows = rows_, metadata_blocks] { zero_gaps(rows, metadata_blocks); });
  }

  // When peers push the rows, the warps that would have copied them take the longest job.
  __device__ void write_route(const MetadataReader& metadata_blocks, i32 job) const {
    const i32 lanes = static_cast<i32>(gridDim.x) * kWarpLanes;
    const ThreadGroup threads =
        job < 0 ? ThreadGroup{grid_warp(kRowWarps) * kWarpLanes + this_lane(), kRowWarps * lanes}
                : ThreadGroup{static_cast<i32>(blockIdx.x) * kWarpLanes + this_lane(), lanes};
    if (pushes_direct() ? job < 0 : job == 0) metadata_blocks.write_slots(threads);
    if (job == 1) metadata_blocks.write_arrivals(threads);
    if (job == 2) metadata_blocks.write_terms(threads, context_.number());
    if (job == 3) metadata_blocks.write_summary(threads);
    // If the step is aborted, the last block poisons the route, and that must come after this.
    if (job >= 2) __threadfence();
  }

  __device__ bool receive_piece(const MetadataReader& metadata_blocks, i32 arrival, const Panel& panel) {
    const RouteTables& route = rows_.route;
    const RowFormat& format = rows_.format;
    const MetadataReader::Listed listed = metadata_blocks.listed(arrival);
    if (pushes_direct() && context_.exposes(listed.source)) return true;
    const TokenMeta entry = *listed.entry;
    const TopkMeta choice = listed.choices[min(this_lane(), route.topk - 1)];
    const RowSlot slot =
        context_.bank_from(listed.source).row_from(listed.source, entry.token, format.slot_bytes);

    if (!context_.await_row(slot, format, listed.source)) return false;
    RowBuffer::fence_async_proxy();
    buffer_.wait_store_read();
    buffer_.load({slot.data + panel.first_column * format.element_bytes, 1}, round_up(panel.value_bytes, 16),
                 1, CachePolicy::of(tuning_.inputs));

    i32 row = this_lane() == 0 ? arrival : -1;
    if (route.by_expert())
      row = has_bit(entry.slots, this_lane()) ? metadata_blocks.row_of(listed.source, choice) : -1;
    const RowPlace to = row < 0 ? RowPlace{} : RowPlace::of(rows_.out, rows_.out_scales, row);
    const std::byte* scales = place_of(slot, format).scales + panel.first_word * sizeof(u32);
    prefetch_nearby(scales, panel.words * i32{sizeof(u32)});
    buffer_.settle();
    spread(panel, scales, sizeof(u32), to, true);
    return true;
  }

  __device__ static void zero_gaps(const DispatchStep& rows, const MetadataReader& metadata_blocks) {
    const Panel whole = rows.format.whole();
    const i32 warps = static_cast<i32>(gridDim.x) * kSlotDispatchWarps;
    for_range(0, rows.route.local_experts, 1, [&](i32 expert) {
      const Gap gap = metadata_blocks.gap(expert);
      for_range(gap.begin + (grid_warp(kSlotDispatchWarps) + warps - gap.begin % warps) % warps, gap.end,
                warps, [&](i32 row) {
                  zero_bytes(rows.out.at(row, 0), whole.value_bytes);
                  for_range(this_lane(), whole.words, kWarpLanes,
                            [&](i32 word) { rows.out_scales.get<u32>(row, word) = 0; });
                });
    });
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const SlotDispatchShape& shape_;
  const Tuning& tuning_;
  SlotDispatchShared& shared_;
  std::byte* memory_;
  StepContext context_;
  RowBuffer buffer_;
};

}  // namespace ferry::gpu
