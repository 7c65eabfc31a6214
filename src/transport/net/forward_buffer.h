#pragma once

#include "protocol/window_layout.h"

// A forwarding buffer stands in, on one node, for the ring of a home on another. It lies with the home's
// gateway, and all the node's ranks map it.
namespace ferry {

// What a home asks of its gateway: invite `rank` to this item's slot. In a combine the gateway then sends
// home the sum of each run of forward requests, in the slot of the last.
struct ForwardRequest {
  static constexpr i32 kEnd = -1;  // as the rank: the step has no more forward requests

  i32 item = 0;
  i32 rank = kEnd;
  bool ends_run = true;
  bool copies_side = false;  // side values are not summed, and this term gives `side_columns`
  u32 side_columns = 0;

  // Takes this term's `value` into a run's side values, which start at 0.
  FERRY_HD void merge_side(i32 column, float value, float& merged) const {
    if (!copies_side) {
      merged += value;
    } else if (has_bit(side_columns, column)) {
      merged = value;
    }
  }
};

struct ForwardBufferHead {
  alignas(128) u64 forward_requests_come;  // written by the gateway's progress thread
  alignas(128) u64 forward_requests_done;  // and this as it runs them
  alignas(128) u64 invited[kMaxSlots];     // takes the place of the `invite` of each of the node's ranks
  alignas(128) u64 written[kMaxSlots];     // and in a combine, of the home's `reply`
};

struct ForwardBufferLayout {
  i64 forward_requests = 0;
  i64 ring_bytes = 0;

  // An item has at most one forward request for each of the node's ranks, and holds its slot until the first
  // is done.
  static ForwardBufferLayout of(i64 node_ranks, i64 ring_bytes) {
    return {(kMaxSlots + 1) * node_ranks + 1, ring_bytes};
  }

  [[nodiscard]] i64 ring() const {
    return round_up<i64>(i64{sizeof(ForwardBufferHead)} + forward_requests * i64{sizeof(ForwardRequest)},
                         4096);
  }
  [[nodiscard]] i64 bytes() const { return round_up<i64>(ring() + ring_bytes, 4096); }
};

struct ForwardBuffer {
  std::byte* base = nullptr;
  ForwardBufferLayout layout;

  [[nodiscard]] ForwardBufferHead& head() const { return *reinterpret_cast<ForwardBufferHead*>(base); }
  [[nodiscard]] ForwardRequest& forward_request(u64 number) const {
    return reinterpret_cast<ForwardRequest*>(base +
                                             sizeof(ForwardBufferHead))[number % layout.forward_requests];
  }
  [[nodiscard]] std::byte* ring() const { return base + layout.ring(); }
};

}  // namespace ferry
