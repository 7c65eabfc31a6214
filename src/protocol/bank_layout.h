#pragma once

#include "ops/moe/plan/route_tables.h"
#include "protocol/sequence.h"

// The slots: room for whole messages, which peers fill without asking first.
namespace ferry {

// A histogram has one column for each seat (rows bound there), then one for each rank (tokens bound there).
inline constexpr int kMaxHistogramColumns = kMaxExperts + kMaxRanks;

// A row crosses in pieces that start on multiples of this many bytes. Each such place has a flag.
inline constexpr i32 kFlagSpacing = 512;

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
};

// Sizes within a bank. They depend on the exchange's settings and on no call's shape.
struct SlotLayout {
  i32 max_tokens = 0;
  i64 shares = 0;  // offsets within a metadata block
  i64 entries = 0;
  i64 choices = 0;
  i64 metadata_bytes = 0;
  i64 source_bytes = 0;  // of rows from one source, in a dispatch
  i64 row_bytes = 0;     // of all rows
  i64 picks = 0;         // offsets within the bank, whose rows come first
  i64 metadata_blocks = 0;
  i64 bank_bytes = 0;

  // Holds FP32 rows: `max_tokens` from every rank, or one for each of their top-k slots.
  static SlotLayout of(i64 ranks, i64 max_tokens, i64 hidden, i64 topk) {
    SlotLayout layout{static_cast<i32>(max_tokens)};
    layout.shares = round_up<i64>(kMaxHistogramColumns * sizeof(i32), 128);
    layout.entries = layout.shares + round_up<i64>(max_tokens * i64{sizeof(TileMask)}, 128);
    layout.choices = layout.entries + max_tokens * i64{sizeof(TokenMeta)};
    layout.metadata_bytes =
        round_up<i64>(layout.choices + max_tokens * kMaxTopk * i64{sizeof(TopkMeta)}, 128);
    layout.row_bytes = max_tokens * max(ranks, topk) * round_up<i64>(4 * hidden, kFlagSpacing);
    layout.source_bytes = layout.row_bytes / ranks / kFlagSpacing * kFlagSpacing;
    layout.picks = layout.row_bytes;
    layout.metadata_blocks = layout.picks + max_tokens * kMaxTopk * i64{sizeof(SentTopk)};
    layout.bank_bytes = round_up<i64>(layout.metadata_blocks + ranks * layout.metadata_bytes, kFlagSpacing);
    return layout;
  }

  [[nodiscard]] FERRY_HD i64 flags_in_bank() const { return row_bytes / kFlagSpacing; }

  [[nodiscard]] FERRY_HD MetadataBlock metadata_at(std::byte* start) const {
    return {reinterpret_cast<i32*>(start), reinterpret_cast<TileMask*>(start + shares),
            reinterpret_cast<TokenMeta*>(start + entries), reinterpret_cast<TopkMeta*>(start + choices)};
  }
};

// One row's place in a bank.
struct RowSlot {
  std::byte* data;
  u64* flags;

  // Holds the last step that wrote a piece which starts `offset` bytes into the row.
  [[nodiscard]] FERRY_HD u64& flag(i32 offset) const {
    return flags[static_cast<u32>(offset) / kFlagSpacing];
  }
};

class Bank {
 public:
  FERRY_HD Bank(std::byte* base, u64* flags, const SlotLayout& layout)
      : base_(base), flags_(flags), layout_(layout) {}

  // A dispatch's rows go by token number, so that they need not wait for the planner.
  [[nodiscard]] FERRY_HD RowSlot token(i32 source, i32 token, i32 slot_bytes) const {
    return at(source * layout_.source_bytes + i64{token} * slot_bytes);
  }

  [[nodiscard]] FERRY_HD RowSlot term(i32 term, i32 slot_bytes) const { return at(i64{term} * slot_bytes); }

  // A sender that passed wider rows than the home did finds that out only later.
  [[nodiscard]] FERRY_HD bool holds_term(i32 term, i32 slot_bytes) const {
    return (i64{term} + 1) * slot_bytes <= layout_.row_bytes;
  }

  [[nodiscard]] FERRY_HD SentTopk* picks() const {
    return reinterpret_cast<SentTopk*>(base_ + layout_.picks);
  }

  [[nodiscard]] FERRY_HD MetadataBlock metadata(i32 source) const {
    return layout_.metadata_at(base_ + layout_.metadata_blocks + source * layout_.metadata_bytes);
  }

 private:
  [[nodiscard]] FERRY_HD RowSlot at(i64 offset) const {
    return {base_ + offset, flags_ + static_cast<u64>(offset) / kFlagSpacing};
  }

  std::byte* base_;
  u64* flags_;
  const SlotLayout& layout_;
};

}  // namespace ferry
