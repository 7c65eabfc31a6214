#pragma once

#include "ops/moe/plan/indexing.h"

// A step that fails cannot always raise at once, so it leaves outputs that no one can take for a result:
// counts of zero, ids of -1, and rows of NaN.
namespace ferry {
namespace detail {

FERRY_HD void clear_counts(const ThreadGroup& threads, i32* cells, i32 local_experts) {
  if (threads.index == 0) cells[summary::kRows] = 0;
  for (i32 at = threads.index; at < 2 * local_experts + 1; at += threads.size)
    cells[summary::kCounts + at] = 0;
}

// A byte of all ones makes NaN in every row type but NVFP4, whose scales carry it.
FERRY_HD void fill_with_nan(const ThreadGroup& threads, const Matrix& matrix, i32 rows, i32 row_bytes) {
  for (i32 row = 0; row < rows; ++row) {
    std::byte* bytes = matrix.row(row);
    if (reinterpret_cast<u64>(bytes) % 8 == 0 && row_bytes % 8 == 0) {
      for (i32 at = threads.index; at < row_bytes / 8; at += threads.size)
        reinterpret_cast<u64*>(bytes)[at] = ~u64{0};
    } else {
      for (i32 at = threads.index; at < row_bytes; at += threads.size) bytes[at] = std::byte{0xFF};
    }
  }
}

}  // namespace detail

FERRY_HD void clear_route(const ThreadGroup& threads, const IndexStep& step) {
  detail::clear_counts(threads, step.summary, step.route.local_experts);
  if (threads.index == 0) *step.route.head = {};
}

FERRY_HD void poison(const ThreadGroup& threads, const IndexStep& step, Outcome outcome) {
  clear_route(threads, step);
  blank_rows_from(threads, step, 0);
  step.provenance.clear(threads, step.route, step.comm.ranks);
  if (threads.index != 0) return;
  // The overflow may have been found by an earlier step of the same call.
  const bool overflowed =
      outcome == Outcome::kOverflowed || step.comm.progress().halted == Outcome::kOverflowed;
  write_room(step, 0, overflowed ? moe_state(step.comm).counted.needed : 0, overflowed ? 1 : 0);
}

FERRY_HD void poison(const ThreadGroup& threads, const DispatchStep& step) {
  if (step.summary != nullptr) detail::clear_counts(threads, step.summary, step.route.local_experts);
  detail::fill_with_nan(threads, step.out, step.route.rows, step.format.hidden * step.format.element_bytes);
  for (i32 row = threads.index; row < step.route.rows; row += threads.size) {
    std::byte* words = step.out_scales.row(row);
    for (i32 word = 0; word < step.format.scale_words; ++word) {
      *reinterpret_cast<u32*>(words + word * step.out_scales.column_stride) = ~0U;
    }
  }
}

// Also blanks the route of a hooked call, which counts as failed until its hook has run.
FERRY_HD void leave_outputs(const ThreadGroup& threads, const SlotDispatchStep& step, Outcome outcome) {
  if (step.plans && step.part.phase == Phase::kSend) clear_route(threads, step.index);
  if (!step.part.receives() || outcome <= Outcome::kRetry) return;
  if (step.plans) poison(threads, step.index, outcome);
  poison(threads, step.rows);
}

// Only an aborted step has begun its sums. After any other failure, a bias that is also the output is left as
// it was, so that the call can be made again.
FERRY_HD void poison(const ThreadGroup& threads, const CombineStep& step, Outcome outcome) {
  if (!step.part.receives()) return;
  if (!step.adds_to_out || outcome == Outcome::kAborted)
    detail::fill_with_nan(threads, step.out, step.route.tokens,
                          step.format.hidden * static_cast<i32>(step.out.column_stride));
  for_range<i64>(threads.index, i64{step.route.tokens} * step.side.width, threads.size,
                 [&](i64 at) { step.side.out[at] = ferry::bit_cast<float>(~0U); });
}

}  // namespace ferry
