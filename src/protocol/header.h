#pragma once

#include "core/base.h"
#include "ferry/route.h"

namespace ferry {

// A call is one or more steps. Every rank numbers its steps from 1, and step n of one meets step n of all.
enum class StepKind : i32 {
  kRefusal,
  kCount,
  kIndex,
  kDispatch,
  kCombine,
  kBarrier,
  kAdmission,
  kPlacement,
  kShrink,  // no step: what a control block names while a rank waits in a `ShrinkStep`
};

// What a combine in the expert layout may leave out.
inline constexpr u8 kLeavesOutWeights = 1;
inline constexpr u8 kLeavesOutRankSums = 2;

inline constexpr i32 kHooked = 1;
inline constexpr i32 kGradientsShift = 1;

// What all ranks must agree on.
struct Signature {
  StepKind kind = StepKind::kRefusal;
  Layout layout = Layout::kExpert;
  DType dtype = DType::kFloat32;
  i32 hidden = 0;
  DType scale_dtype = DType::kFloat32;
  i32 scale_words = 0;
  i32 experts = 0;
  i32 align = 0;
  i32 group_rows = 0;
  u8 topk = 0;
  u8 leaves_out = 0;          // a dispatch drops the rows that overflow; a combine, see `kLeavesOut...`
  u8 flags = 0;               // `kHooked`, and the call's `Gradients` from bit `kGradientsShift` on
  u8 scale_group = 0;         // the values for each scale, where the width of the scales does not tell
  float global_scale = 1.0F;  // it does not travel, so a receiver decodes every row with its own
  u32 route_exchange = 0;     // the tag of the exchange that planned the route in use
  u64 route = 0;              // the step that planned it; or the checksum of a new placement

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
  kRefused,  // `fault_place` is the number of the reason on the rank's control block
  kBadId,    // `fault_value` is the id and `fault_place` its token
  // With these the route's tables may hold anything.
  kFailedRoute,  // the route's own dispatch failed, or was in an earlier generation
  kEditedRoute,  // a check of the route has failed; see route_checks.h
  kBadRow,       // the caller's table of the route's rows names one that does not exist
};

// An expert-side tensor in the arena, which peers may reach during this step. Offsets are from the window.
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
  i32 panel_items = 0;  // items that pass through the rank's ring for each panel, or tokens in the slots
  i32 capacity = kMaxRows;
  i32 fault_place = 0;
  i64 fault_value = 0;
  Exposure exposure;
  i32 piece_columns = 0;  // the width of the pieces that the rank writes into slots; 0 if it uses the rings
  u16 masked = 0;         // 1 in the header that stands in for a masked rank, at every step
  u16 sends_side = 0;     // 1 in a combine whose terms from this rank have side values
  u64 step = 0;           // the signal: written last, with release

  [[nodiscard]] FERRY_HD bool has_usable_route() const { return fault < Fault::kFailedRoute; }
  [[nodiscard]] FERRY_HD bool in_slots() const { return piece_columns != 0; }

  [[nodiscard]] FERRY_HD bool agrees_with(const Header& own) const {
    return signature.matches(own.signature) && fault == Fault::kNone;
  }
};
static_assert(sizeof(Header) == 160 && offsetof(Header, step) == 152);

}  // namespace ferry
