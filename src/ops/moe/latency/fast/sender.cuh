#pragma once

#include "device/cuda/cast.cuh"
#include "device/cuda/divisor.cuh"
#include "ops/moe/latency/fast/offsets.cuh"

namespace ferry::gpu {

// A warp reads pieces of this rank's tokens, and writes each from its registers to every rank that it goes
// to. If `kCasts`, the rows are bfloat16 and travel as FP8.
template <bool kCasts>
class FastSender {
 public:
  __device__ FastSender(const SlotDispatchStep& step, const Tuning& tuning, const StepContext& context,
                        const FastOffsets& offsets)
      : step_(step), rows_(step.rows), tuning_(tuning), context_(context), offsets_(offsets) {}

  // `pieces` is how many each token has.
  __device__ void prefetch_piece(i32 item, const Divisor& pieces) const {
    const Piece piece = piece_of(item, pieces);
    prefetch({{piece.row + piece.begin, 1}, piece.end - piece.begin, 1});
  }

  __device__ void send_piece(i32 item, const Divisor& pieces) const {
    const Piece piece = piece_of(item, pieces);
    Stretch next = load(piece, piece.begin);
    bool bad = false;
    const Seat seat =
        this_lane() < rows_.route.topk ? seat_of_id(step_.count, piece.token, this_lane(), bad) : Seat{};
    const Destination to = lane_destination(piece, seat);
    for_range(piece.begin, piece.end, kStretchBytes, [&](i32 at) {
      const Stretch stretch = next;
      next = load(piece, at + kStretchBytes);
      if constexpr (kCasts) {
        cast_and_spread(stretch, at, to.row);
      } else {
        spread(stretch, at, piece.end, to.row.values);
      }
    });
    __syncwarp();
    if (to.flag != nullptr) context_.raise_flag(*to.flag);
  }

 private:
  static constexpr i32 kStretchBytes = 2 * sizeof(uint4) * kWarpLanes;
  static_assert(kStretchBytes == kGrainValues * sizeof(BFloat16::Element));

  // In bytes of the input.
  struct Piece {
    i32 token;
    const std::byte* row;
    i32 begin;
    i32 end;
  };

  // A lane's part of `kStretchBytes` of the input. For a cast its two vectors are local peers.
  struct Stretch {
    uint4 vectors[2] = {};

    __device__ static i32 offset(i32 vector) {
      return 16 * (kCasts ? 2 * this_lane() + vector : vector * kWarpLanes + this_lane());
    }
  };

  // Where a lane's piece goes, if anywhere, and the flag that will say so.
  struct Destination {
    RowPlace row;
    u64* flag = nullptr;
  };

  [[nodiscard]] __device__ bool pushes_direct() const { return step_.header.exposure.exposed(); }

  [[nodiscard]] __device__ Piece piece_of(i32 item, const Divisor& pieces) const {
    const i32 element_bytes = kCasts ? sizeof(BFloat16::Element) : rows_.format.element_bytes;
    const i32 bytes = step_.header.piece_columns * element_bytes;
    const i32 token = pieces.quotient(item);
    const i32 begin = (item - token * pieces.value) * bytes;
    return {token, rows_.in.data + token * rows_.in.row_stride, begin,
            min(begin + bytes, rows_.format.hidden * element_bytes)};
  }

  [[nodiscard]] __device__ Stretch load(const Piece& piece, i32 at) const {
    Stretch stretch;
#pragma unroll
    for (i32 i = 0; i < 2; ++i) {
      const i32 offset = at + Stretch::offset(i);
      if (offset < piece.end) stretch.vectors[i] = __ldcs(reinterpret_cast<const uint4*>(piece.row + offset));
    }
    return stretch;
  }

  // A rank's slot goes to the first lane that has the rank.
  [[nodiscard]] __device__ Destination lane_destination(const Piece& piece, Seat seat) const {
    const bool first =
        count_bits_below(__match_any_sync(kAllLanes, static_cast<i32>(seat.rank)), this_lane()) == 0;
    if (!seat.taken()) return {};
    if (pushes_direct() && context_.exposes(seat.rank)) [[unlikely]] {
      const i32 row = offsets_.row_of(seat, piece.token * rows_.route.topk + this_lane());
      if (row < 0) return {};
      return {context_.window_of(seat.rank).exposed_row(context_.headers()[seat.rank].exposure, row)};
    }
    if (!first) return {};
    const RowSlot slot =
        context_.bank_of(seat.rank).row_from(rows_.comm.rank, piece.token, rows_.format.slot_bytes);
    return {place_of(slot, rows_.format), &slot.flag(kCasts ? piece.begin / 2 : piece.begin)};
  }

  [[nodiscard]] __device__ CachePolicy value_policy() const {
    return CachePolicy::of(pushes_direct() ? tuning_.outputs : tuning_.staged);
  }

  __device__ void spread(const Stretch& stretch, i32 at, i32 end, std::byte* to) const {
    const CachePolicy policy = value_policy();
    for_each_lane(to != nullptr, [&](i32 lane) {
      std::byte* row = pointer_in_lane(to, lane);
#pragma unroll
      for (i32 i = 0; i < 2; ++i) {
        if (const i32 offset = at + Stretch::offset(i); offset < end)
          store_vector(row + offset, stretch.vectors[i], policy);
      }
    });
  }

  __device__ void cast_and_spread(const Stretch& stretch, i32 at, const RowPlace& to) const {
    float values[kLaneValues];
    detail::RawValues{{stretch.vectors[0], stretch.vectors[1]}}.widen(DType::kBFloat16, values);
    const Grain grain = detail::cast_grain_to_fp8(values, (at + Stretch::offset(0)) / 2, rows_.format.hidden,
                                                  rows_.cast.cast);
    const CachePolicy policy = value_policy();
    const CachePolicy scale_policy = CachePolicy::for_scales(pushes_direct(), rows_.out_scales);
    for_each_lane(to.values != nullptr, [&](i32 lane) {
      std::byte* bytes = pointer_in_lane(to.values, lane) + grain.first_byte;
      std::byte* word = pointer_in_lane(to.scales, lane) +
                        i64{grain.word_number} * __shfl_sync(kAllLanes, to.scale_stride, lane);
      if (grain.first_byte >= 0) store_vector(bytes, grain.bytes, policy);
      if (grain.word_number >= 0) store_word(word, grain.word, scale_policy);
    });
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const Tuning& tuning_;
  StepContext context_;
  FastOffsets offsets_;
};

}  // namespace ferry::gpu
