#pragma once

#include "protocol/window_layout.h"

namespace ferry {

// This rank's place in the communicator, as a step takes it.
struct DeviceComm {
  i32 rank = 0;
  i32 ranks = 1;
  std::byte* base = nullptr;
  WindowLayout layout;
  ControlBlock* control_block = nullptr;  // as the backend addresses it
  u32 tag = 0;                            // random, and the same on all ranks
  bool shrinks = false;                   // see `ExchangeOptions::shrink`

  [[nodiscard]] FERRY_HD Window window() const { return {base, layout}; }
  [[nodiscard]] FERRY_HD Progress& progress() const { return window().head().progress; }
  [[nodiscard]] FERRY_HD Window window_of(i32 peer) const { return {window().head().windows[peer], layout}; }

  // Nothing is written to a masked rank, whose memory may be gone.
  [[nodiscard]] FERRY_HD bool reaches(i32 peer) const { return window().head().windows[peer] != nullptr; }
};

// A refusal, a barrier, or the barrier that opens an admission.
struct BarrierStep {
  DeviceComm comm;
  Header header;

  [[nodiscard]] FERRY_HD bool refuses() const { return header.signature.opcode == Opcode::kRefusal; }
};

}  // namespace ferry
