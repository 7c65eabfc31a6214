#pragma once

#include "backends/cuda/device/formats.cuh"
#include "backends/cuda/device/row_buffer.cuh"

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
  std::byte* out;  // at the first column

  template <class Format>
  __device__ void run(RowBuffer& buffer, i32 buffer_bytes, CachePolicy loads, CachePolicy stores) const {
    constexpr i32 kElementBytes = sizeof(typename Format::Element);
    const i32 count = num_biases + __popc(__ballot_sync(kAllLanes, own.data != nullptr));
    const i32 room = (buffer_bytes >> bits_for(count)) & ~15;
    for_range(0, columns, room / kElementBytes, [&](i32 done) {
      const i32 part = lesser(room / kElementBytes, columns - done);
      const float weight = load(buffer, room, done, part, kElementBytes, loads);
      for_range(0, part * kElementBytes, 16 * kWarpLanes, [&](i32 first) {
        const i32 at = first + 16 * this_lane();
        const std::byte* staged = buffer.data() + lesser(at, room - 16);
        Values<Format> total;
#pragma unroll 2
        for (i32 row = 0; row < count; ++row) {
          const float lanes_weight = __shfl_sync(kAllLanes, weight, row - num_biases);
          total.add_scaled(*reinterpret_cast<const uint4*>(staged + row * room),
                           row < num_biases ? 1.0F : lanes_weight);
        }
        store_part(out + done * kElementBytes + at, total.packed(), part * kElementBytes - at, stores);
      });
    });
  }

 private:
  // Brings `part` columns of every addend to the buffer, `room` bytes apart. Lane i returns the weight of the
  // i-th after the biases.
  __device__ float load(RowBuffer& buffer, i32 room, i32 done, i32 part, i32 element_bytes,
                        CachePolicy policy) const {
    float weight = 0.0F;
    buffer.reclaim();
    u32 lanes = __ballot_sync(kAllLanes, own.data != nullptr);
#pragma unroll 1
    for (i32 row = 0; row < num_biases || lanes != 0; ++row) {
      const i32 lane = __ffs(static_cast<i32>(lanes)) - 1;
      Addend addend{pointer_in_lane(own.data, lane), __shfl_sync(kAllLanes, own.stride, lane),
                    __shfl_sync(kAllLanes, own.weight, lane)};
      if (row < num_biases) {
        addend = {biases[row].at(token, first_column), static_cast<i32>(biases[row].column_stride)};
      } else {
        lanes &= lanes - 1;
        if (this_lane() == row - num_biases) weight = addend.weight;
      }
      addend.data += i64{done} * addend.stride;
      buffer.load(addend, part, element_bytes, policy, row * room);
    }
    buffer.settle();
    return weight;
  }

  __device__ static void store_part(std::byte* to, uint4 vector, i32 bytes_left, CachePolicy policy) {
    if (bytes_left >= 16 && low_bits(to) % 16 == 0) {
      store_vector(to, vector, policy);
    } else if (bytes_left > 0) {
      store_bytes(to, vector, lesser(16, bytes_left));
    }
  }
};

}  // namespace ferry::gpu
