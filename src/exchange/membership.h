#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "exchange/boards.h"
#include "exchange/card.h"
#include "exchange/seats.h"
#include "group/ticket.h"
#include "network/span.h"
#include "window/arena.h"

namespace ferry {

// What a rank holds of one member. Of itself, it holds only the board. Of one on another node, it holds no
// window, and a copy of the board.
struct Peer {
  std::shared_ptr<std::byte> window;
  std::shared_ptr<Board> board;
  Descriptor board_handle;  // kept open, because that is how `ferry status` finds boards
  Socket link;

  // The caller ends by writing the board's format.
  static Peer with_board(Mapping mapping, int rank, int ranks, const std::string& host, i32 pid,
                         Device device);
};

// A set of members, with windows that no earlier member can reach. Masking or admitting a rank starts one.
struct Generation {
  u64 number = 0;
  u64 origin = 0;    // its steps are numbered from the next
  u64 placings = 0;  // changes of placement so far
  Ticket ticket;
  std::vector<int> members;
  std::vector<Peer> peers;  // by rank
  Mapping window;           // this rank's, not yet at its lasting address
  Topology topology;
  std::string why_apart;
  bool on_fabric = false;          // all map one another's windows, and the span carries no rows
  std::unique_ptr<Span> span;      // null on one node
  std::shared_ptr<Lobby> door;     // null if the exchange has never spanned nodes
  std::vector<std::string> doors;  // by rank
  std::vector<int> awaited;        // ranks that all members go on to wait for, the newcomers too
  bool calls_differed = false;     // some members had gone past a call that others had not
};

// What a rank holds while it takes part in an exchange. `self` stays the same from the first generation on,
// because CUDA graphs capture it.
struct Membership {
  Self self;
  Patience patience{};
  SeatPlan seats;
  Card settings;      // what all members must agree on
  Position position;  // as of the last `take_back`
  Ticket ticket;
  Mapping window;
  i64 window_bytes = 0;
  std::shared_ptr<Arena> arena;
  std::vector<int> members;
  std::vector<Peer> peers;      // by rank; of a masked rank, only its last board is kept
  u64 admission = 0;            // see `Progress`
  u64 calls = 0;                // in this generation, less any that a halt has ended
  std::vector<int> awaited;     // see `Generation`
  bool calls_differed = false;  // likewise
  std::string node;             // what FERRY_NODE was
  Topology topology;
  std::string why_apart;
  bool on_fabric = false;
  std::unique_ptr<Span> span;
  std::shared_ptr<Lobby> door;
  std::vector<std::string> doors;
  std::unique_ptr<Backend> backend;  // last, so that it goes before the memory that it uses

  // Checks the options and takes what this rank needs by itself. Returns the window for its first generation.
  Mapping open(int rank, int ranks, const ExchangeOptions& options);

  // Writes all that steps expect in a generation's window, and carries the counters and the arena over.
  void furnish(const Generation& next) const;

  [[nodiscard]] u64 admission_in(const Generation& next) const;

  // No step may be queued, and no watchdog running.
  void enter(Generation next);

  // No step may be queued.
  void take_proposed_seats();

  [[nodiscard]] Board& board(int rank) const { return *peers[rank].board; }
  [[nodiscard]] Board& own_board() const { return board(self.rank); }
  [[nodiscard]] Boards boards() const;
  [[nodiscard]] bool is_member(int rank) const { return std::ranges::binary_search(members, rank); }

  // On a GPU this outlasts the masking of every remote rank, so that graphs can serve their replacements.
  [[nodiscard]] bool runs_across_nodes() const {
    return !on_fabric && (span || (door && !backend->runs_on_host()));
  }

  // Makes the members' watchdogs look at the boards.
  void nudge() const;

  // Copies a reason for a refusal from this rank's board to the other nodes, ahead of the step that names it.
  void send_reason(i32 number) const;

  // Waits until what this rank has sent over the network has arrived, at the peers that can still want it.
  void await_delivery(const InterruptCheck& interrupt_check) const;
};

}  // namespace ferry
