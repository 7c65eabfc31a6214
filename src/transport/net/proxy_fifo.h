#pragma once

#include "ferry/tensor.h"
#include "protocol/ring.h"
#include "transport/net/active_message.h"

// How a kernel sends to other nodes: it posts work batches in pinned host memory, and the send proxy turns
// them into active messages, in the order of their numbers.
namespace ferry {

// Whether a gateway sums its node's rows before it sends them back.
struct NodeSums {
  bool wanted = false;
  DType dtype = DType::kFloat32;
  i32 side_width = 0;
};

// What a gateway must know about a step through the rings.
struct GatewayArgs {
  u64 step = 0;
  u64 epoch = 0;
  Ring ring;
  bool sums = false;  // the rest is for a combine
  DType dtype = DType::kFloat32;
  RowFormat format;
  i32 side_width = 0;
  i32 summing_warps = 0;  // that wait for a `SumRequest`
  i32 panel_items[kMaxRanks];
  bool sends_side[kMaxRanks];

  FERRY_HD void begin(const StepState& step_state, const NodeSums& node_sums, const Ring& its_ring,
                      const RowFormat& its_format) {
    step = step_state.number;
    epoch = step_state.epoch;
    ring = its_ring;
    sums = node_sums.wanted;
    dtype = node_sums.dtype;
    format = its_format;
    side_width = node_sums.side_width;
  }

  FERRY_HD void note(i32 rank, const Header& header) {
    panel_items[rank] = header.panel_items;
    sends_side[rank] = header.sends_side != 0;
  }
};

// One record for one peer.
struct alignas(16) WorkRequest {
  WireOp kind;
  i32 peer;
  u64 value;
  u64 word;  // a signal's value, a forward request's columns, or where in the proxy FIFO the bytes are
  i32 bytes;
  bool in_send_region;  // in place of the proxy FIFO
};

struct WorkBatch {
  static constexpr i32 kMostRequests = 4 * kMaxRanks;
  static constexpr i32 kHoldsGatewayArgs = -1;  // as `num_requests`

  // An operation checks that whatever it cannot send in pieces fits.
  static constexpr i32 kBytes = 74 << 10;

  u64 posted;  // its number plus 1: written last, with release
  i32 num_requests;
  WorkRequest requests[kMostRequests];
  alignas(128) std::byte content[kBytes];
};
static_assert(sizeof(GatewayArgs) <= WorkBatch::kBytes && kHeaderPayloadBytes <= WorkBatch::kBytes);

// With GPUDirect, the send proxy asks the kernel to sum a run of forward requests and send that home.
struct alignas(128) SumRequest {
  u64 posted;  // its number plus 1: written last, with release
  u64 taken;   // the same, once the kernel has read it
  i32 home;
  i32 count;  // 0 if the warp that takes this has no more to do in the step
  ForwardRequest terms[kMaxTopk];
};

// Staged metadata blocks follow it, one for each bank and rank.
struct ProxyFifo {
  static constexpr u64 kWorkBatches = 256;
  static constexpr u64 kSums = 256;

  alignas(128) u64 taken;         // work batches that the send proxy is done with
  alignas(128) u64 handed_over;   // and whose active messages the endpoint has sent
  alignas(128) u64 gateway_done;  // the last step whose forward requests it has run
  alignas(128) u64 owed;          // work batches up to the end of the last hooked send
  SumRequest sums[kSums];
  WorkBatch work_batches[kWorkBatches];

  static i64 bytes(i64 ranks, const BankLayout& slots) {
    return round_up<i64>(i64{sizeof(ProxyFifo)} + kBanks * ranks * slots.metadata_bytes, 4096);
  }

  [[nodiscard]] FERRY_HD std::byte* start() { return reinterpret_cast<std::byte*>(this); }

  [[nodiscard]] FERRY_HD std::byte* staged_metadata(i32 bank, i32 rank, const BankLayout& slots) {
    return start() + sizeof(ProxyFifo) + (i64{rank} * kBanks + bank) * slots.metadata_bytes;
  }
};

}  // namespace ferry
