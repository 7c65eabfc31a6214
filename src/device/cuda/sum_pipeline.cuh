#pragma once

#include "device/cuda/buffered_sum.cuh"
#include "device/cuda/link_model.cuh"
#include "device/cuda/mbarrier.cuh"

// Sums that go through a queue of stages in shared memory. A producer warp finds a sum's rows, and loads each
// into the next free stage. The consumer warps take the stages in order, each warp its own columns, and keep
// the totals in registers. No stage is held while a producer waits for a peer.
//
// With `kUsual` there is code only for aligned rows that fit a stage, with no biases, groups or FP32 results.
namespace ferry::gpu {

// A block has several pipelines of one shape. Producer i feeds pipeline i % `pipelines`.
struct SumPipelineShape {
  static constexpr i32 kMostPipelines = 4;
  static constexpr i32 kMostStages = 64;                      // of all together
  static constexpr i32 kConsumerBytes = 4 * 16 * kWarpLanes;  // of a stage

  i32 pipelines;
  i32 consumers;  // of each
  i32 stages;     // of each

  [[nodiscard]] FERRY_HD i32 stage_bytes() const { return consumers * kConsumerBytes; }
  [[nodiscard]] FERRY_HD i32 warps() const { return pipelines * consumers; }
  [[nodiscard]] FERRY_HD i32 bytes() const { return pipelines * stages * stage_bytes(); }
};

struct SumPipelines {
  static constexpr u32 kProducerShift = 16;

  // What a stage holds. A sum goes in parts if its rows are wider than a stage.
  enum Flags : u32 {
    kBytes = 0xFFFF,
    kProducer = 0x1F << kProducerShift,
    kHasRow = 1 << 24,
    kHasGroups = 1 << 25,
    kEndsGroup = 1 << 26,
    kEndsPart = 1 << 27,
    kEndsSum = 1 << 28,
    kIsLast = 1 << 29,
    kWidens = 1 << 30,
  };

  struct alignas(16) Label {
    std::byte* out;
    float weight;
    u32 flags;
  };

  struct Stage {
    Label label;
    Mbarrier full;
    Mbarrier empty;
    u32 uses;  // that have begun
    link_model::Read arrival;
  };

  Stage stages[SumPipelineShape::kMostStages];
  Mbarrier summed[kWarpLanes];  // for each producer
  // Those taken so far. Place p in a pipeline's queue is use p / stages of its stage p % stages.
  u32 places[SumPipelineShape::kMostPipelines];
  i32 producers[SumPipelineShape::kMostPipelines];  // that have not closed

  // Block. A barrier must follow. Each pipeline needs a producer.
  __device__ void open(const SumPipelineShape& shape, i32 all_producers) {
    // A warp sets up one mbarrier at a time, however many of its lanes ask.
    const i32 warp = this_warp();
    if (this_lane() != 0) return;
    for_range(warp, shape.pipelines * shape.stages, this_block().size / kWarpLanes, [&](i32 at) {
      stages[at].full.init(1);
      stages[at].empty.init(shape.consumers);
      stages[at].uses = 0;
    });
    summed[warp].init(shape.consumers);
    if (warp < shape.pipelines) {
      places[warp] = 0;
      producers[warp] = ceil_div(all_producers - warp, shape.pipelines);
    }
    if constexpr (kHasBulkCopy) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

template <class Format, bool kUsual>
class SumProducer {
 public:
  __device__ SumProducer(SumPipelines& shared, const SumPipelineShape& shape, std::byte* memory, i32 number,
                         bool bulk)
      : shared_(shared),
        shape_(shape),
        memory_(memory),
        number_(number),
        pipeline_(number % shape.pipelines),
        bulk_(bulk) {}

  // Starts a sum, once the last has been awaited. `over_link` is true if this lane's row is on another GPU.
  __device__ void post(BufferedSum sum, CachePolicy loads, bool over_link = false) const {
    if constexpr (kUsual) return post_part(sum, sum.columns, loads, over_link);
    // Groups take a second set of totals.
    const i32 most = shape_.stage_bytes() / kElementBytes >> (sum.group_ends == 0 ? 0 : 1);
#pragma unroll 1
    while (true) {
      post_part(sum, min(most, sum.columns), loads, over_link);
      if (sum.columns <= most) [[likely]]
        return;
      if (sum.own.data != nullptr) sum.own.data += i64{most} * sum.own.stride;
      sum.columns -= most;
      sum.first_column += most;
      sum.out += most * (sum.widens ? i32{sizeof(float)} : kElementBytes);
    }
  }

  // Waits until the consumers have written the sum. A release by this warp then covers it.
  __device__ void await() {
    shared_.summed[number_].wait(parity_);
    parity_ ^= 1;
  }

  // The consumers end when all their producers have done this.
  __device__ void close() const {
    if (!__any_sync(kAllLanes, this_lane() == 0 && atomicSub(&shared_.producers[pipeline_], 1) == 1)) return;
    fill(this_lane() == 0, take_places(1), {}, nullptr, Shared::kIsLast, {}, false);
  }

 private:
  using Shared = SumPipelines;

  static constexpr i32 kElementBytes = sizeof(typename Format::Element);

  [[nodiscard]] __device__ u32 take_places(i32 count) const {
    return __shfl_sync(kAllLanes, this_lane() == 0 ? atomicAdd(&shared_.places[pipeline_], count) : 0, 0);
  }

  // The first `columns` of a sum. One with no addend still takes a stage, with no row.
  __device__ void post_part(const BufferedSum& sum, i32 columns, CachePolicy loads, bool over_link) const {
    const u32 lanes = max(1U, __ballot_sync(kAllLanes, sum.own.data != nullptr));
    const i32 biases = kUsual ? 0 : sum.num_biases;
    const u32 first = take_places(biases + __popc(lanes));
    u32 flags = columns * kElementBytes | number_ << Shared::kProducerShift |
                (sum.group_ends != 0 ? Shared::kHasGroups : 0) | (sum.widens ? Shared::kWidens : 0);
    if (biases != 0) {
      const Addend row = Addend::of(sum.biases[min(this_lane(), biases - 1)], sum.token, {sum.first_column});
      fill(this_lane() < biases, first + this_lane(), row, sum.out, flags | Shared::kEndsGroup, loads, false);
    }
    if (has_bit(sum.group_ends, this_lane())) flags |= Shared::kEndsGroup;
    if (lanes >> this_lane() == 1)
      flags |= Shared::kEndsPart | (columns == sum.columns ? Shared::kEndsSum : 0);
    fill(has_bit(lanes, this_lane()), first + biases + count_bits_below(lanes, this_lane()), sum.own, sum.out,
         flags, loads, over_link);
  }

  // Each lane that `has_place` loads its row as soon as the stage of that place is free.
  __device__ void fill(bool has_place, u32 place, const Addend& row, std::byte* out, u32 flags,
                       CachePolicy loads, bool over_link) const {
    const u32 use = place / static_cast<u32>(shape_.stages);
    const auto number = static_cast<i32>(place - use * shape_.stages) + pipeline_ * shape_.stages;
    Shared::Stage& stage = shared_.stages[number];
    const i32 bytes = static_cast<i32>(flags & Shared::kBytes);
    const bool has_row = row.data != nullptr;
    const bool is_aligned = row.stride == kElementBytes && (low_bits(row.data) | bytes) % 16 == 0;
    const bool in_bulk = has_row && (kUsual || (kHasBulkCopy && bulk_ && is_aligned));
    const bool any_by_lanes = !kUsual && __any_sync(kAllLanes, has_place && has_row && !in_bulk);
    while (true) {
      // Only once the use before has begun does the barrier's parity say that it has ended.
      const bool is_free = has_place && block_word(stage.uses).load(cuda::memory_order_relaxed) == use &&
                           stage.empty.test(~use & 1);
      if (any_by_lanes) {
        for_each_lane(is_free && has_row && !in_bulk, [&](i32 lane) {
          copy_by_lanes(__shfl_sync(kAllLanes, number, lane), pointer_in_lane(row.data, lane), bytes,
                        __shfl_sync(kAllLanes, row.stride, lane), __shfl_sync(kAllLanes, is_aligned, lane));
        });
      }
      if (is_free) {
        if (in_bulk)
          bulk_load(memory_ + number * shape_.stage_bytes(), row.data, bytes, stage.full.word(), loads);
        stage.label = {out, row.weight, flags | (has_row ? Shared::kHasRow : 0)};
        stage.arrival.start(over_link);
        stage.full.arrive();
        block_word(stage.uses).store(use + 1, cuda::memory_order_relaxed);
        has_place = false;
      }
      if (in_all_lanes(!has_place)) return;
      pause_polling();
    }
  }

  __device__ void copy_by_lanes(i32 number, const std::byte* row, i32 bytes, i32 stride,
                                bool is_aligned) const {
    std::byte* to = memory_ + number * shape_.stage_bytes();
    __syncwarp();
    if (is_aligned) {
      stage_vectors(to, row, bytes);
      shared_.stages[number].full.expect_staged();
    } else {
      copy_words<typename Format::Element, 4>(to, row, bytes / kElementBytes, stride);
    }
    __syncwarp();
  }

  Shared& shared_;
  const SumPipelineShape& shape_;
  std::byte* memory_;
  i32 number_;
  i32 pipeline_;
  bool bulk_;
  u32 parity_ = 0;
};

// Its sums have the same bits as a `RowSum`.
template <class Format, bool kUsual>
class SumConsumer {
 public:
  // `number` is among the consumers of all pipelines.
  __device__ SumConsumer(SumPipelines& shared, const SumPipelineShape& shape, const std::byte* memory,
                         i32 number)
      : shared_(shared),
        shape_(shape),
        memory_(memory),
        number_(number % shape.consumers),
        first_stage_(number / shape.consumers * shape.stages),
        stage_(first_stage_) {}

  // `policy_of(producer)` is for that producer's results.
  template <class PolicyOf>
  __device__ void run(PolicyOf policy_of) {
    while (true) {
      const u32 flags = await_stage().flags;
      if ((flags & Shared::kIsLast) != 0) return;
      if (kUsual || (flags & Shared::kHasGroups) == 0) {
        make_part<kVectors, false>(policy_of);
      } else {
        make_part<kVectors / 2, true>(policy_of);
      }
    }
  }

 private:
  using Shared = SumPipelines;

  static constexpr i32 kWarpBytes = 16 * kWarpLanes;
  static constexpr i32 kVectors = SumPipelineShape::kConsumerBytes / kWarpBytes;

  __device__ const Shared::Label& await_stage() const {
    Shared::Stage& stage = shared_.stages[stage_];
    stage.full.wait(parity_);
    stage.arrival.await();
    return stage.label;
  }

  __device__ void free_stage() {
    __syncwarp();
    if (this_lane() == 0) shared_.stages[stage_].empty.arrive();
    if (++stage_ != first_stage_ + shape_.stages) return;
    stage_ = first_stage_;
    parity_ ^= 1;
  }

  // From the present stage on. Each lane makes `kCount` vectors; those past the row's end are not stored.
  template <i32 kCount, bool kHasGroups, class PolicyOf>
  __device__ void make_part(PolicyOf policy_of) {
    const i32 at = number_ * kCount * kWarpBytes + 16 * this_lane();
    Values<Format> totals[kCount];
    Values<Format> groups[kCount];
    Shared::Label label;
#pragma unroll 1
    while (true) {
      label = shared_.stages[stage_].label;
      uint4 vectors[kCount];
#pragma unroll
      for (i32 i = 0; i < kCount; ++i)
        vectors[i] =
            *reinterpret_cast<const uint4*>(memory_ + stage_ * shape_.stage_bytes() + at + i * kWarpBytes);
      if ((label.flags & Shared::kHasRow) != 0) [[likely]] {
#pragma unroll
        for (i32 i = 0; i < kCount; ++i) {
          (kHasGroups ? groups : totals)[i].add_scaled(vectors[i], label.weight);
          if (!kHasGroups || (label.flags & Shared::kEndsGroup) == 0) continue;
          totals[i].add_scaled(groups[i].packed(), 1.0F);
          groups[i] = {};
        }
      }
      free_stage();
      if ((label.flags & Shared::kEndsPart) != 0) break;
      await_stage();
    }
    const i32 producer = static_cast<i32>((label.flags & Shared::kProducer) >> Shared::kProducerShift);
    store(totals, label, at, policy_of(producer));
    __syncwarp();
    if (this_lane() == 0 && (label.flags & Shared::kEndsSum) != 0) shared_.summed[producer].arrive();
  }

  template <i32 kCount>
  __device__ static void store(const Values<Format> (&totals)[kCount], const Shared::Label& label, i32 at,
                               CachePolicy policy) {
    std::byte* to = label.out + at;
    const i32 bytes_left = static_cast<i32>(label.flags & Shared::kBytes) - at;
    const bool widens = (label.flags & Shared::kWidens) != 0;
    if (kUsual || ((low_bits(to) | bytes_left) % 16 == 0 && !widens)) {
#pragma unroll
      for (i32 i = 0; i < kCount; ++i)
        store_vector_if(i * kWarpBytes < bytes_left, to + i * kWarpBytes, totals[i].packed(), policy);
    } else {
#pragma unroll
      for (i32 i = 0; i < kCount; ++i)
        store_sums(totals[i], label.out, at + i * kWarpBytes, bytes_left - i * kWarpBytes, widens, policy);
    }
  }

  Shared& shared_;
  const SumPipelineShape& shape_;
  const std::byte* memory_;
  i32 number_;
  i32 first_stage_;
  i32 stage_;
  u32 parity_ = 0;
};

}  // namespace ferry::gpu
