#include "backends/cpu/manifest_writer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "protocol/counting.h"

namespace ferry::cpu {
namespace {

class ManifestWriter {
 public:
  ManifestWriter(const SlotDispatchStep& step, const Meeting& meeting, i32* tally,
                 std::span<std::byte> drafts)
      : step_(step),
        self_(step.rows.self),
        route_(step.rows.route),
        meeting_(meeting),
        drafts_(drafts),
        tally_(tally),
        entries_(tally + step.header.signature.experts) {}

  void write(Header& header) {
    const i32 columns = tally_columns(step_.count.placement);
    std::fill_n(tally_, columns, 0);
    for (i32 token = 0; token < route_.tokens; ++token) {
      read_seats(token, header);
      write_token(token);
    }
    if (step_.plans && !route_.padded()) route_.term_begin[route_.tokens] = terms_;
    for (i32 rank = 0; rank < self_.ranks; ++rank) {
      if (self_.reaches(rank)) std::copy_n(tally_, columns, manifest(rank).tally);
      if (meeting_.is_remote(rank)) send_draft(rank, columns);
    }
  }

 private:
  [[nodiscard]] Manifest manifest(i32 rank) const {
    if (!meeting_.is_remote(rank)) return meeting_.bank_of(rank).manifest(self_.rank);
    const SlotLayout& slots = self_.layout.slots;
    return slots.manifest_at(&drafts_[rank * slots.manifest_bytes]);
  }

  void send_draft(i32 rank, i32 columns) const {
    const Manifest from = manifest(rank);
    const Manifest to = meeting_.bank_of(rank).manifest(self_.rank);
    const auto send = [&]<class T>(const T* part, T* place, i64 count) {
      if (count != 0)
        std::memcpy(meeting_.writable(rank, reinterpret_cast<std::byte*>(place), count * i64{sizeof(T)}),
                    part, count * sizeof(T));
    };
    send(from.tally, to.tally, columns);
    send(from.shares, to.shares,
         route_.tokens == 0 ? 0 : SlotTile::of(route_.tokens - 1, route_.slot_bits).number + 1);
    send(from.entries, to.entries, entries_[rank]);
    send(from.choices, to.choices, route_.slot_at(entries_[rank], 0));
  }

  void read_seats(i32 token, Header& header) {
    std::fill_n(slots_on_.begin(), self_.ranks, 0);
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
    const std::span picks(meeting_.bank_of(self_.rank).picks() + route_.slot_at(token, 0), route_.topk);
    for (i32 slot = 0; slot < route_.topk; ++slot) picks[slot] = write_choice(token, slot);
    if (step_.plans && !route_.padded()) route_.term_begin[token] = terms_;
    const i32 first_term = terms_;
    u32 last_slots = 0;
    for (const u32 slots : std::span(slots_on_).first(self_.ranks)) last_slots |= std::bit_floor(slots);

    for (i32 rank = 0; rank < self_.ranks; ++rank) {
      if (!self_.reaches(rank)) continue;
      TileShare& share = shares_[rank];
      if (tile.before_token == 0) share = {0, entries_[rank]};
      if (const u32 slots = slots_on_[rank]; slots != 0) {
        const i32 term = route_.padded() ? token * route_.topk
                         : step_.index.by_last_slot
                             ? first_term + count_bits_below(last_slots, last_bit(slots))
                             : terms_;
        ++terms_;
        for (i32 slot = 0; slot < route_.topk && step_.index.all_weights; ++slot)
          manifest(rank).choices[route_.slot_at(entries_[rank], slot)].weight =
              chosen_weight(step_, token, slot);
        picks[std::countr_zero(slots)].term = term;
        manifest(rank).entries[entries_[rank]++] = {token, term, slots};
        share.tokens |= tile.before_token + 1;
      }
      manifest(rank).shares[tile.number] = share;
    }
  }

  [[nodiscard]] Pick write_choice(i32 token, i32 slot) const {
    const Seat seat = seats_[slot];
    const float weight = chosen_weight(step_, token, slot);
    keep_choice(step_, token * route_.topk + slot, seat, weight);
    if (!seat.taken()) return {seat, -1, -1, -1};
    const Pick pick{seat, tally_[seat.number]++, entries_[seat.rank], -1};
    manifest(seat.rank).choices[route_.slot_at(pick.entry, slot)] = {seat.number, pick.place, weight};
    return pick;
  }

  const SlotDispatchStep& step_;
  const Self& self_;
  const RouteTables& route_;
  const Meeting& meeting_;
  std::span<std::byte> drafts_;
  i32* tally_;
  i32* entries_;  // the tally's columns for ranks
  i32 terms_ = 0;
  std::array<Seat, kMaxTopk> seats_{};
  std::array<u32, kMaxRanks> slots_on_{};
  std::array<TileShare, kMaxRanks> shares_{};
};

}  // namespace

void write_manifests(const SlotDispatchStep& step, const Meeting& meeting, i32* tally,
                     std::span<std::byte> drafts, Header& header) {
  ManifestWriter(step, meeting, tally, drafts).write(header);
}

}  // namespace ferry::cpu
