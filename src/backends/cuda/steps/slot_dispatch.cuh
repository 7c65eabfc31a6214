#pragma once

#include "backends/cuda/device/cast.cuh"
#include "backends/cuda/device/meeting.cuh"
#include "backends/cuda/device/spread.cuh"
#include "protocol/manifest_reader.h"
#include "protocol/manifest_writer.h"

namespace ferry::gpu {

union SlotScratch {
  ManifestWriter writer;
  Ledger ledger;
};

// One block's part in a dispatch through the slots. The first block to run plans while the others push rows.
class SlotDispatch {
 public:
  struct Shared {
    MeetingState meeting;
    Seating seating;
    PeerView peers[kMaxRanks];
  };

  // `pieces` is how this rank cuts the rows that it sends.
  __device__ SlotDispatch(const SlotDispatchStep& step, const RowFormat& pieces, const Tuning& tuning,
                          Shared& shared, SlotScratch& scratch)
      : step_(step),
        rows_(step.rows),
        pieces_(pieces),
        tuning_(tuning),
        shared_(shared),
        scratch_(scratch),
        meeting_(step.rows.self, shared.meeting, static_cast<i32>(gridDim.x)) {}

  [[nodiscard]] __device__ const Meeting& meeting() const { return meeting_; }

  // All of the block's own work.
  __device__ void run() const {
    shared_.seating.load(this_block().turned(1), step_.count.placement);
    if (meeting_.begin([&] { return header_of(step_); }, step_.part)) exchange();
  }

  // True in the last block, which ends the step.
  __device__ bool leave() const {
    if (!meeting_.leave(pushes_direct())) return false;
    meeting_.release_exposed(shared_.peers);
    const Outcome outcome = meeting_.outcome();
    if (outcome == Outcome::kOverflowed) scratch_.ledger.report_overflow(this_block(), rows_.self);
    leave_outputs(this_block(), step_, outcome);
    meeting_.finish(0);
    return true;
  }

 private:
  [[nodiscard]] __device__ bool pushes_direct() const { return step_.header.exposure.exposed(); }

  __device__ void exchange() const {
    const bool sends = step_.part.sends();
    if (sends) {
      if (!meeting_.await_bank()) return;
      if (meeting_.speaks_for_rank()) plan();
    }
    // After a failure, a slower peer may still be writing that step's rows, until its header comes.
    const bool meets_first = !sends || pushes_direct() || !meeting_.standing().follows_agreement;
#pragma unroll 1
    for (i32 turn = 0; turn < 2; ++turn) {
      if ((turn == 0) == meets_first) {
        if ((meets_first || step_.part.phase != Phase::kSend) && !meet()) return;
      } else if (sends && meeting_.may_write_banks()) {
        send_rows();
      }
    }
    if (step_.part.receives()) receive();
  }

  __device__ void plan() const {
    if (meeting_.may_write_banks()) {
      scratch_.writer.write(this_block(), step_, meeting_.windows(), meeting_.standing().bank(),
                            meeting_.own_header());
    }
    meeting_.publish();
  }

  // Waits for every header, and adds up the tallies.
  __device__ bool meet() const {
    if (!meeting_.collect_peers(step_, shared_.peers)) return false;
    if (step_.part.phase == Phase::kSend) return true;
    const Tallies tallies = tallies_in(meeting_.bank_of(rows_.self.rank), rows_.self, meeting_.headers());
    scratch_.ledger.fill(this_block(), step_.count, shared_.seating, tallies);
    const Outcome outcome = scratch_.ledger.outcome(step_.count);
    if (this_thread() == 0) meeting_.fail(outcome);
    return outcome == Outcome::kFine;
  }

  [[nodiscard]] __device__ ManifestReader reader() const {
    return {step_, shared_.seating, scratch_.ledger, meeting_.standing().bank(), meeting_.headers()};
  }

  // Reads each piece of each token once, and writes it to every rank that it goes to.
  __device__ void send_rows() const {
    const i32 blocks = greater(1, static_cast<i32>(gridDim.x) - 1);  // the planner's is late
    WarpTickets tickets(rows_.self.progress(), rows_.route.tokens * pieces_.panels, blocks, kSlotWarps);
    for (i32 item = 0; tickets.take(item);) {
      const i32 token = item / pieces_.panels;
      const Panel panel = pieces_.panel(item % pieces_.panels);
      const InputPanel input = InputPanel::of(rows_, token, panel);
      prefetch(input);
      u64* flag = nullptr;
      const RowPlace to = at_panel(lane_destination(token, panel, flag), panel, pieces_.element_bytes);
      if (rows_.cast.cast == Cast::kNone) {
        spread_panel(input.row, rows_.in_scales.at(token, panel.first_word), rows_.in_scales.column_stride,
                     panel, pieces_.element_bytes, to, CachePolicy::of(tuning_.inputs),
                     CachePolicy::of(tuning_.ring));
      } else {
        cast_panel(rows_, input, [&](const Grain& grain) {
          for_each_lane(to.values != nullptr, [&](i32 lane) {
            const RowPlace place = place_in_lane(to, lane);
            grain.store(place.values, place.scales, place.scale_stride);
          });
        });
      }
      tickets.draw_next();
      __syncwarp();
      if (flag != nullptr) meeting_.raise_flag(*flag);
    }
  }

  // Lane k looks at the token's slot k. A rank's slot goes to the first lane that has the rank.
  __device__ RowPlace lane_destination(i32 token, const Panel& panel, u64*& flag) const {
    const RouteTables& route = rows_.route;
    bool bad = false;
    const Seat seat = this_lane() < route.topk ? chosen_seat(step_, token, this_lane(), bad) : Seat{};
    const bool first =
        count_bits_below(__match_any_sync(kAllLanes, static_cast<i32>(seat.rank)), this_lane()) == 0;
    if (!seat.taken()) return {};
    if (const PeerView& peer = shared_.peers[seat.rank]; pushes_direct() && peer.direct) {
      if (!first && !route.padded()) return {};
      const i32 row =
          reader().row_of(meeting_.bank_of(rows_.self.rank).picks()[route.slot_at(token, this_lane())]);
      return row < 0 ? RowPlace{} : RowPlace::of(peer.rows, peer.scales, row);
    }
    if (!first) return {};
    const RowSlot slot = meeting_.bank_of(seat.rank).token(rows_.self.rank, token, pieces_.slot_bytes());
    flag = &slot.flag(panel.first_column * pieces_.element_bytes);
    return RowPlace::of(slot, pieces_);
  }

  // No peer waits for any of this, so it can be dealt out beforehand, whichever blocks are resident.
  __device__ void receive() const {
    const ManifestReader manifests = reader();
    const i32 warps = static_cast<i32>(gridDim.x) * kSlotWarps;
    const i32 warp = grid_warp();
    // Rows start from the first warps and tables from the last, so a small call does both at once.
    if (step_.plans)
      manifests.write_route({(warps - 1 - warp) * kWarpLanes + this_lane(), warps * kWarpLanes},
                            meeting_.number());

    const i32 arrivals = manifests.arrivals();
    const RowFormat format = rows_.format.cut(
        greater(ceil_div(rows_.format.whole().value_bytes, kSpreadBytes), warps / greater(1, arrivals)));
    for (i32 item = warp; item < arrivals * format.panels; item += warps) {
      if (!receive_piece(manifests, item / format.panels, format.panel(item % format.panels))) return;
    }
    if (step_.header.signature.align > 1) zero_gaps(manifests, warp, warps);
  }

  __device__ bool receive_piece(const ManifestReader& manifests, i32 arrival, const Panel& panel) const {
    const RouteTables& route = rows_.route;
    const RowFormat& format = rows_.format;
    const ManifestReader::Parcel parcel = manifests.parcel(arrival);
    const PeerView& source = shared_.peers[parcel.source];
    if (source.direct) return true;
    const Entry entry = *parcel.entry;
    const Choice choice = parcel.choices[lesser(this_lane(), route.topk - 1)];
    const RowSlot slot =
        meeting_.bank_of(rows_.self.rank).token(parcel.source, entry.token, format.slot_bytes());

    // The source cut the row in its own way, so all of its pieces must be in.
    bool arrived = true;
    for (i32 column = this_lane() * source.piece_columns; column < format.hidden && arrived;
         column += kWarpLanes * source.piece_columns) {
      arrived = meeting_.await_flag(slot.flag(column * format.element_bytes));
    }
    if (!in_all_lanes(arrived)) return false;

    i32 row = this_lane() == 0 ? arrival : -1;
    if (route.by_expert())
      row = has_bit(entry.slots, this_lane()) ? manifests.row_of(parcel.source, choice) : -1;
    const RowPlace to = at_panel(row < 0 ? RowPlace{} : RowPlace::of(rows_.out, rows_.out_scales, row), panel,
                                 format.element_bytes);
    const RowPlace from = at_panel(RowPlace::of(slot, format), panel, format.element_bytes);
    spread_panel({from.values, format.element_bytes}, from.scales, from.scale_stride, panel,
                 format.element_bytes, to, CachePolicy::of(tuning_.inputs),
                 CachePolicy::of(tuning_.slot_outputs));
    return true;
  }

  __device__ void zero_gaps(const ManifestReader& manifests, i32 warp, i32 warps) const {
    const Panel whole = rows_.format.whole();
    for (i32 expert = 0; expert < rows_.route.local_experts; ++expert) {
      const Gap gap = manifests.gap(expert);
      for (i32 row = gap.begin + (warp + warps - gap.begin % warps) % warps; row < gap.end; row += warps) {
        zero_bytes(rows_.out.at(row, 0), whole.value_bytes);
        for (i32 word = this_lane(); word < whole.words; word += kWarpLanes)
          rows_.out_scales.get<u32>(row, word) = 0;
      }
    }
  }

  const SlotDispatchStep& step_;
  const DispatchStep& rows_;
  const RowFormat& pieces_;
  const Tuning& tuning_;
  Shared& shared_;
  SlotScratch& scratch_;
  Meeting meeting_;
};

}  // namespace ferry::gpu
