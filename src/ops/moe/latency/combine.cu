#include "device/cuda/launch.cuh"
#include "ops/moe/kernels.h"
#include "ops/moe/latency/combine.cuh"
#include "ops/moe/throughput/combine.cuh"

namespace ferry::gpu {
namespace {

constexpr i32 kRingSharedBytes = round_up<i32>(sizeof(RingCombineShared), 128);

// For a route whose dispatch had to go through the rings after all, which only the device knows.
template <class Format>
__device__ __noinline__ void combine_after_retry(const CombineStep& step, const Tuning& tuning,
                                                 CombineRoles roles, StepContext context, std::byte* memory) {
  combine_through_rings<Format>(step, tuning, roles, context, *reinterpret_cast<RingCombineShared*>(memory),
                                memory + kRingSharedBytes);
}

template <class Format>
__global__ void __launch_bounds__(kSlotCombineWarps* kWarpLanes, 1)
    slot_combine_kernel(const __grid_constant__ SlotCombineShape shape, const __grid_constant__ Tuning tuning,
                        const __grid_constant__ CombineStep step, const CombineRoles roles) {
  auto& shared = in_shared_memory<SlotCombineShared>();
  extern __shared__ __align__(128) std::byte memory[];
  const StepContext context(step.comm, shared.context, static_cast<i32>(gridDim.x));
  // The first warps deal with the peers, so the senders are the last.
  const i32 sender = kSlotCombineWarps - 1 - this_warp();
  const bool sends = step.part.sends() && sender < shape.senders;
  pdl_wait();
  WarpWorkCounter work(step.comm.progress(), sender, shape.senders, sends);
  const auto make_header = [&] {
    const RouteHead head = *step.route.head;
    shared.piece_bits = shape.piece_bits(step, head);
    shared.sources = step.route.padded() && !shape.by_token ? head.origins : head.arrivals;
    return header_of(step, head, step.format.halved(shared.piece_bits).panel_columns);
  };
  if (context.begin(make_header, step.part)) {
    if (!context.own_header().in_slots()) {
      if constexpr (!SlotCombine<Format>::kEncodes)
        combine_after_retry<Format>(step, tuning, roles, context, memory);
    } else if (!step.part.sends() || context.await_bank()) {
      if (step.part.sends() && context.is_leader()) context.publish();
      SlotCombine<Format> warp(step, shape, tuning, context, shared, memory);
      if (sends) {
        warp.send_terms(work);
        if (SlotCombine<Format>::kCasts && step.part.receives()) warp.sum_tokens();
      } else if (step.part.receives()) {
        warp.sum_tokens();
      } else if (!step.part.sends() && this_warp() == 0) {
        cold_path([context] { return context.handshake(); });
      }
    }
  }
  if (!context.leave(Wrote::kOnlyRows)) return;
  if (step.part.receives() && context.own_header().in_slots() && !shape.block_sums(step))
    cold_path([context] { return context.all_fine() && context.collect([](i32, const Header&) {}); });
  finish_combine(step, context);
}

SlotCombineShape shape_of(const CombineStep& step, const TunedConfig& config, i32 buffer_bytes) {
  const Tuning& tuning = config.tuning;
  const RowFormat& format = step.format;
  const bool whole = step.part.phase == Phase::kWhole;
  const bool sends = step.part.sends() && !step.header.exposure.exposed();
  const bool by_token =
      tuning.pipelines(step, config.sms) && !step.encodes_terms() && step.ready_flags.signals.data == nullptr;
  const i32 pipelined =
      step.route.sums_on_each_rank() ? tuning.expert_pipeline_senders : tuning.pipeline_senders;
  // A cast takes all warps, because its rows pass through their registers.
  const i32 senders = !sends                 ? 0
                      : !whole || step.casts ? kSlotCombineWarps
                      : by_token             ? pipelined
                                             : tuning.slot_senders;

  // A range fills a buffer, unless that would leave warps with nothing to do.
  const i32 vector_columns = 16 * kWarpLanes / format.element_bytes;
  const i32 addends = step.num_biases + step.route.terms_per_token(step.comm.ranks);
  const i32 filling =
      bits_for(ceil_div(format.whole().value_bytes, max(128, buffer_bytes >> bits_for(addends))));
  const ChunkShift ranges{min(filling, 30 - bits_for(step.route.tokens + 1) - 1),
                          bits_for(ceil_div(format.hidden, vector_columns))};
  const i32 range_bits =
      ranges.for_warps(step.route.tokens, config.sms * SlotCombineShape{.senders = senders}.summers());
  // The log format passes through no buffer, and is sent in whole rows.
  return {buffer_bytes, senders,
          by_token,     step.log_format ? ChunkShift{0, 0} : ChunkShift::to_fit(format, buffer_bytes, false),
          range_bits,   round_up(ceil_div(format.hidden, 1 << range_bits), 128 / format.element_bytes)};
}

auto* kernel_for(const CombineStep& step) {
  if (step.log_format) return kKernel<slot_combine_kernel<LogBFloat16>>;
  if (step.casts) return kKernel<slot_combine_kernel<Fp8Terms>>;
  return for_dtype(moe_signature(step.header).dtype, kKernel<slot_combine_kernel<BFloat16>>,
                   kKernel<slot_combine_kernel<Float16>>, kKernel<slot_combine_kernel<Float32>>);
}

}  // namespace

template <>
void Kernels<kAcrossNodes>::launch_in_slots(const CombineStep& step, const TunedConfig& config) {
  const i32 room = dynamic_shared_bytes<SlotCombineShared>(config.shared_bytes);
  CombineStep sized = step;
  sized.header.exposure = config.tuning.exposure_for(step);
  const auto roles =
      CombineRoles::deal(sized, config, kSlotCombineWarps - kForwardRequestWarps, room - kRingSharedBytes);
  launch_kernel(kernel_for(step), config, blocks_for(step.part, config), kSlotCombineWarps * kWarpLanes, room,
                shape_of(sized, config, room / kSlotCombineWarps & ~127), config.tuning, sized, roles);
}

}  // namespace ferry::gpu
