#pragma once

#include "ferry/route.h"
#include "ops/moe/plan/placement.h"

namespace ferry {

// Tokens are planned in tiles, one bit of a mask and one lane of a warp for each.
inline constexpr i32 kTileTokens = 32;

// Runs of tiles that are counted side by side.
inline constexpr i32 kMaxSegments = 128;

struct RouteHead {
  u64 identity;  // the step that planned the route; 0 if planning failed
  i32 terms;
  i32 arrivals;
  i32 origins;
  i32 small;     // 1 if it was planned in the slots, so that every rank's tokens are known to be few
  u32 exchange;  // the tag of the one that planned it
};

// One (token, rank) pair, seen from the token's home. A token's terms are listed in the order of its sum.
// The padded layout has one for each top-k slot instead, whose index is a row, and whose rank is -1 if it has
// none.
struct alignas(8) Term {
  i32 rank;
  i32 index;  // among that rank's arrivals, which are numbered by (source rank, token)
};

// The same pair, seen from the experts' rank. Arrivals are listed by (token, source rank), an order that all
// ranks share, so that whoever has the earliest unfinished pair never waits for a later one.
struct alignas(16) Arrival {
  i32 index;
  i32 source;
  i32 token;
  i32 term;  // its number among the source's terms
};

// One row in use in the padded layout, and the term that it goes back to. They are listed in the rows' order.
struct alignas(16) Origin {
  i32 row;
  i32 source;
  i32 term;
};

// One top-k slot of an arrival. `place` is a local expert in the rank layout, else a row; or -1.
struct alignas(8) Slot {
  i32 place;
  float weight;
};

// The rows that pad one expert's group.
struct Gap {
  i32 begin;
  i32 end;
};

// Which tokens of a tile go to one rank, and the number of the first of them.
struct alignas(8) TileMask {
  u32 tokens;
  i32 first;

  [[nodiscard]] FERRY_HD i32 index_of(i32 lane) const { return first + count_bits_below(tokens, lane); }
};

// Hands out consecutive pieces of one allocation.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* base) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(i64 count) {
    const i64 offset = bytes_;
    bytes_ += round_up<i64>(count * i64{sizeof(T)}, 16);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  [[nodiscard]] i64 words() const { return max<i64>(bytes_ / 4, 4); }

 private:
  std::byte* base_;
  i64 bytes_ = 0;
};

// The tables inside a `Route`. Before its tensors exist, this still tells their sizes.
struct RouteTables {
  Layout layout = Layout::kExpert;
  i32 tokens = 0;
  i32 topk = 0;
  i32 local_experts = 0;
  i32 rows = 0;
  i32 group_rows = 0;
  i32 slot_bits = 0;  // enough to number a token's top-k slots
  i32 tiles = 0;
  i32 segments = 0;
  i32 segment_tiles = 0;
  bool by_slot = false;  // a token has a term for each top-k slot, and not for each rank
  bool by_ranks = false;
  bool portable = false;
  bool checked = false;  // a check of the route is queued just before the step

  // In `Route::sent`.
  RouteHead* head = nullptr;
  Gap* gaps = nullptr;        // [local experts]
  i32* term_begin = nullptr;  // [tokens + 1]
  Term* terms = nullptr;
  float* weights = nullptr;  // [tokens, topk], padded layout

  // Also there: the count step's notes. Places and firsts count from the start of their segment.
  Seat* seats = nullptr;              // [tokens, topk]
  i32* places = nullptr;              // [tokens, topk], expert layout
  TileMask* shares = nullptr;         // [tiles, ranks]
  i32* segment_histograms = nullptr;  // [segments, experts + ranks]: what earlier segments hold

  // In `Route::received`.
  Arrival* arrivals = nullptr;
  Slot* slots = nullptr;  // [arrivals, topk], not in the rank layout
  Origin* origins = nullptr;

  i64 sent_words = 0;
  i64 received_words = 0;

  static RouteTables of(const Route& route, i32 ranks) {
    // The source layout has a row for each token too, and keeps a part of the rank layout's tables.
    const Layout layout = route.layout == Layout::kSource ? Layout::kRank : route.layout;
    RouteTables tables{layout,     route.tokens,     route.topk,          route.local_experts,
                       route.rows, route.group_rows, bits_for(route.topk)};
    tables.by_slot = tables.padded();
    tables.by_ranks = route.by_ranks;
    tables.portable = route.portable;
    tables.tiles = ceil_div(route.tokens, kTileTokens);
    tables.segment_tiles = max(1, ceil_div(tables.tiles, kMaxSegments));
    tables.segments = ceil_div(tables.tiles, tables.segment_tiles);
    const i64 tokens = route.tokens;
    const i64 slots_kept = tables.by_expert() ? route.topk : 0;

    BumpAllocator sent(route.sent.data);
    tables.head = sent.take<RouteHead>(1);
    tables.gaps = sent.take<Gap>(route.local_experts);
    tables.term_begin = sent.take<i32>(tokens + 1);
    tables.terms = sent.take<Term>(tokens * tables.terms_per_token(ranks));
    tables.weights = sent.take<float>(tables.padded() ? tokens * route.topk : 0);
    tables.seats = sent.take<Seat>(tokens * route.topk);
    tables.places = sent.take<i32>(tokens * slots_kept);
    tables.shares = sent.take<TileMask>(i64{tables.tiles} * ranks);
    tables.segment_histograms = sent.take<i32>(i64{tables.segments} * (route.num_experts + ranks));
    tables.sent_words = sent.words();

    BumpAllocator received(route.received.data);
    tables.arrivals = received.take<Arrival>(route.max_arrivals);
    tables.slots = received.take<Slot>(route.max_arrivals * slots_kept);
    tables.origins =
        received.take<Origin>(tables.padded() ? min<i64>(route.rows, route.max_arrivals * slots_kept) : 0);
    tables.received_words = received.words();
    return tables;
  }

  [[nodiscard]] FERRY_HD bool by_expert() const { return layout != Layout::kRank; }
  [[nodiscard]] FERRY_HD bool padded() const { return layout == Layout::kPadded; }
  [[nodiscard]] FERRY_HD i32 terms_per_token(i32 ranks) const {
    return by_slot ? topk : min(by_ranks ? kMaxTopk : topk, ranks);
  }
  [[nodiscard]] FERRY_HD bool sums_on_each_rank() const { return by_expert() && !by_slot; }
  [[nodiscard]] FERRY_HD i32 first_term(i32 token) const {
    return by_slot ? token * topk : term_begin[token];
  }

  // The expert layout's table has its terms by rank, so those by slot come from the seats, with no index.
  [[nodiscard]] FERRY_HD Term term(i32 number) const {
    return by_slot && !padded() ? Term{seats[number].rank, 0} : terms[number];
  }
  [[nodiscard]] FERRY_HD i64 slot_at(i32 row, i32 slot) const { return i64{row} * topk + slot; }

  [[nodiscard]] FERRY_HD i32 tokens_in(i32 tile) const {
    return min(kTileTokens, tokens - tile * kTileTokens);
  }
};

}  // namespace ferry
