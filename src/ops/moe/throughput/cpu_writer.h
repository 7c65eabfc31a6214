#pragma once

#include <sys/mman.h>

#include "device/cpu/lines.h"
#include "device/cpu/row_math.h"
#include "device/cpu/staging.h"
#include "ops/moe/peer_view.h"

namespace ferry::cpu {

// Writes the rows of one step through the rings. A large step writes its outputs with non-temporal stores, as
// they would not stay in the caches anyway. No signal may tell of them until the writer is gone.
class StepWriter {
 public:
  // Smaller steps and shorter rows are slower with non-temporal stores.
  static constexpr i64 kLeastNonTemporalBytes = 8 << 20;  // read and written
  static constexpr i64 kLeastNonTemporalRowBytes = 1024;  // a shorter row is mostly ragged ends

  // Across nodes the network sets the pace, and what is staged is read again at once, for an active message.
  template <class Step>
  StepWriter(const Step& step, i32 out_rows, const RowMath& math, Staging& staging, bool across_nodes)
      : is_large_(!across_nodes && is_large(step.route, step.format.whole().value_bytes)),
        outputs_(is_large_ ? math.non_temporal : math.cached),
        staging_(staging) {
    if (is_large_ && step.out.row_stride == step.format.whole().value_bytes)
      ask_for_huge_pages(step.out.data, out_rows * step.out.row_stride);
  }
  StepWriter(const StepWriter&) = delete;
  StepWriter& operator=(const StepWriter&) = delete;
  ~StepWriter() { fence_non_temporal_stores(); }

  [[nodiscard]] const RowWriter& outputs() const { return outputs_; }

  // Runs `write` for a slot that a peer will read.
  void stage(const Ring& ring, i32 item, Staging::Write write) const {
    if (!is_large_) return write(false);
    staging_.stage(!ring.first_lap(item), write);
  }

 private:
  static bool is_large(const RouteTables& route, i64 row_bytes) {
    return row_bytes >= kLeastNonTemporalRowBytes &&
           (i64{route.tokens} + route.rows) * row_bytes >= kLeastNonTemporalBytes;
  }

  // A large PyTorch tensor is fresh memory, and faulting in its small pages takes ten times as long as the
  // copy. With huge pages, a dispatch to the expert layout takes a fifth of the time. Faulting them in ahead
  // gains under 10%.
  static void ask_for_huge_pages(std::byte* data, i64 bytes) {
    constexpr i64 kHugePage = 2 << 20;
    const auto head = static_cast<i64>((0 - reinterpret_cast<std::uintptr_t>(data)) % kHugePage);
    if (bytes >= head + kHugePage)
      ::madvise(data + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }

  bool is_large_;
  const RowWriter& outputs_;
  Staging& staging_;
};

}  // namespace ferry::cpu
