// Work that a call queues before its step, if a caller could have changed the route. What it finds becomes
// the fault in that step's header. Bounds checks in the kernels that move rows would cost every call.
#pragma once

#include "ops/moe/steps.h"

namespace ferry {

// Writes, or compares, a checksum for each slice of each tensor.
struct ChecksumJob {
  static constexpr i32 kTensors = 6;
  static constexpr i32 kSlices = kChecksums / kTensors;
  static constexpr i32 kLeastSlice = 256;  // elements

  struct Input {
    Matrix matrix;
    i64 elements = -1;  // negative if it is left out
    u32 columns = 1;
    bool has_bytes = false;  // or else 32-bit words

    [[nodiscard]] FERRY_HD i64 slice_elements() const {
      return max<i64>(kLeastSlice, ceil_div<i64>(elements, kSlices));
    }
    // An empty tensor has one too, which tells its size.
    [[nodiscard]] FERRY_HD i32 slices() const {
      return elements < 0 ? 0 : static_cast<i32>(max<i64>(1, ceil_div(elements, slice_elements())));
    }
  };

  Input inputs[kTensors];
  u32 seed = 0;  // stands for the route's sizes
  u32* checksums = nullptr;
  Fault* fault = nullptr;  // null if the checksums are to be written

  [[nodiscard]] FERRY_HD i32 items() const {
    i32 slices = 0;
    for (const Input& input : inputs) slices = max(slices, input.slices());
    return slices * kTensors;
  }
};

// The finaliser of MurmurHash3. It is one-to-one, so a change of any one element changes a sum of them.
FERRY_HD u32 scrambled(u32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EB'CA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2'AE35U;
  return bits ^ (bits >> 16);
}

namespace detail {

template <class Element>
FERRY_HD u32 sum_slice(const ChecksumJob::Input& input, i32 slice, i32 lane) {
  constexpr i32 kBatch = 8;  // loads in flight
  const i64 begin = slice * input.slice_elements();
  const auto count = static_cast<u32>(min(input.slice_elements(), input.elements - begin));
  const auto first_column = static_cast<u32>(begin % input.columns);
  const std::byte* first_row = input.matrix.data + begin / input.columns * input.matrix.row_stride;
  u32 sum = 0;
  for_range<u32>(lane, count, kBatch * Lanes::kCount, [&](u32 first) {
    Element batch[kBatch];
    for (i32 i = 0; i < kBatch; ++i) {
      const u32 at = first_column + min<u32>(first + i * Lanes::kCount, count - 1);
      batch[i] = *reinterpret_cast<const Element*>(first_row + at / input.columns * input.matrix.row_stride +
                                                   at % input.columns * input.matrix.column_stride);
    }
    for (i32 i = 0; i < kBatch; ++i) {
      if (const u32 at = first + i * Lanes::kCount; at < count)
        sum += scrambled(batch[i] + scrambled(at + 1));
    }
  });
  return Lanes::sum(sum);
}

}  // namespace detail

FERRY_HD void check_route(const ThreadGroup& threads, const ChecksumJob& job) {
  threads.for_each_by_lanes(job.items(), [&](i32 item) {
    const ChecksumJob::Input& input = job.inputs[item % ChecksumJob::kTensors];
    const i32 slice = item / ChecksumJob::kTensors;
    if (slice >= input.slices()) return;
    const u32 sum = scrambled(job.seed + static_cast<u32>(input.elements)) +
                    (input.has_bytes ? detail::sum_slice<u8>(input, slice, threads.lane())
                                     : detail::sum_slice<u32>(input, slice, threads.lane()));
    if (threads.lane() != 0) return;
    if (job.fault == nullptr) {
      job.checksums[item] = sum;
    } else if (job.checksums[item] != sum) {
      *job.fault = Fault::kEditedPlan;
    }
  });
}

// Compares a caller's table of arrivals with the route, and for a combine takes each slot's row from it.
struct ArrivalsJob {
  RouteTables route;
  Matrix table;
  i32 table_rows = 0;
  i32 source_stride = 0;
  Slot* followed = nullptr;  // receives what stands in for the route's slots; null if they must be the same
  Fault* fault = nullptr;
};

FERRY_HD void check_route(const ThreadGroup& threads, const ArrivalsJob& job) {
  const RouteTables& route = job.route;
  threads.for_each(route.head->arrivals, [&](i32 position) {
    const Arrival arrival = route.arrivals[position];
    if (arrival.index >= job.table_rows) {
      *job.fault = Fault::kEditedPlan;
      return;
    }
    const auto cell = [&](i32 column) { return job.table.get<i32>(arrival.index, column); };
    bool differs = false;
    bool lacks_row = false;
    i32 last_slot = 0;
    for (i32 number = 0; number < route.topk; ++number) {
      const i64 at = route.slot_at(arrival.index, number);
      const Slot planned = route.slots[at];
      const i32 row = max(cell(ProvenanceTables::kFixedColumns + number), -1);
      if (planned.place >= 0) last_slot = number;
      if (job.followed == nullptr) {
        differs |= row != planned.place;
        continue;
      }
      // Where each slot's row goes home by itself, the home expects those that were planned.
      differs |= route.by_slot && (row < 0) != (planned.place < 0);
      lacks_row |= row >= route.rows;
      job.followed[at] = {row, planned.weight};
    }
    differs |= cell(0) != arrival.source * job.source_stride + arrival.token ||
               cell(1) != arrival.source * route.topk + last_slot;
    if (differs || lacks_row) *job.fault = differs ? Fault::kEditedPlan : Fault::kBadRow;
  });
  if (job.followed != nullptr || route.head->identity == 0) return;  // a failed dispatch wrote no table
  // A dispatch's caller spreads the weights by the whole table.
  for_range(route.head->arrivals + threads.index, job.table_rows, threads.size, [&](i32 spare) {
    for_range(0, route.topk, 1, [&](i32 number) {
      if (job.table.get<i32>(spare, ProvenanceTables::kFixedColumns + number) >= 0)
        *job.fault = Fault::kEditedPlan;
    });
  });
}

}  // namespace ferry
