#pragma once

#include "bootstrap/socket.h"

namespace ferry {

// Where a job's ranks call. A connection counts only once it has given the job's token, and any other is
// dropped and holds up nothing. A caller says what it has come for, and is kept until that is asked for.
class Listener {
 public:
  struct Caller {
    int rank;
    Socket socket;
    std::string purpose;

    // A listener with no purposes serves one rendezvous, which must learn that a caller has been lost.
    [[nodiscard]] bool has_left() const { return !purpose.empty() && socket.is_hung_up(); }
  };

  Listener(const std::string& address, std::string token)
      : listener_(Socket::listen(address)), token_(std::move(token)) {}

  // Empty if nothing listens at `address`, or on this host only another user's process.
  static Socket call(const std::string& address, const std::string& token, int rank,
                     const std::string& purpose = {});

  // The same on a socket that is connected already, or empty.
  static Socket greet(Socket socket, const std::string& token, int rank, const std::string& purpose);

  // Those that have said who they are. Waits for one slice at most.
  std::vector<Caller> callers(const std::string& purpose = {});

  // The same, without waiting, and leaving them here.
  std::vector<Caller*> look_at_callers(const std::string& purpose);

  // Puts callers in `sockets`, by rank, until none is `missing`. Calls `tick` with those that still are.
  void fill(std::vector<Socket>& sockets, std::vector<int> missing,
            FunctionRef<void(const std::vector<int>&)> tick, const std::string& purpose = {});

  [[nodiscard]] int fd() const { return listener_.fd(); }

 private:
  // True if anything happened.
  bool let_in(std::chrono::milliseconds timeout);
  void read_greeting(Socket& socket);

  Socket listener_;
  std::string token_;
  std::vector<Socket> unnamed_;
  std::size_t most_unnamed_ = 64;  // silent strays must not use up the descriptors
  std::vector<Caller> named_;
};

}  // namespace ferry
