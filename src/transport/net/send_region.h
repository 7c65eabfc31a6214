#pragma once

#include <memory>

#include "transport/net/proxy_fifo.h"

// With GPUDirect the NIC reads and writes rows in two regions of a rank's GPU. Signals, headers and plans
// still travel in active messages.
namespace ferry {

enum class Region : u8 {
  kSend,  // the rows of the rank's work batches, and the rings of its forwarding buffers
  kRecv,  // its window, from the ring to the end of the banks
};

inline constexpr int kRegions = 2;

struct SendRegionLayout {
  static constexpr i64 kSpareBytes = 4096;  // at its start, which the transport reads and writes as it likes

  FERRY_HD static i64 send_buffer(u64 work_batch) {
    return kSpareBytes + static_cast<i64>(work_batch % ProxyFifo::kWorkBatches) * WorkBatch::kBytes;
  }

  // Of the forwarding buffer in this place among the rank's. One place past the last, the send region ends.
  static i64 ring(i64 place, i64 ring_bytes) {
    return kSpareBytes + i64{ProxyFifo::kWorkBatches} * WorkBatch::kBytes +
           place * round_up<i64>(ring_bytes, 4096);
  }
};

// What a rank asks UCX to register.
struct DirectMemory {
  struct Part {
    std::shared_ptr<std::byte> memory;
    i64 bytes = 0;
  };

  std::array<Part, kRegions> regions;
  bool on_gpu = true;
  bool may_emulate = false;  // accepts that UCX copies through the host where the NIC cannot reach
};

}  // namespace ferry
