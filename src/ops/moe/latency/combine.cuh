#pragma once

#include "device/cuda/buffered_sum.cuh"
#include "device/cuda/log_rows.cuh"
#include "ops/moe/throughput/combine.cuh"
#include "ops/moe/token_sum.cuh"

namespace ferry::gpu {

// How a launch goes about a combine through the slots. It changes no result.
struct SlotCombineShape {
  i32 buffer_bytes;  // for each warp
  i32 senders;       // the block's last warps; the others sum, or all do once they have sent
  bool by_token;     // rows are sent in the order of their tokens, so that the sums find them still in L2
  ChunkShift pieces;
  i32 range_bits;  // each token's sum is cut into this many bits' worth of ranges
  i32 range_columns;

  [[nodiscard]] FERRY_HD i32 summers() const { return kSlotCombineWarps - senders % kSlotCombineWarps; }

  // A block with no sum to make does not look at the headers, unless it turns out to be the last.
  [[nodiscard]] __device__ bool block_sums(const CombineStep& step) const {
    return blockIdx.x == 0 || static_cast<i32>(blockIdx.x) * summers() < step.route.tokens << range_bits;
  }

  // The rows are cut to give every sending warp a piece.
  [[nodiscard]] __device__ i32 piece_bits(const CombineStep& step, const RouteHead& head) const {
    return pieces.for_warps(step.route.padded() ? head.origins : head.arrivals,
                            static_cast<i32>(gridDim.x) * senders);
  }
};

struct SlotCombineShared {
  StepShared context;
  Mbarrier mbarrier[kSlotCombineWarps];
  i32 piece_bits;
  i32 sources;  // origins or arrivals to send
};

// One warp's part in a combine through the slots.
template <class Format>
class SlotCombine {
 public:
  static constexpr bool kLog = std::is_same_v<Format, LogBFloat16>;
  static constexpr bool kCasts = std::is_same_v<Format, Fp8Terms>;
  static constexpr bool kEncodes = kLog || kCasts;

  __device__ SlotCombine(const CombineStep& step, const SlotCombineShape& shape, const Tuning& tuning,
                         const StepContext& context, SlotCombineShared& shared, std::byte* buffers)
      : step_(step),
        shape_(shape),
        tuning_(tuning),
        context_(context),
        shared_(shared),
        buffer_(buffers + this_warp() * shape.buffer_bytes, &shared.mbarrier[this_warp()], tuning.bulk) {}

  __device__ void send_terms(WarpWorkCounter& work) {
    if (context_.step_state().awaits_headers_before_writing() &&
        !cold_path([context = context_] { return context.handshake(); }))
      return;
    if (!context_.may_write_banks()) return;
    const i32 bits = shared_.piece_bits;
    const RowFormat pieces = step_.format.halved(bits);
    u64* unraised = nullptr;
    for (i32 item = 0; work.take(shared_.sources << bits, item);) {
      const Origin origin = lane_origin(item >> bits);
      work.draw_next();
      const Panel panel = pieces.panel(item & ((1 << bits) - 1));
      const Bank bank = context_.bank_of(origin.source);
      const bool sent = origin.row >= 0 && panel.columns > 0 && context_.reaches(origin.source) &&
                        !(origin.source == step_.comm.rank && step_.sums_own_in_place) &&
                        bank.holds_row(origin.term, step_.format.slot_bytes);
      if (step_.ready_flags.signals.data != nullptr && !await_ready_row(sent ? origin.row : -1)) break;
      for_each_lane(sent, [&](i32 lane) {
        if (context_.is_remote(origin.source)) {
          raise(unraised);
          unraised = nullptr;
          return post_piece({__shfl_sync(kAllLanes, origin.row, lane), origin.source,
                             __shfl_sync(kAllLanes, origin.term, lane)},
                            panel);
        }
        const RowSlot slot = bank.row(__shfl_sync(kAllLanes, origin.term, lane), step_.format.slot_bytes);
        send_piece(__shfl_sync(kAllLanes, origin.row, lane), panel, place_of(slot.data, step_.format, panel),
                   unraised);
        unraised = &slot.flag(panel.first_column * kElementBytes);
      });
    }
    raise(unraised);
  }

  // No peer waits for a sum, so they can be dealt out beforehand, whichever blocks are resident.
  __device__ void sum_tokens() {
    const i32 warps = static_cast<i32>(gridDim.x) * shape_.summers();
    const i32 items = step_.route.tokens << shape_.range_bits;
    i32 item = grid_warp(shape_.summers());
    if (item >= items && item != 0) return;
    ListedTerm listed = lane_term(item >> shape_.range_bits);
    if (!context_.handshake()) return;
#pragma unroll 1
    while (item < items) {
      const i32 first = (item & ((1 << shape_.range_bits) - 1)) * shape_.range_columns;
      const i32 token = item >> shape_.range_bits;
      const i32 columns = min(shape_.range_columns, step_.format.hidden - first);
      item += warps;
      const ListedTerm next = lane_term(item >> shape_.range_bits);
      if (columns > 0 && !sum_range(token, {first, columns}, listed)) return;
      listed = next;
    }
  }

 private:
  static constexpr i32 kElementBytes = sizeof(typename Format::Element);

  struct ListedTerm {
    Term term;
    i32 number;
    float weight;
  };

  // Each row that an origin or an arrival sends, in some lane. Unless terms are by slot, `row` is the
  // arrival's index.
  [[nodiscard]] __device__ Origin lane_origin(i32 number) const {
    const RouteTables& route = step_.route;
    if (route.padded() && !shape_.by_token) {
      const Origin origin = route.origins[number];
      return {this_lane() == 0 ? origin.row : -1, origin.source, origin.term};
    }
    const Arrival arrival = route.arrivals[number];
    if (!route.by_slot) return {this_lane() == 0 ? arrival.index : -1, arrival.source, arrival.term};
    return {lane_slot(route, arrival.index).place, arrival.source, arrival.token * route.topk + this_lane()};
  }

  [[nodiscard]] __device__ bool await_ready_row(i32 row) const {
    return cold_path([&step = step_, context = context_, row] {
      const ReadyFlags& ready_flags = step.ready_flags;
      const bool open =
          in_all_lanes(row < 0 || context.await_ready(ready_flags.signal(row, step.route.group_rows),
                                                      ready_flags.threshold));
      RowBuffer::fence_async_proxy();
      return open;
    });
  }

  // The piece before this one is flagged while this one is being loaded.
  __device__ void send_piece(i32 row, const Panel& panel, const RowPlace& to, u64* unraised) {
    if constexpr (kEncodes) raise(unraised);
    if constexpr (kLog) {
      encode_log_row(step_.in.row(row), step_.format, to.values);
    } else if constexpr (kCasts) {
      cast_term(Addend::of(step_.in, row, panel), panel.columns, to);
    } else {
      send_plain_piece(row, panel, to.values, unraised);
    }
  }

  __device__ void send_plain_piece(i32 row, const Panel& panel, std::byte* to, u64* unraised) {
    if (step_.route.sums_on_each_rank()) {
      raise(unraised);
      return sum_of_own_rows(step_, lane_slot(step_.route, row), panel, to)
          .template run<Format>(buffer_, shape_.buffer_bytes, CachePolicy::of(tuning_.inputs),
                                CachePolicy::of(tuning_.staged));
    }
    buffer_.wait_store_read();
    buffer_.load(Addend::of(step_.in, row, panel), panel.columns, kElementBytes,
                 CachePolicy::of(tuning_.inputs));
    raise(unraised);
    buffer_.settle();
    buffer_.store(to, round_up(panel.value_bytes, 16), CachePolicy::of(tuning_.staged));
  }

  __device__ void post_piece(const Origin& origin, const Panel& panel) {
    const RowSlot slot = context_.own_bank().row(origin.term, step_.format.slot_bytes);
    const i32 offset = panel.first_column * kElementBytes;
    WorkBatchWriter batch(step_.comm);
    RowBuffer::fence_async_proxy();
    std::byte* scales = batch.send_buffer() + panel.scale_offset();
    send_piece(origin.row, panel, {batch.send_buffer(), scales}, nullptr);
    batch.put_rows(this_lane() == 0, origin.source, slot.data + offset, batch.send_buffer(),
                   kLog ? step_.format.whole().bytes() : panel.value_bytes);
    if constexpr (kCasts) {
      batch.put_rows(this_lane() == 0, origin.source, place_of(slot.data, step_.format, panel).scales, scales,
                     panel.words * i64{sizeof(u32)});
    }
    batch.signal(this_lane() == 0, origin.source, slot.flag(offset), context_.number());
    buffer_.flush();
    batch.send();
  }

  __device__ void raise(u64* flag) const {
    if (flag == nullptr) return;
    buffer_.flush();
    if (this_lane() == 0) context_.raise_flag(*flag);
  }

  // Lane i gets the token's term i.
  [[nodiscard]] __device__ ListedTerm lane_term(i32 token) const {
    const RouteTables& route = step_.route;
    ListedTerm listed{{-1, 0}, token * route.topk + this_lane(), 1.0F};
    // A failed route's tables hold anything.
    if (token >= route.tokens || context_.own_header().fault != Fault::kNone) return listed;
    bool exists = this_lane() < route.topk;
    if (!route.by_slot) {
      listed.number = route.term_begin[token] + this_lane();
      exists = listed.number < route.term_begin[token + 1];
    }
    if (!exists) return listed;
    listed.term = route.term(listed.number);
    listed.weight = step_.weight(token, this_lane());
    if (step_.leaves_out(token, this_lane())) listed.term.rank = -1;
    return listed;
  }

  // Each term has come by itself, but the bits must be those of the rings, where nodes sum their own. Puts
  // the terms in that order, and returns the lanes that end a group; 0 if no group has several.
  __device__ u32 group_by_nodes(ListedTerm& listed) const {
    const GroupedTerm grouped = GroupedTerm::of(step_, listed.term.rank);
    listed = {{grouped.rank, __shfl_sync(kAllLanes, listed.term.index, grouped.lane)},
              __shfl_sync(kAllLanes, listed.number, grouped.lane),
              __shfl_sync(kAllLanes, listed.weight, grouped.lane)};
    const u32 ends = __ballot_sync(kAllLanes, grouped.ends_group());
    return ends == kAllLanes ? 0 : ends;
  }

  __device__ bool sum_range(i32 token, const Panel& range, ListedTerm listed) {
    const u32 group_ends = kAcrossNodes && !step_.route.by_slot ? group_by_nodes(listed) : 0;
    const Term term = listed.term;
    Addend own{};
    std::byte* staged = nullptr;
    bool arrived = true;
    if (term.rank >= 0 && context_.reaches(term.rank)) {
      const bool own_rank = term.rank == step_.comm.rank;
      if (own_rank ? step_.sums_own_in_place : context_.exposes(term.rank)) {
        const Matrix rows = own_rank ? step_.in
                                     : context_.window_of(term.rank).exposed_rows(
                                           context_.headers()[term.rank].exposure, kElementBytes);
        own = Addend::of(rows, term.index, range, listed.weight);
      } else {
        const RowSlot slot = context_.bank_from(term.rank).row(listed.number, step_.format.slot_bytes);
        staged = slot.data + range.first_column * kElementBytes;
        own = {staged, kElementBytes, listed.weight};
        arrived = context_.await_pieces(slot, range.first_column * kElementBytes,
                                        (range.first_column + range.columns) * kElementBytes,
                                        context_.piece_columns(term.rank) * kElementBytes);
      }
    }
    if (!in_all_lanes(arrived)) return false;
    std::byte* row = staged == nullptr ? nullptr : staged - range.first_column * kElementBytes;
    if constexpr (kLog) {
      sum_log_rows(row, listed.weight, step_.format, range, step_.out.row(token));
    } else if constexpr (kCasts) {
      sum_in_registers<Format>(step_, token, range.first_column, range.first_column + range.columns,
                               {row, listed.weight}, step_.route.topk);
    } else {
      sum_plain_range(token, range, own, term.rank, staged, group_ends);
    }
    return true;
  }

  // `own` is this lane's term, which `rank` has `staged` unless that is null.
  __device__ void sum_plain_range(i32 token, const Panel& range, const Addend& own, i32 rank,
                                  std::byte* staged, u32 group_ends) {
    link_model::round_trip(own.data != nullptr && staged == nullptr && rank != step_.comm.rank);
    RowBuffer::fence_async_proxy();
    BufferedSum{own,
                step_.biases,
                step_.num_biases,
                token,
                range.first_column,
                range.columns,
                step_.out.at(token, range.first_column),
                group_ends,
                step_.widens}
        .run<Format>(buffer_, shape_.buffer_bytes, CachePolicy::of(tuning_.inputs),
                     CachePolicy::of(tuning_.outputs));
    if (shape_.by_token) {
      for_each_lane(staged != nullptr && !context_.is_remote(rank), [&](i32 lane) {
        std::byte* lines = pointer_in_lane(staged, lane);
        for_range(this_lane() * kLineBytes, range.columns * kElementBytes, kWarpLanes * kLineBytes,
                  [&](i32 at) { discard_line(lines + at); });
      });
    }
  }

  const CombineStep& step_;
  const SlotCombineShape& shape_;
  const Tuning& tuning_;
  const StepContext& context_;
  SlotCombineShared& shared_;
  RowBuffer buffer_;
};

}  // namespace ferry::gpu
