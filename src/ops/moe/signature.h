#pragma once

#include "ferry/route.h"
#include "protocol/header.h"
#include "transport/net/proxy_fifo.h"

namespace ferry {

// What a combine in the expert layout may leave out.
inline constexpr u8 kLeavesOutWeights = 1;
inline constexpr u8 kLeavesOutRankSums = 2;

inline constexpr i32 kHooked = 1;
inline constexpr i32 kPlaced = 2;  // the route follows the exchange's placement
inline constexpr i32 kGradientsShift = 2;

// What all ranks must agree on in an MoE step.
struct __attribute__((may_alias)) MoeSignature {
  Opcode opcode = Opcode::kRefusal;
  Layout layout = Layout::kExpert;
  DType dtype = DType::kFloat32;
  i32 hidden = 0;
  DType scale_dtype = DType::kFloat32;
  i32 scale_words = 0;
  i32 experts = 0;
  i32 align = 0;
  i32 group_rows = 0;
  u8 topk = 0;
  u8 leaves_out = 0;   // a dispatch drops the rows that overflow; a combine, see `kLeavesOut...`
  u8 flags = 0;        // `kHooked`, `kPlaced`, and the call's `Gradients` from bit `kGradientsShift` on
  u8 scale_group = 0;  // the values for each scale, where the width of the scales does not tell
  float global_scale = 1.0F;  // it does not travel, so a receiver decodes every row with its own
  u32 route_exchange = 0;     // the tag of the exchange that planned the route in use
  u64 route = 0;              // the step that planned it; or the checksum of a new placement

  [[nodiscard]] Signature opaque() const { return ferry::bit_cast<Signature>(*this); }
};

FERRY_HD MoeSignature& moe_signature(Header& header) { return header.signature.as<MoeSignature>(); }
FERRY_HD const MoeSignature& moe_signature(const Header& header) {
  return header.signature.as<MoeSignature>();
}

FERRY_HD NodeSums node_sums_of(const Header& header) {
  const MoeSignature& signature = moe_signature(header);
  return {signature.opcode == Opcode::kCombine, signature.dtype, signature.scale_words};
}

}  // namespace ferry
