#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "group/socket.h"

namespace ferry {

// What a rank holds once it has joined its peers.
struct Membership {
  Self self;
  Patience patience{};
  std::unique_ptr<PlacementTable> placement;
  i64 window_bytes = 0;

  // Indexed by rank. A rank has no link to itself.
  std::vector<std::shared_ptr<std::byte>> windows;
  std::vector<std::shared_ptr<Board>> boards;
  std::vector<Socket> links;

  std::unique_ptr<Backend> backend;  // last, so that it goes before the memory that it uses
};

// Collective. Checks the options, creates this rank's window and maps every peer's. If that fails on any
// rank, it throws on all.
Membership join(const Group& group, const ExchangeOptions& options, const InterruptCheck& while_waiting);

}  // namespace ferry
