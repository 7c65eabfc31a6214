#pragma once

#include "core/base.h"
#include "protocol/opcodes.h"

namespace ferry {

// What all ranks must agree on. Only the operation knows what its arguments mean.
struct alignas(8) Signature {
  Opcode opcode = Opcode::kRefusal;
  u32 arguments[13] = {};

  // `Fields` starts with the opcode, and is declared `may_alias`.
  template <class Fields>
  [[nodiscard]] FERRY_HD Fields& as() {
    static_assert(sizeof(Fields) == sizeof(Signature));
    return *reinterpret_cast<Fields*>(this);
  }
  template <class Fields>
  [[nodiscard]] FERRY_HD const Fields& as() const {
    static_assert(sizeof(Fields) == sizeof(Signature));
    return *reinterpret_cast<const Fields*>(this);
  }

  [[nodiscard]] FERRY_HD bool matches(const Signature& other) const {
    struct Words {
      u64 at[sizeof(Signature) / sizeof(u64)];
    };
    const auto own = ferry::bit_cast<Words>(*this);
    const auto theirs = ferry::bit_cast<Words>(other);
    // No branches, so that a GPU loads all the fields at once.
    u64 differences = 0;
    for (std::size_t word = 0; word < sizeof(Words) / sizeof(u64); ++word)
      differences |= own.at[word] ^ theirs.at[word];
    return differences == 0;
  }
};
static_assert(sizeof(Signature) == 56, "`matches` would compare any padding too");

// Why a rank cannot take part in a step.
enum class Fault : i32 {
  kNone,
  kRefused,   // `fault_place` is the number of the reason on the rank's control block
  kBadInput,  // `fault_value` is the value, and `fault_place` its row
  // With these, the tables that say where rows go may hold anything.
  kFailedPlan,  // the step that made them failed, or was in an earlier generation
  kEditedPlan,  // the caller has changed them
  kBadRow,      // they name a row that does not exist
};

// A tensor in the arena, which peers may reach during this step. Offsets are from the window.
struct Exposure {
  i64 rows_offset = -1;
  i64 row_stride = 0;
  i64 group_stride = 0;
  i64 scales_offset = 0;
  i64 scale_row_stride = 0;
  i64 scale_group_stride = 0;
  i32 scale_column_stride = 0;
  i32 group_rows = 0;
  i32 scale_group_rows = 0;

  [[nodiscard]] FERRY_HD bool exposed() const { return rows_offset >= 0; }
};

// What a rank tells every peer at the start of a step.
struct alignas(16) Header {
  Signature signature;
  Fault fault = Fault::kNone;
  i32 panel_items = 0;  // items that pass through the rank's ring for each panel, or rows in the slots
  i32 capacity = kMaxRows;
  i32 fault_place = 0;
  i64 fault_value = 0;
  Exposure exposure;
  i32 piece_columns = 0;  // the width of the pieces that the rank writes into slots; 0 if it uses the rings
  u16 masked = 0;         // 1 in the header that stands in for a masked rank, at every step
  u16 sends_side = 0;     // 1 in a combine whose terms from this rank have side values
  u64 step = 0;           // the signal: written last, with release

  [[nodiscard]] FERRY_HD bool has_usable_plan() const { return fault < Fault::kFailedPlan; }
  [[nodiscard]] FERRY_HD bool in_slots() const { return piece_columns != 0; }

  [[nodiscard]] FERRY_HD bool agrees_with(const Header& own) const {
    return signature.matches(own.signature) && fault == Fault::kNone;
  }
};
static_assert(sizeof(Header) == 160 && offsetof(Header, step) == 152);

}  // namespace ferry
