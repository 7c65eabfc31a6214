#pragma once

#include <memory>
#include <string>
#include <vector>

#include "protocol/control_block.h"

// What the members' control blocks say about who has gone and who holds up whom.
namespace ferry {

inline constexpr const char* kControlBlockName = "ferry-control";
inline constexpr i64 kControlBlockBytes = round_up<i64>(sizeof(ControlBlock), 1 << 16);
inline constexpr i64 kUnknownOffset = i64{1} << 62;

// A watchdog that has not run for this long is in a process that is stopped, or starved.
inline constexpr double kSilentSeconds = 2;

// By rank; null for one that is not a member.
using ControlBlocks = std::vector<const ControlBlock*>;

inline std::shared_ptr<ControlBlock> as_control_block(const std::shared_ptr<std::byte>& memory) {
  return {memory, reinterpret_cast<ControlBlock*>(memory.get())};
}

// Why a rank takes no more steps in its generation.
struct Cause {
  bool timed_out = false;
  std::vector<int> ranks;
  std::string text;
  bool is_second_hand = false;  // a peer has lost ranks that this one still takes for present
};

// Does nothing to a rank that has gone already.
void mark_gone(ControlBlock& control_block, PeerState how);

[[nodiscard]] bool is_present(const ControlBlock& control_block);
[[nodiscard]] bool has_halted(const ControlBlock& control_block, u64 generation);
[[nodiscard]] double silent_seconds(const ControlBlock& control_block);
[[nodiscard]] std::vector<int> blamed_by(const ControlBlock& control_block);

// What became of a rank, by its control block or else by the verdict of a peer that knew of it first.
[[nodiscard]] PeerState state_of(const ControlBlocks& control_blocks, int rank);

// The ranks that keep `step` from ending. One that is itself waiting for another is not among them, unless it
// has been silent for longer than `silence`.
[[nodiscard]] std::vector<int> ranks_holding_up(const ControlBlocks& control_blocks, u64 step,
                                                double silence);

// Changes whenever one of `ranks` ends a step, gets further in one, or goes.
[[nodiscard]] u64 progress_of(const ControlBlocks& control_blocks, const std::vector<int>& ranks);

// The earliest step that a live rank is held up in, if that is before `step`.
[[nodiscard]] u64 earliest_wait(const ControlBlocks& control_blocks, u64 step, double silence);

// The ranks that a new generation is waiting for.
[[nodiscard]] std::vector<int> ranks_not_regrouping(const ControlBlocks& control_blocks);

// For a rank whose step was aborted, or will be. A peer that halted passes on its blame, and gets none.
[[nodiscard]] Cause find_cause(const ControlBlocks& control_blocks, int rank);

// "rank 2 (pid 71 on host; last call: combine, which returned 31 s ago; finished step 9)", for each.
[[nodiscard]] std::string describe(const ControlBlocks& control_blocks, const std::vector<int>& ranks);

}  // namespace ferry
