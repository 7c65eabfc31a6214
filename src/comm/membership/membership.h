#pragma once

#include <memory>
#include <vector>

#include "bootstrap/peer_info.h"
#include "bootstrap/ticket.h"
#include "comm/health/control_blocks.h"
#include "comm/operation.h"
#include "memory/arena.h"
#include "transport/net/context.h"

namespace ferry {

// See `ExchangeOptions` for what each means.
struct CommOptions {
  Device device;
  std::optional<i64> ring_bytes;
  i64 arena_bytes = 0;
  std::optional<i64> num_sms;
  std::optional<double> timeout_seconds;
  InterruptCheck interrupt_check;
  std::string refusal;
  bool auto_mask = false;
  bool shrink = false;
  std::optional<i64> max_ranks;
  bool across_nodes = false;
};

// What a rank holds of one member. Of itself, it holds only the control block. Of one on another node, it
// holds no window, and a copy of the control block.
struct Peer {
  std::shared_ptr<std::byte> window;
  std::shared_ptr<ControlBlock> control_block;
  Descriptor control_block_handle;  // kept open, because that is how `ferry status` finds control blocks
  Socket link;

  static Peer with_control_block(int rank, int ranks, const std::string& host, i32 pid, Device device,
                                 bool is_copy);
};

// A set of members, with windows that no earlier member can reach. Masking or admitting a rank starts one,
// and so do sleeping and waking.
struct Generation {
  u64 number = 0;
  u64 origin = 0;         // its steps are numbered from the next
  u64 admission = 0;      // see `Progress`
  u64 state_version = 0;  // see `SharedState`
  u64 calls = 0;          // less any that a halt has ended
  Ticket ticket;
  std::vector<int> members;
  Mapping window;           // this rank's, which `enter` moves to the lasting address
  std::vector<Peer> peers;  // by rank; of a masked rank, only its last control block is kept
  Topology topology;
  std::string why_apart;
  bool on_fabric = false;           // all map one another's windows, and the network carries no rows
  std::unique_ptr<NetContext> net;  // null on one node
  std::shared_ptr<Listener> rejoin_listener;  // null if the exchange has never spanned nodes, nor expects to
  std::vector<std::string> rejoin_addresses;  // by rank
  std::vector<int> awaited;                   // ranks that all members go on to wait for, the newcomers too
  bool calls_differed = false;                // some members had gone past a call that others had not
  bool is_asleep = false;                     // its windows hold only their heads, and its steps are skipped
  Mapping saved_arena;                        // the part in use, in host memory, while a GPU's rank is asleep

  [[nodiscard]] bool is_member(int rank) const { return std::ranges::binary_search(members, rank); }
};

// What a rank holds while it takes part in an exchange: its present generation, and what outlasts that.
// `comm` stays the same from the first generation on, because CUDA graphs capture it.
struct Membership : Generation {
  DeviceComm comm;
  Timeouts timeouts{};
  Operation* operation = nullptr;
  Fields settings;    // what all members must agree on
  Position position;  // as of the last `take_back`
  i64 window_bytes = 0;
  std::shared_ptr<Arena> arena;
  bool expects_other_nodes = false;  // takes calls from other hosts even while all members are on one
  std::string node;                  // what FERRY_NODE was
  std::unique_ptr<Backend> backend;  // last, so that it goes before the memory that it uses

  // Checks the options and takes what this rank needs by itself. Returns the window for its first generation.
  // `ranks` counts those for which there is only room, and `group_size` does not.
  Mapping open(int rank, int ranks, int group_size, const CommOptions& options);

  // Writes all that steps expect in a generation's window, and carries the counters and the arena over.
  void init_window(const Generation& next) const;

  [[nodiscard]] std::byte* arena_in(const Generation& generation) const;

  // No step may be queued, and no watchdog running.
  void enter(Generation next);

  [[nodiscard]] ControlBlock& control_block(int rank) const { return *peers[rank].control_block; }
  [[nodiscard]] ControlBlock& own_control_block() const { return control_block(comm.rank); }
  [[nodiscard]] ControlBlocks control_blocks() const;

  // On a GPU this outlasts the masking of every remote rank, so that graphs can serve their replacements.
  [[nodiscard]] bool runs_across_nodes() const {
    return !on_fabric && (net || (rejoin_listener && !backend->runs_on_host()));
  }

  // Makes the members' watchdogs look at the control blocks.
  void notify_peers() const;

  // Copies a reason for a refusal from this rank's control block to the other nodes, ahead of the step that
  // names it.
  void send_reason(i32 number) const;

  // Waits until what this rank has sent over the network has arrived, at the peers that can still want it.
  void await_delivery(const InterruptCheck& interrupt_check) const;
};

}  // namespace ferry
