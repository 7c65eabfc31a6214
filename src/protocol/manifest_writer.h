#pragma once

#include "protocol/counting.h"
#include "protocol/spoiling.h"

// The sending half of a dispatch through the slots: all the planning that one rank can do alone.
namespace ferry {

FERRY_HD Header header_of(const SlotDispatchStep& step) {
  Header header = step.header;
  if (!step.plans) name_route(*step.rows.route.head, header);
  return header;
}

FERRY_HD Seat chosen_seat(const SlotDispatchStep& step, i32 token, i32 slot, bool& bad) {
  const RouteTables& route = step.rows.route;
  return step.plans ? seat_to_count(step.count, token, slot, bad) : route.seats[route.slot_at(token, slot)];
}

// Writes this rank's manifest into every rank's bank, a chunk of tokens at a time and one thread for each
// top-k slot. It lives in fast memory, shared by the team.
class ManifestWriter {
 public:
  // `windows` is indexed by rank. A bad id is reported in `header`. Ends with a barrier.
  FERRY_HD void write(const Team& team, const SlotDispatchStep& step, std::byte* const* windows, i32 bank,
                      Header& header) {
    const Job job{step, step.rows.self, step.rows.route, windows, bank};
    const i32 columns = tally_columns(step.count.placement);
    for (i32 column = team.index; column < columns; column += team.size) tally_[column] = 0;
    if (team.index == 0) first_bad_ = kMaxRows;
    Team::sync();

    const i32 chunk_tokens = lesser(kChunkTiles, kChunkSlots / (kTileTokens * job.route.topk)) * kTileTokens;
    for (i32 first = 0; first < job.route.tokens; first += chunk_tokens) {
      write_chunk(team, job, {first, lesser(chunk_tokens, job.route.tokens - first)});
    }

    for (i32 at = team.index; at < columns * job.self.ranks; at += team.size) {
      job.manifest(at / columns).tally[at % columns] = tally_[at % columns];
    }
    if (team.index == team.size - 1 && step.plans) close_route(job, header);
    Team::sync();
  }

 private:
  static constexpr i32 kChunkSlots = 2048;
  static constexpr i32 kChunkTiles = 8;

  struct Job {
    const SlotDispatchStep& step;
    const Self& self;
    const RouteTables& route;
    std::byte* const* windows;
    i32 bank;

    [[nodiscard]] FERRY_HD Manifest manifest(i32 rank) const {
      return Window(windows[rank], self.layout).bank(bank).manifest(self.rank);
    }
  };

  struct Chunk {
    i32 first_token;
    i32 tokens;

    [[nodiscard]] FERRY_HD i32 tiles() const { return ceil_div(tokens, kTileTokens); }
  };

  FERRY_HD void write_chunk(const Team& team, const Job& job, const Chunk& chunk) {
    const i32 slots = chunk.tokens * job.route.topk;
    const i32 ranks = job.self.ranks;
    const i32 experts = job.step.count.placement.experts;
    for (i32 seat = team.index; seat < experts; seat += team.size) last_in_seat_[seat] = -1;
    for (i32 at = team.index; at < chunk.tiles() * ranks; at += team.size) shares_[at].tokens = 0;
    for (i32 at = team.index; at < slots; at += team.size) read_slot(job, chunk, at);
    Team::sync();

    for (i32 at = team.index; at < slots; at += team.size) {
      const Seat seat = seats_[at];
      if (!seat.taken()) continue;
      const i32 token = at / job.route.topk;
      Team::set_bits(shares_[token / kTileTokens * ranks + seat.rank].tokens, 1U << (token % kTileTokens));
      next_in_seat_[at] = static_cast<std::int16_t>(Team::exchange(last_in_seat_[seat.number], at));
    }
    Team::sync();

    for (i32 rank = team.index; rank < ranks; rank += team.size) number_entries(job, chunk, rank);
    Team::sync();
    for (i32 at = team.index; at < slots; at += team.size) write_slot(job, chunk, at);
    Team::sync();
    for (i32 at = team.index; at < slots; at += team.size) {
      if (seats_[at].taken()) Team::add(tally_[seats_[at].number], 1);
    }
    Team::sync();
  }

  FERRY_HD void read_slot(const Job& job, const Chunk& chunk, i32 at) {
    const i32 token = chunk.first_token + at / job.route.topk;
    const i32 slot = at % job.route.topk;
    const Matrix& weights = job.step.index.weights;
    const float weight = weights.data == nullptr ? 1.0F : weights.get<float>(token, slot);
    bool bad = false;
    seats_[at] = chosen_seat(job.step, token, slot, bad);
    weights_[at] = weight;
    if (bad) Team::lower_to(first_bad_, token * job.route.topk + slot);
  }

  FERRY_HD void number_entries(const Job& job, const Chunk& chunk, i32 rank) {
    i32& entries = tally_[job.step.count.placement.experts + rank];
    TileShare* sent = job.manifest(rank).shares + chunk.first_token / kTileTokens;
    for (i32 tile = 0; tile < chunk.tiles(); ++tile) {
      TileShare& share = shares_[tile * job.self.ranks + rank];
      share.first = entries;
      sent[tile] = share;
      entries += count_bits(share.tokens);
    }
  }

  // A seat's list is in whatever order the threads ran, but how many of its slots come earlier is not.
  [[nodiscard]] FERRY_HD i32 place_of(i32 at, Seat seat) const {
    i32 place = tally_[seat.number];
    for (i32 other = last_in_seat_[seat.number]; other >= 0; other = next_in_seat_[other])
      place += other < at ? 1 : 0;
    return place;
  }

  // The terms that precede a token's term for `rank`, in the layouts that have one for each (token, rank).
  [[nodiscard]] FERRY_HD static i32 terms_before(const TileShare* shares, i32 ranks, i32 lane, i32 rank) {
    i32 terms = 0;
    for (i32 each = 0; each < ranks; ++each) {
      const TileShare share = shares[each];
      terms += share.first + count_bits_below(share.tokens, lane) +
               (each < rank && has_bit(share.tokens, lane) ? 1 : 0);
    }
    return terms;
  }

  FERRY_HD void write_slot(const Job& job, const Chunk& chunk, i32 at) const {
    const RouteTables& route = job.route;
    const i32 slot = at % route.topk;
    const i32 token = chunk.first_token + at / route.topk;
    const i32 position = token * route.topk + slot;
    const i32 lane = token % kTileTokens;
    const TileShare* shares = shares_ + i64{(token - chunk.first_token) / kTileTokens} * job.self.ranks;
    const Seat seat = seats_[at];
    if (job.step.plans) {
      route.seats[position] = seat;
      if (route.padded()) route.weights[position] = weights_[at];
      if (!route.padded() && slot == 0)
        route.term_begin[token] = terms_before(shares, job.self.ranks, lane, 0);
    }

    Pick pick{seat, -1, -1, -1};
    if (seat.taken()) {
      pick.place = place_of(at, seat);
      pick.entry = shares[seat.rank].first + count_bits_below(shares[seat.rank].tokens, lane);
      const Manifest manifest = job.manifest(seat.rank);
      manifest.choices[route.slot_at(pick.entry, slot)] = {seat.number, pick.place, weights_[at]};
      u32 on_rank = 0;
      for (i32 each = 0; each < route.topk; ++each)
        on_rank |= (seats_[at - slot + each].rank == seat.rank ? 1U : 0U) << each;
      if (count_bits_below(on_rank, slot) == 0) {
        pick.term = route.padded() ? position - slot : terms_before(shares, job.self.ranks, lane, seat.rank);
        manifest.entries[pick.entry] = {token, pick.term, on_rank};
      }
    }
    job.self.window().bank(job.bank).picks()[position] = pick;
  }

  FERRY_HD void close_route(const Job& job, Header& header) const {
    if (first_bad_ != kMaxRows) report_bad_id(job.step.count, first_bad_, header);
    if (job.route.padded()) return;
    i32 terms = 0;
    for (i32 rank = 0; rank < job.self.ranks; ++rank)
      terms += tally_[job.step.count.placement.experts + rank];
    job.route.term_begin[job.route.tokens] = terms;
  }

  i32 tally_[kMaxTallyColumns];
  i32 last_in_seat_[kMaxExperts];  // with `next_in_seat_`, a list of the chunk's slots for each seat
  std::int16_t next_in_seat_[kChunkSlots];
  Seat seats_[kChunkSlots];
  float weights_[kChunkSlots];
  TileShare shares_[kChunkTiles * kMaxRanks];
  i32 first_bad_;
};

}  // namespace ferry
