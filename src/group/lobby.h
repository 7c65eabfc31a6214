#pragma once

#include "group/socket.h"

namespace ferry {

// Where a job's ranks call. A connection counts only once it has given the job's token, and any other is
// dropped and holds up nothing.
class Lobby {
 public:
  struct Caller {
    int rank;
    Socket socket;
  };

  Lobby(const std::string& address, std::string token)
      : listener_(Socket::listen(address)), token_(std::move(token)) {}

  // Empty if no process of this user listens at `address`.
  static Socket call(const std::string& address, const std::string& token, int rank);

  // Those that have said who they are. Waits for one slice at most.
  std::vector<Caller> callers();

  // Puts callers in `sockets`, by rank, until none is `missing`. Calls `tick` with those that still are.
  void fill(std::vector<Socket>& sockets, std::vector<int> missing,
            FunctionRef<void(const std::vector<int>&)> tick);

 private:
  [[nodiscard]] std::optional<int> rank_of(const Socket& socket) const;

  Socket listener_;
  std::string token_;
  std::vector<Socket> unnamed_;
};

}  // namespace ferry
