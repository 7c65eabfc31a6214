#include "collective/all_gather.h"
#include "comm/cpu/backend.h"

namespace ferry::cpu {
namespace {

void send(const AllGatherStep& step, const StepContext& context) {
  const DeviceComm& comm = step.comm;
  for (i32 piece = 0; piece < step.pieces(); ++piece) {
    // Each rank starts at itself, so that they do not all write to one peer at once.
    for (i32 distance = 0; distance < comm.ranks; ++distance) {
      const i32 peer = (comm.rank + distance) % comm.ranks;
      if (!comm.reaches(peer)) continue;
      const RowSlot slot = context.bank_of(peer).row_from(comm.rank, piece, AllGatherStep::kPieceBytes);
      context.channel(peer).put_with_signal(slot.data, step.in + i64{piece} * AllGatherStep::kPieceBytes,
                                            step.bytes_in(piece), slot.flag(0), context.number());
    }
  }
}

// False if the piece has not come yet.
bool receive(const AllGatherStep& step, const StepContext& context, i32 source, i32 piece) {
  std::byte* to = step.out.at(source, i64{piece} * AllGatherStep::kPieceBytes);
  const RowSlot slot = context.bank_of(step.comm.rank).row_from(source, piece, AllGatherStep::kPieceBytes);
  if (!step.comm.reaches(source)) {
    std::memset(to, 0, step.bytes_in(piece));
    return true;
  }
  if (!context.is_raised(slot.flag(0))) return false;
  std::memcpy(to, slot.data, step.bytes_in(piece));
  return true;
}

void exchange(const AllGatherStep& step, StepContext& context) {
  if (!context.await_bank(step.header)) return;
  context.publish(step.header);
  if (context.step_state().awaits_headers_before_writing() && !context.collect()) return;
  if (context.may_write_banks()) send(step, context);
  context.send_end_of_step();
  if (!context.collect()) return;
  const i32 ranks = step.comm.ranks;
  context.drive_through(ranks * step.pieces(),
                        [&](i32 item) { return receive(step, context, item % ranks, item / ranks); });
}

}  // namespace

void all_gather(Backend& backend, const AllGatherStep& step) {
  StepContext context(step.comm, dynamic_cast<CpuBackend&>(backend).waiting(), step.header,
                      {.needs_bank = true});
  exchange(step, context);
  for (i32 rank = 0; !context.fine() && rank < step.comm.ranks; ++rank)
    std::fill_n(step.out.row(rank), step.bytes, std::byte{0xFF});
  context.finish();
}

}  // namespace ferry::cpu
