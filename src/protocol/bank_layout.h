#pragma once

#include "protocol/sequence.h"

// The slots: room for whole messages, which peers fill without asking first.
namespace ferry {

// A row crosses in pieces that start on multiples of this many bytes. Each such place has a flag, which is a
// word of its own. On an H100, a ready mark in the payload, which the reader must reset, gains under 1
// microsecond at 1 token and nothing at 16, and loses 67 at 128.
inline constexpr i32 kFlagSpacing = 512;

// Sizes within a bank, which depend on no call's shape. A bank holds rows, then the owner's scratch, then a
// block of metadata from each source.
struct BankLayout {
  i32 max_rows = 0;      // from one source
  i64 sections[3] = {};  // where the later parts of a metadata block start. The first is 0 from a masked rank
  i64 metadata_bytes = 0;
  i64 source_bytes = 0;  // of the rows from one source
  i64 row_bytes = 0;     // of all rows
  i64 scratch = 0;       // offsets within the bank
  i64 metadata = 0;
  i64 bank_bytes = 0;

  // `row_bytes` is a multiple of `kFlagSpacing`.
  static BankLayout of(i64 ranks, i64 row_bytes, i64 scratch_bytes = 0, i64 metadata_bytes = 0) {
    const i64 metadata = row_bytes + scratch_bytes;
    return {.metadata_bytes = metadata_bytes,
            .source_bytes = row_bytes / ranks / kFlagSpacing * kFlagSpacing,
            .row_bytes = row_bytes,
            .scratch = row_bytes,
            .metadata = metadata,
            .bank_bytes = round_up<i64>(metadata + ranks * metadata_bytes, kFlagSpacing)};
  }

  [[nodiscard]] FERRY_HD i64 flags_in_bank() const { return row_bytes / kFlagSpacing; }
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
  FERRY_HD Bank(std::byte* base, u64* flags, const BankLayout& layout)
      : base_(base), flags_(flags), layout_(layout) {}

  // A step either gives each source its own part of the rows, or numbers them all.
  [[nodiscard]] FERRY_HD RowSlot row_from(i32 source, i32 number, i32 slot_bytes) const {
    return at(source * layout_.source_bytes + i64{number} * slot_bytes);
  }
  [[nodiscard]] FERRY_HD RowSlot row(i32 number, i32 slot_bytes) const {
    return at(i64{number} * slot_bytes);
  }

  // A sender that passed wider rows than the receiver did finds that out only later.
  [[nodiscard]] FERRY_HD bool holds_row(i32 number, i32 slot_bytes) const {
    return (i64{number} + 1) * slot_bytes <= layout_.row_bytes;
  }

  [[nodiscard]] FERRY_HD std::byte* scratch() const { return base_ + layout_.scratch; }
  [[nodiscard]] FERRY_HD std::byte* metadata(i32 source) const {
    return base_ + layout_.metadata + source * layout_.metadata_bytes;
  }
  [[nodiscard]] FERRY_HD const BankLayout& layout() const { return layout_; }

 private:
  [[nodiscard]] FERRY_HD RowSlot at(i64 offset) const {
    return {base_ + offset, flags_ + static_cast<u64>(offset) / kFlagSpacing};
  }

  std::byte* base_;
  u64* flags_;
  const BankLayout& layout_;
};

}  // namespace ferry
