#include "backends/cuda/kernels.h"
#include "backends/cuda/load_kernel.cuh"
#include "backends/cuda/steps/ring_combine.cuh"
#include "backends/cuda/steps/slot_combine.cuh"

namespace ferry::gpu {
namespace {

constexpr i32 kRingSharedBytes = round_up<i32>(sizeof(RingCombineShared), 128);

// For a route whose dispatch had to go through the rings after all, which only the device knows.
template <class Format>
__device__ __noinline__ void combine_after_retry(const CombineStep& step, const Tuning& tuning,
                                                 CombineRoles roles, Meeting meeting, std::byte* memory) {
  combine_through_rings<Format, Extras::kAll>(
      step, tuning, roles, meeting, *reinterpret_cast<RingCombineShared*>(memory), memory + kRingSharedBytes);
}

template <class Format>
__global__ void __launch_bounds__(kSlotCombineWarps* kWarpLanes, 1)
    slot_combine_kernel(const __grid_constant__ SlotCombineShape shape, const __grid_constant__ Tuning tuning,
                        const __grid_constant__ CombineStep step, const CombineRoles roles) {
  auto& shared = in_shared_memory<SlotCombineShared>();
  extern __shared__ __align__(128) std::byte memory[];
  const Meeting meeting(step.self, shared.meeting, static_cast<i32>(gridDim.x));
  // The first warps deal with the peers, so the senders are the last.
  const i32 sender = kSlotCombineWarps - 1 - this_warp();
  const bool sends = step.part.sends() && sender < shape.senders;
  await_previous_kernel();
  WarpTickets tickets(step.self.progress(), sender, shape.senders, sends);
  const auto make_header = [&] {
    const RouteHead head = *step.route.head;
    shared.piece_bits = shape.piece_bits(step, head);
    shared.sources = step.route.padded() && !shape.by_token ? head.origins : head.arrivals;
    return header_of(step, head, step.format.halved(shared.piece_bits).panel_columns);
  };
  if (meeting.begin(make_header, step.part)) {
    if (!meeting.own_header().in_slots()) {
      if constexpr (!std::is_same_v<Format, LogBFloat16>)
        combine_after_retry<Format>(step, tuning, roles, meeting, memory);
    } else if (!step.part.sends() || meeting.await_bank()) {
      if (step.part.sends() && meeting.speaks_for_rank()) meeting.publish();
      SlotCombine<Format> warp(step, shape, tuning, meeting, shared, memory);
      if (sends) {
        warp.send_terms(tickets);
      } else if (step.part.receives()) {
        warp.sum_tokens();
      } else if (!step.part.sends() && this_warp() == 0) {
        rarely([meeting] { return meeting.meet_peers(); });
      }
    }
  }
  if (!meeting.leave(Wrote::kOnlyRows)) return;
  if (step.part.receives() && meeting.own_header().in_slots() && !shape.block_sums(step))
    rarely([meeting] { return meeting.all_fine() && meeting.collect([](i32, const Header&) {}); });
  finish_combine(step, meeting);
}

SlotCombineShape shape_of(const CombineStep& step, const Budget& budget, i32 buffer_bytes) {
  const Tuning& tuning = budget.tuning;
  const RowFormat& format = step.format;
  const bool whole = step.part.phase == Phase::kWhole;
  const bool sends = step.part.sends() && !step.header.exposure.exposed();
  const bool by_token =
      tuning.streams(step, budget.sms) && !step.log_format && step.gate.signals.data == nullptr;
  const i32 streaming = step.route.sums_on_each_rank() ? tuning.expert_stream_senders : tuning.stream_senders;
  const i32 senders = !sends ? 0 : !whole ? kSlotCombineWarps : by_token ? streaming : tuning.slot_senders;

  // A range fills a buffer, unless that would leave warps with nothing to do.
  const i32 vector_columns = 16 * kWarpLanes / format.element_bytes;
  const i32 addends = step.num_biases + step.route.terms_per_token(step.self.ranks);
  const i32 filling =
      bits_for(ceil_div(format.whole().value_bytes, greater(128, buffer_bytes >> bits_for(addends))));
  const Halvings ranges{lesser(filling, 30 - bits_for(step.route.tokens + 1) - 1),
                        bits_for(ceil_div(format.hidden, vector_columns))};
  const i32 range_bits = ranges.for_warps(step.route.tokens, budget.sms * (kSlotCombineWarps - senders));
  // The log format passes through no buffer, and is sent in whole rows.
  return {buffer_bytes, senders,
          by_token,     step.log_format ? Halvings{0, 0} : Halvings::to_fit(format, buffer_bytes, false),
          range_bits,   round_up(ceil_div(format.hidden, 1 << range_bits), 128 / format.element_bytes)};
}

auto* kernel_for(const CombineStep& step) {
  if (step.log_format) return slot_combine_kernel<LogBFloat16>;
  return for_dtype(step.header.signature.dtype, slot_combine_kernel<BFloat16>, slot_combine_kernel<Float16>,
                   slot_combine_kernel<Float32>);
}

}  // namespace

template <>
cudaError_t Kernels<kAcrossNodes>::load_slot_combine(i32 shared_bytes) {
  return load_kernels(shared_bytes, slot_combine_kernel<BFloat16>, slot_combine_kernel<Float16>,
                      slot_combine_kernel<Float32>, slot_combine_kernel<LogBFloat16>);
}

template <>
cudaError_t Kernels<kAcrossNodes>::launch_in_slots(const CombineStep& step, const Budget& budget,
                                                   cudaStream_t stream) {
  const i32 room = dynamic_shared_bytes<SlotCombineShared>(budget.shared_bytes);
  CombineStep sized = step;
  sized.header.exposure = budget.tuning.exposure_for(step);
  const auto roles =
      CombineRoles::deal(sized, budget.tuning, kSlotCombineWarps - kErrandWarps, room - kRingSharedBytes);
  return launch_overlapped(
      kernel_for(step), budget, blocks_for(step.part, budget), kSlotCombineWarps * kWarpLanes, room, stream,
      shape_of(sized, budget, room / kSlotCombineWarps & ~127), budget.tuning, sized, roles);
}

}  // namespace ferry::gpu
