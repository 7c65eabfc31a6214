#pragma once

#include "ops/moe/plan/route_tables.h"
#include "ops/moe/signature.h"
#include "ops/moe/state.h"

// The routing that travels beside the rows in the slots.
namespace ferry {

// One token bound for a rank. A source lists them in token order.
struct alignas(16) TokenMeta {
  i32 token;
  i32 term;   // in the padded layout, that of its first top-k slot
  u32 slots;  // the top-k slots whose experts are on the rank
};

// One of those slots.
struct TopkMeta {
  i32 seat;
  i32 place;  // among the source's rows for that seat
  float weight;
};

// A top-k slot, as its home remembers it until the histograms are in.
struct alignas(16) SentTopk {
  Seat seat;
  i32 place;
  i32 entry;
  i32 term;  // -1 unless this is the token's first slot on the rank
};

// Metadata blocks count tokens in tiles of 32 top-k slots, where each token has a power of two of them. In a
// tile's share, one of a token's bits is set if it goes to the rank.
struct SlotTile {
  i32 number;
  u32 before_token;  // the bits of the tile's earlier tokens
  u32 up_to_token;   // and of this one too

  FERRY_HD static SlotTile of(i32 token, i32 slot_bits) {
    const u32 first = static_cast<u32>(token) << slot_bits;
    const u32 last = first % 32 + (1U << slot_bits) - 1;
    return {static_cast<i32>(first / 32), (1U << (first % 32)) - 1, (2U << last) - 1};
  }

  // How many of a share's tokens come before this one. That of a lower rank may have the same number.
  [[nodiscard]] FERRY_HD i32 arrivals_before(TileMask share, bool from_lower_rank) const {
    return share.first + count_bits(share.tokens & (from_lower_rank ? up_to_token : before_token));
  }
};

// The routing that one source sends to one rank beside the rows.
struct MetadataBlock {
  i32* histogram;
  TileMask* shares;  // [tiles]
  TokenMeta* entries;
  TopkMeta* choices;  // [entries, topk]

  FERRY_HD static MetadataBlock at(std::byte* start, const BankLayout& layout) {
    return {reinterpret_cast<i32*>(start), reinterpret_cast<TileMask*>(start + layout.sections[0]),
            reinterpret_cast<TokenMeta*>(start + layout.sections[1]),
            reinterpret_cast<TopkMeta*>(start + layout.sections[2])};
  }
  FERRY_HD static MetadataBlock in(const Bank& bank, i32 source) {
    return at(bank.metadata(source), bank.layout());
  }
};

// Calls `visit(to, from, bytes)` for the parts of a metadata block that are in use.
template <class Visit>
FERRY_HD void for_each_part(const MetadataBlock& to, const MetadataBlock& from, const MoeSignature& signature,
                            i32 ranks, i32 tokens, i32 entries, Visit visit) {
  visit(to.histogram, from.histogram, (signature.experts + ranks) * i32{sizeof(i32)});
  visit(to.shares, from.shares, ceil_div(tokens << bits_for(signature.topk), 32) * i32{sizeof(TileMask)});
  visit(to.entries, from.entries, entries * i32{sizeof(TokenMeta)});
  visit(to.choices, from.choices, entries * signature.topk * i32{sizeof(TopkMeta)});
}

FERRY_HD SentTopk* picks_in(const Bank& bank) { return reinterpret_cast<SentTopk*>(bank.scratch()); }

// After the picks, the source layout has its ids in the first bank and its weights in the second.
FERRY_HD i64 picks_bytes(i64 max_tokens) { return max_tokens * kMaxTopk * i64{sizeof(SentTopk)}; }

// Holds FP32 rows: `max_tokens` from every rank, or one for each of their top-k slots. Rows lie by source
// rank and token, not by expert, so the size does not grow with the experts, and a row can leave before the
// plan is made.
inline BankLayout moe_bank_layout(i64 ranks, i64 max_tokens, i64 hidden, i64 topk) {
  const i64 shares = round_up<i64>(kMaxHistogramColumns * sizeof(i32), 128);
  const i64 entries = shares + round_up<i64>(max_tokens * i64{sizeof(TileMask)}, 128);
  const i64 choices = entries + max_tokens * i64{sizeof(TokenMeta)};
  BankLayout layout =
      BankLayout::of(ranks, max_tokens * max(ranks, topk) * round_up<i64>(4 * hidden, kFlagSpacing),
                     picks_bytes(max_tokens) + ranks * max_tokens * kMaxTopk * i64{sizeof(i32)},
                     round_up<i64>(choices + max_tokens * kMaxTopk * i64{sizeof(TopkMeta)}, 128));
  layout.max_rows = static_cast<i32>(max_tokens);
  layout.sections[0] = shares;
  layout.sections[1] = entries;
  layout.sections[2] = choices;
  return layout;
}

}  // namespace ferry
