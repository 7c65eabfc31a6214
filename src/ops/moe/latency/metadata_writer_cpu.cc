#include "ops/moe/latency/metadata_writer_cpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "ops/moe/plan/counting.h"

namespace ferry::cpu {
namespace {

class MetadataWriter {
 public:
  MetadataWriter(const SlotDispatchStep& step, const StepContext& context, i32* histogram,
                 std::span<std::byte> staged_metadata)
      : step_(step),
        comm_(step.rows.comm),
        route_(step.rows.route),
        context_(context),
        staged_(staged_metadata),
        histogram_(histogram),
        entries_(histogram + moe_signature(step.header).experts) {}

  void write(Header& header) {
    const i32 columns = histogram_columns(step_.count.placement);
    std::fill_n(histogram_, columns, 0);
    for (i32 token = 0; token < route_.tokens; ++token) {
      read_seats(token, header);
      write_token(token);
    }
    if (step_.plans && !route_.padded()) route_.term_begin[route_.tokens] = terms_;
    for (i32 rank = 0; rank < comm_.ranks; ++rank) {
      if (comm_.reaches(rank)) std::copy_n(histogram_, columns, metadata(rank).histogram);
      if (context_.is_remote(rank)) send_staged(rank);
    }
  }

 private:
  [[nodiscard]] MetadataBlock metadata(i32 rank) const {
    if (!context_.is_remote(rank)) return MetadataBlock::in(context_.bank_of(rank), comm_.rank);
    const BankLayout& slots = comm_.layout.slots;
    return MetadataBlock::at(&staged_[rank * slots.metadata_bytes], slots);
  }

  void send_staged(i32 rank) const {
    for_each_part(MetadataBlock::in(context_.bank_of(rank), comm_.rank), metadata(rank),
                  moe_signature(step_.header), comm_.ranks, route_.tokens, entries_[rank],
                  [&](void* to, const void* from, i32 bytes) {
                    if (bytes != 0) context_.channel(rank).put(to, from, bytes);
                  });
  }

  void read_seats(i32 token, Header& header) {
    std::fill_n(slots_on_.begin(), comm_.ranks, 0);
    for (i32 slot = 0; slot < route_.topk; ++slot) {
      bool bad = false;
      const Seat seat = seats_[slot] = chosen_seat(step_, token, slot, bad);
      if (bad && header.fault == Fault::kNone)
        report_bad_id(step_.count, route_.slot_at(token, slot), header);
      if (seat.taken()) slots_on_[seat.rank] |= 1U << slot;
    }
  }

  void write_token(i32 token) {
    const SlotTile tile = SlotTile::of(token, route_.slot_bits);
    const std::span picks(picks_in(context_.bank_of(comm_.rank)) + route_.slot_at(token, 0), route_.topk);
    for (i32 slot = 0; slot < route_.topk; ++slot) picks[slot] = write_choice(token, slot);
    if (step_.plans && !route_.padded()) route_.term_begin[token] = terms_;
    const i32 first_term = terms_;
    u32 last_slots = 0;
    for (const u32 slots : std::span(slots_on_).first(comm_.ranks)) last_slots |= std::bit_floor(slots);

    for (i32 rank = 0; rank < comm_.ranks; ++rank) {
      if (!comm_.reaches(rank)) continue;
      TileMask& share = shares_[rank];
      if (tile.before_token == 0) share = {0, entries_[rank]};
      if (const u32 slots = slots_on_[rank]; slots != 0) {
        const i32 term = route_.padded() ? token * route_.topk
                         : step_.index.by_last_slot
                             ? first_term + count_bits_below(last_slots, last_bit(slots))
                             : terms_;
        ++terms_;
        for (i32 slot = 0; slot < route_.topk && step_.index.all_weights; ++slot)
          metadata(rank).choices[route_.slot_at(entries_[rank], slot)].weight =
              chosen_weight(step_, token, slot);
        picks[std::countr_zero(slots)].term = term;
        metadata(rank).entries[entries_[rank]++] = {token, term, slots};
        share.tokens |= tile.before_token + 1;
      }
      metadata(rank).shares[tile.number] = share;
    }
  }

  [[nodiscard]] SentTopk write_choice(i32 token, i32 slot) const {
    const Seat seat = seats_[slot];
    const float weight = chosen_weight(step_, token, slot);
    keep_choice(step_, token * route_.topk + slot, seat, weight);
    if (!seat.taken()) return {seat, -1, -1, -1};
    const SentTopk pick{seat, histogram_[seat.number]++, entries_[seat.rank], -1};
    metadata(seat.rank).choices[route_.slot_at(pick.entry, slot)] = {seat.number, pick.place, weight};
    return pick;
  }

  const SlotDispatchStep& step_;
  const DeviceComm& comm_;
  const RouteTables& route_;
  const StepContext& context_;
  std::span<std::byte> staged_;
  i32* histogram_;
  i32* entries_;  // the histogram's columns for ranks
  i32 terms_ = 0;
  std::array<Seat, kMaxTopk> seats_{};
  std::array<u32, kMaxRanks> slots_on_{};
  std::array<TileMask, kMaxRanks> shares_{};
};

}  // namespace

void write_metadata(const SlotDispatchStep& step, const StepContext& context, i32* histogram,
                    std::span<std::byte> staged_metadata, Header& header) {
  MetadataWriter(step, context, histogram, staged_metadata).write(header);
}

}  // namespace ferry::cpu
