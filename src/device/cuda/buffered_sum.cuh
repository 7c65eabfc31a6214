#pragma once

#include "device/cuda/row_buffer.cuh"
#include "device/cuda/sum_store.cuh"

namespace ferry::gpu {

// A sum that one warp makes through its buffer, which keeps far more bytes in flight than its registers
// could. It has the same bits as a `RowSum`: the biases, then each lane's addend in turn.
struct BufferedSum {
  Addend own;  // this lane's, at the first column; its data is null if it has none
  const Matrix* biases;
  i32 num_biases;
  i32 token;
  i32 first_column;
  i32 columns;
  std::byte* out;      // at the first column
  u32 group_ends = 0;  // across nodes, the lanes up to which addends are summed and rounded first; 0 for none
  bool widens = false;  // see `store_sums`

  template <class Format>
  __device__ void run(RowBuffer& buffer, i32 buffer_bytes, CachePolicy loads, CachePolicy stores) const {
    constexpr i32 kElementBytes = sizeof(typename Format::Element);
    const u32 lanes = __ballot_sync(kAllLanes, own.data != nullptr);
    const i32 room = (buffer_bytes >> bits_for(num_biases + __popc(lanes))) & ~15;  // for each addend
    for_range(0, columns, room / kElementBytes, [&](i32 done) {
      const i32 part = min(room / kElementBytes, columns - done);
      buffer.wait_store_read();
      for_range(0, num_biases, 1, [&](i32 bias) {
        const Addend row{biases[bias].at(token, first_column + done),
                         static_cast<i32>(biases[bias].column_stride)};
        buffer.load(row, part, kElementBytes, loads, bias * room);
      });
      buffer.load_each({own.data == nullptr ? nullptr : own.data + i64{done} * own.stride, own.stride}, part,
                       kElementBytes, loads, (num_biases + count_bits_below(lanes, this_lane())) * room);
      buffer.settle();
      for_range(0, part * kElementBytes, 16 * kWarpLanes, [&](i32 first) {
        const i32 at = first + 16 * this_lane();
        const std::byte* staged = buffer.data() + min(at, room - 16);
        const Values<Format> total = kAcrossNodes && group_ends != 0
                                         ? add_up_groups<Format>(staged, room, lanes)
                                         : add_up<Format>(staged, room, lanes);
        store_sums(total, out, done * kElementBytes + at, part * kElementBytes - at, widens, stores);
      });
    });
  }

 private:
  // The addends' vectors lie `room` bytes apart.
  template <class Format>
  __device__ Values<Format> add_up(const std::byte* staged, i32 room, u32 lanes) const {
    Values<Format> total;
    i32 biases_left = num_biases;
#pragma unroll 2
    for (i32 left = num_biases + __popc(lanes); left > 0; --left, --biases_left, staged += room) {
      const float weight = __shfl_sync(kAllLanes, own.weight, __ffs(static_cast<i32>(lanes)) - 1);
      total.add_scaled(*reinterpret_cast<const uint4*>(staged), biases_left > 0 ? 1.0F : weight);
      if (biases_left <= 0) lanes &= lanes - 1;
    }
    return total;
  }

  // Groups have no weights.
  template <class Format>
  __device__ Values<Format> add_up_groups(const std::byte* staged, i32 room, u32 lanes) const {
    Values<Format> total;
    Values<Format> group;
    for_range(0, num_biases, 1, [&](i32 /*bias*/) {
      total.add_scaled(*reinterpret_cast<const uint4*>(staged), 1.0F);
      staged += room;
    });
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1, staged += room) {
      group.add_scaled(*reinterpret_cast<const uint4*>(staged), 1.0F);
      if (!has_bit(group_ends, __ffs(static_cast<i32>(lanes)) - 1)) continue;
      total.add_scaled(group.packed(), 1.0F);
      group = {};
    }
    return total;
  }
};

}  // namespace ferry::gpu
