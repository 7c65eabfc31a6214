#pragma once

#include "device/cuda/bulk_buffer.cuh"
#include "ops/moe/latency/fast/planner.cuh"
#include "ops/moe/latency/fast/sender.cuh"
#include "ops/moe/poison.h"

namespace ferry::gpu {

// How a launch goes about it. It changes no result.
struct FastDispatchShape {
  // A block's first warps are its notify warps: they meet the peers and compute the offsets, while the rest
  // move rows.
  static constexpr i32 kNotifyWarps = 6;
  static constexpr i32 kRowWarps = kFastDispatchWarps - kNotifyWarps;

  Divisor sent_pieces;  // of each row
  Divisor copied_pieces;
  i32 buffer_bytes;  // for each row warp, after the offsets
  i32 offsets_bytes;
  i64 group_stride;  // of the output's rows
  i64 scale_group_stride;
};

struct FastDispatchShared {
  StepShared context;
  FastOffsets::Shared offsets;
  Mbarrier mbarrier[kFastDispatchWarps];
};

// One block's part in a dispatch to the padded layout. Block 0 plans while the others send.
template <bool kCasts>
class FastDispatch {
 public:
  __device__ FastDispatch(const SlotDispatchStep& step, const FastDispatchShape& shape, const Tuning& tuning,
                          FastDispatchShared& shared, std::byte* memory)
      : step_(step),
        rows_(step.rows),
        shape_(shape),
        tuning_(tuning),
        shared_(shared),
        buffers_(memory + shape.offsets_bytes),
        context_(step.rows.comm, shared.context, static_cast<i32>(gridDim.x)),
        offsets_(step, context_, shared.offsets, memory),
        warp_(this_warp()) {}

  __device__ void run() {
    const bool plans = step_.part.sends() && blockIdx.x == 0;
    const bool has_items = warp_ >= kNotifyWarps && warp_ - kNotifyWarps < items();
    const FastPlanner planner(step_, buffers_);
    pdl_wait();
    WarpWorkCounter work(rows_.comm.progress(), warp_ - kNotifyWarps, kRowWarps, has_items && !plans);
    if (warp_ < kNotifyWarps - 1) {
      context_.open([&] { return step_.header; }, step_.part);
    } else if (warp_ < kNotifyWarps) {
      offsets_.open();
    } else if (plans) {
      planner.read({this_thread() - kNotifyWarps * kWarpLanes, kRowWarps * kWarpLanes});
    }
    if (!context_.has_begun() || (step_.part.sends() && !context_.await_bank())) [[unlikely]]
      return;
    if (plans) {
      if (context_.may_write_banks()) [[likely]]
        planner.write(context_);
      context_.publish();
      if (has_items) work.draw_next();
    }
    if (warp_ < kNotifyWarps) {
      compute_offsets();
    } else {
      move_rows(work);
    }
  }

  // The last block ends the step.
  __device__ void leave() const {
    if (!context_.leave(pushes_direct() ? Wrote::kToPeers : Wrote::kOnlyRows)) return;
    context_.release_exposed(true);
    if (context_.outcome() != Outcome::kFine || step_.part.phase == Phase::kSend) [[unlikely]] {
      if (context_.outcome() == Outcome::kOverflowed) offsets_.report_overflow();
      cold_path(
          [&step = step_, outcome = context_.outcome()] { leave_outputs(this_block(), step, outcome); });
    }
    context_.finish(0);
  }

 private:
  static constexpr i32 kNotifyWarps = FastDispatchShape::kNotifyWarps;
  static constexpr i32 kRowWarps = FastDispatchShape::kRowWarps;

  enum Barrier : i32 { kHeadersIn = 1, kOffsetsDone };

  [[nodiscard]] __device__ bool pushes_direct() const { return step_.header.exposure.exposed(); }
  [[nodiscard]] __device__ i32 items() const {
    return step_.part.sends() ? rows_.route.tokens * shape_.sent_pieces.value : 0;
  }

  [[nodiscard]] __device__ bool meets_first() const {
    return pushes_direct() || context_.step_state().awaits_headers_before_writing();
  }

  // Every warp calls this once, if the block meets the peers at all.
  [[nodiscard]] __device__ bool await_offsets() const {
    sync_warps(kOffsetsDone, kFastDispatchWarps);
    return context_.outcome() == Outcome::kFine && !offsets_.lacks_room();
  }

  // A thread group of `warps` notify warps from each block, of which this is number `index`.
  [[nodiscard]] __device__ static ThreadGroup notify_warps_of_grid(i32 index, i32 warps) {
    const i32 blocks = static_cast<i32>(gridDim.x);
    return {(index * blocks + static_cast<i32>(blockIdx.x)) * kWarpLanes + this_lane(),
            warps * blocks * kWarpLanes};
  }

  __device__ void compute_offsets() const {
    const bool receives = step_.part.receives();
    if (!receives && !meets_first()) return;
    const bool came = warp_ == 0 && context_.await_headers();
    sync_warps(kHeadersIn, kNotifyWarps);
    if (warp_ == 0) {
      if (came) context_.validate_headers();
    } else if (receives && warp_ == 1) {
      offsets_.add_own();
    } else if (receives) {
      offsets_.add_seats({this_thread() - 2 * kWarpLanes, (kNotifyWarps - 2) * kWarpLanes});
    }
    if (!await_offsets()) [[unlikely]] {
      if (context_.outcome() == Outcome::kFine) context_.fail(Outcome::kOverflowed);
      return;
    }
    if (!receives) return;
    if (warp_ < 2) {
      if (warp_ == 0 && blockIdx.x == 0) offsets_.write_summary();
      if (warp_ == 1) offsets_.write_source_runs(notify_warps_of_grid(0, 1));
      // If the step is aborted, the last block poisons these, and that must come later.
      if (blockIdx.x == 0 || step_.index.provenance.source_runs != nullptr)
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
    } else if (warp_ < 4) {
      offsets_.write_terms(notify_warps_of_grid(warp_ - 2, 2));
    } else {
      offsets_.zero_unused_weights(notify_warps_of_grid(warp_ - 4, 2));
    }
  }

  __device__ void move_rows(WarpWorkCounter& work) const {
    const FastSender<kCasts> sender(step_, tuning_, context_, offsets_);
    const i32 count = context_.may_write_banks() ? items() : 0;
    bool met = false;
    for (i32 item = 0; work.take(count, item);) {
      work.draw_next();
      sender.prefetch_piece(item, shape_.sent_pieces);
      if (!met && meets_first()) [[unlikely]] {
        met = true;
        if (!await_offsets()) return;
      }
      sender.send_piece(item, shape_.sent_pieces);
    }
    if (!step_.part.receives() && !meets_first()) return;
    BulkBuffer buffer(buffers_ + (warp_ - kNotifyWarps) * shape_.buffer_bytes,
                      &shared_.mbarrier[static_cast<u32>(warp_) % kFastDispatchWarps]);
    if (!(met || await_offsets()) || !step_.part.receives()) return;

    // No peer waits for this, so it can be dealt out beforehand, whichever blocks are resident.
    const i32 blocks = static_cast<i32>(gridDim.x);
    const i32 pieces = offsets_.arrivals() * shape_.copied_pieces.value;
#pragma unroll 1
    for (i32 item = (warp_ - kNotifyWarps) * blocks + static_cast<i32>(blockIdx.x); item < pieces;
         item += kRowWarps * blocks) {
      if (!receive_piece(buffer, item)) break;
    }
    BulkBuffer::flush();
  }

  // A row's first piece also brings its scales, and enters it in the route.
  __device__ bool receive_piece(BulkBuffer& buffer, i32 item) const {
    const RowFormat& format = rows_.format;
    const i32 arrival = shape_.copied_pieces.quotient(item);
    const i32 offset = (item - arrival * shape_.copied_pieces.value) * shape_.buffer_bytes;
    const i32 bytes = min(shape_.buffer_bytes, format.whole().value_bytes - offset);
    const FastOffsets::Listed listed = offsets_.listed(arrival);
    const bool is_staged = !(pushes_direct() && context_.exposes(listed.source));
    const RowSlot slot = context_.own_bank().row_from(listed.source, listed.entry.token, format.slot_bytes);
    if (is_staged) [[likely]] {
      if (!context_.await_row(slot, format, listed.source)) return false;
      buffer.load(slot.data + offset, bytes, CachePolicy::of(tuning_.inputs));
    }
    const FastOffsets::Place at = offsets_.place_of(listed);
    const bool has_row = at.place < rows_.route.group_rows;
    if (is_staged) [[likely]] {
      if (kCasts && offset == 0) {
        const Matrix& scales = rows_.out_scales;
        copy_scales(place_of(slot, format).scales,
                    has_row
                        ? scales.data + at.expert * shape_.scale_group_stride + at.place * scales.row_stride
                        : nullptr);
      }
      std::byte* row = rows_.out.data + at.expert * shape_.group_stride + at.place * rows_.out.row_stride;
      buffer.store_each(has_row ? row + offset : nullptr, bytes, CachePolicy::of(tuning_.outputs));
    }
    if (offset == 0) offsets_.write_arrival(listed, at);
    return true;
  }

  // To the `to` of every lane where that is not null.
  __device__ void copy_scales(const std::byte* from, std::byte* to) const {
    const i32 words = rows_.format.scale_words;
    const i64 stride = rows_.out_scales.column_stride;
    const CachePolicy policy = CachePolicy::for_scales(true, rows_.out_scales);
    for_range(0, words, 2 * kWarpLanes, [&](i32 done) {
      const i32 word = done + 2 * this_lane();
      const uint2 pair = word < words ? *reinterpret_cast<const uint2*>(from + word * sizeof(u32)) : uint2{};
      for_each_lane(to != nullptr, [&](i32 lane) {
        std::byte* at = pointer_in_lane(to, lane) + word * stride;
        if (word < words) store_word(at, pair.x, policy);
        if (word + 1 < words) store_word(at + stride, pair.y, policy);
      });
    });
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const FastDispatchShape& shape_;
  const Tuning& tuning_;
  FastDispatchShared& shared_;
  std::byte* buffers_;  // the planner's tables before that
  StepContext context_;
  FastOffsets offsets_;
  i32 warp_;
};

}  // namespace ferry::gpu
