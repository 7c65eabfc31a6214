#pragma once

#include "backends/cuda/express/bulk_buffer.cuh"
#include "backends/cuda/express/planner.cuh"
#include "backends/cuda/express/sender.cuh"
#include "protocol/spoiling.h"

namespace ferry::gpu {

// How a launch goes about it. It changes no result.
struct ExpressDispatchShape {
  // A block's first warps are its clerks: they meet the peers and keep the books, while the rest move rows.
  static constexpr i32 kClerks = 6;
  static constexpr i32 kRowWarps = kExpressDispatchWarps - kClerks;

  Divisor sent_pieces;  // of each row
  Divisor copied_pieces;
  i32 buffer_bytes;  // for each row warp, after the books
  i32 book_bytes;
  i64 group_stride;  // of the output's rows
  i64 scale_group_stride;
};

struct ExpressDispatchShared {
  MeetingState meeting;
  ExpressBooks::Shared books;
  u64 landed[kExpressDispatchWarps];
};

// One block's part in a dispatch to the padded layout. Block 0 plans while the others send.
template <bool kCasts>
class ExpressDispatch {
 public:
  __device__ ExpressDispatch(const SlotDispatchStep& step, const ExpressDispatchShape& shape,
                             const Tuning& tuning, ExpressDispatchShared& shared, std::byte* memory)
      : step_(step),
        rows_(step.rows),
        shape_(shape),
        tuning_(tuning),
        shared_(shared),
        buffers_(memory + shape.book_bytes),
        meeting_(step.rows.self, shared.meeting, static_cast<i32>(gridDim.x)),
        books_(step, meeting_, shared.books, memory),
        warp_(this_warp()) {}

  __device__ void run() {
    const bool plans = step_.part.sends() && blockIdx.x == 0;
    const bool has_items = warp_ >= kClerks && warp_ - kClerks < items();
    const ExpressPlanner planner(step_, buffers_);
    await_previous_kernel();
    WarpTickets tickets(rows_.self.progress(), warp_ - kClerks, kRowWarps, has_items && !plans);
    if (warp_ < kClerks - 1) {
      meeting_.open([&] { return step_.header; }, step_.part);
    } else if (warp_ < kClerks) {
      books_.open();
    } else if (plans) {
      planner.read({this_thread() - kClerks * kWarpLanes, kRowWarps * kWarpLanes});
    }
    if (!meeting_.has_begun() || (step_.part.sends() && !meeting_.await_bank())) [[unlikely]]
      return;
    if (plans) {
      if (meeting_.may_write_banks()) [[likely]]
        planner.write(meeting_);
      meeting_.publish();
      if (has_items) tickets.draw_next();
    }
    if (warp_ < kClerks) {
      keep_books();
    } else {
      move_rows(tickets);
    }
  }

  // The last block ends the step.
  __device__ void leave() const {
    if (!meeting_.leave(pushes_direct() ? Wrote::kToPeers : Wrote::kOnlyRows)) return;
    meeting_.release_exposed(true);
    if (meeting_.outcome() != Outcome::kFine || step_.part.phase == Phase::kSend) [[unlikely]] {
      if (meeting_.outcome() == Outcome::kOverflowed) books_.report_overflow();
      rarely([&step = step_, outcome = meeting_.outcome()] { leave_outputs(this_block(), step, outcome); });
    }
    meeting_.finish(0);
  }

 private:
  static constexpr i32 kClerks = ExpressDispatchShape::kClerks;
  static constexpr i32 kRowWarps = ExpressDispatchShape::kRowWarps;

  enum Barrier : i32 { kHeadersIn = 1, kBooksDone };

  [[nodiscard]] __device__ bool pushes_direct() const { return step_.header.exposure.exposed(); }
  [[nodiscard]] __device__ i32 items() const {
    return step_.part.sends() ? rows_.route.tokens * shape_.sent_pieces.value : 0;
  }

  // After a failure, a slower peer may still be writing that step's rows, until its header comes.
  [[nodiscard]] __device__ bool meets_first() const {
    return pushes_direct() || !meeting_.standing().follows_agreement;
  }

  // Every warp calls this once, if the block meets the peers at all.
  [[nodiscard]] __device__ bool await_books() const {
    sync_warps(kBooksDone, kExpressDispatchWarps);
    return meeting_.outcome() == Outcome::kFine && !books_.lacks_room();
  }

  // A team of `warps` clerks from each block, of which this is number `index`.
  [[nodiscard]] __device__ static Team clerks_of_grid(i32 index, i32 warps) {
    const i32 blocks = static_cast<i32>(gridDim.x);
    return {(index * blocks + static_cast<i32>(blockIdx.x)) * kWarpLanes + this_lane(),
            warps * blocks * kWarpLanes};
  }

  __device__ void keep_books() const {
    const bool receives = step_.part.receives();
    if (!receives && !meets_first()) return;
    const bool came = warp_ == 0 && meeting_.await_headers();
    sync_warps(kHeadersIn, kClerks);
    if (warp_ == 0) {
      if (came) meeting_.judge_headers();
    } else if (receives && warp_ == 1) {
      books_.add_own();
    } else if (receives) {
      books_.add_seats({this_thread() - 2 * kWarpLanes, (kClerks - 2) * kWarpLanes});
    }
    if (!await_books()) [[unlikely]] {
      if (meeting_.outcome() == Outcome::kFine) meeting_.fail(Outcome::kOverflowed);
      return;
    }
    if (!receives) return;
    if (warp_ < 2) {
      if (warp_ == 0 && blockIdx.x == 0) books_.write_summary();
      if (warp_ == 1) books_.write_source_runs(clerks_of_grid(0, 1));
      // If the step is aborted, the last block spoils these, and that must come later.
      if (blockIdx.x == 0 || step_.index.provenance.source_runs != nullptr)
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
    } else if (warp_ < 4) {
      books_.write_terms(clerks_of_grid(warp_ - 2, 2));
    } else {
      books_.zero_unused_weights(clerks_of_grid(warp_ - 4, 2));
    }
  }

  __device__ void move_rows(WarpTickets& tickets) const {
    const ExpressSender<kCasts> sender(step_, tuning_, meeting_, books_);
    const i32 count = meeting_.may_write_banks() ? items() : 0;
    bool met = false;
    for (i32 item = 0; tickets.take(count, item);) {
      tickets.draw_next();
      sender.prefetch_piece(item, shape_.sent_pieces);
      if (!met && meets_first()) [[unlikely]] {
        met = true;
        if (!await_books()) return;
      }
      sender.send_piece(item, shape_.sent_pieces);
    }
    if (!step_.part.receives() && !meets_first()) return;
    BulkBuffer buffer(buffers_ + (warp_ - kClerks) * shape_.buffer_bytes,
                      &shared_.landed[static_cast<u32>(warp_) % kExpressDispatchWarps]);
    if (!(met || await_books()) || !step_.part.receives()) return;

    // No peer waits for this, so it can be dealt out beforehand, whichever blocks are resident.
    const i32 blocks = static_cast<i32>(gridDim.x);
    const i32 pieces = books_.arrivals() * shape_.copied_pieces.value;
#pragma unroll 1
    for (i32 item = (warp_ - kClerks) * blocks + static_cast<i32>(blockIdx.x); item < pieces;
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
    const i32 bytes = lesser(shape_.buffer_bytes, format.whole().value_bytes - offset);
    const ExpressBooks::Listed listed = books_.listed(arrival);
    const bool is_staged = !(pushes_direct() && meeting_.exposes(listed.source));
    const RowSlot slot = meeting_.own_bank().token(listed.source, listed.entry.token, format.slot_bytes);
    if (is_staged) [[likely]] {
      if (!meeting_.await_row(slot, format, listed.source)) return false;
      buffer.load(slot.data + offset, bytes, CachePolicy::of(tuning_.inputs));
    }
    const ExpressBooks::Place at = books_.place_of(listed);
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
    if (offset == 0) books_.write_arrival(listed, at);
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
  const ExpressDispatchShape& shape_;
  const Tuning& tuning_;
  ExpressDispatchShared& shared_;
  std::byte* buffers_;  // the planner's tables before that
  Meeting meeting_;
  ExpressBooks books_;
  i32 warp_;
};

}  // namespace ferry::gpu
