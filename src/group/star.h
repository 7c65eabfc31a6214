#pragma once

#include "group/lobby.h"

namespace ferry {

// Some of a group's ranks, each linked to one of them, which relays their blobs and tells them who is late.
class Star {
 public:
  // The centre opens a lobby at the address, unless it has a `standing` one there.
  struct Venue {
    std::string address;
    std::string token;
    std::string purpose;
    Lobby* standing = nullptr;
  };

  // Collective among `ranks`, which are rising. The first is the centre.
  Star(int rank, int size, const std::vector<int>& ranks, const Venue& venue, SetupWait& wait);

  // For a rank that the centre has called.
  Star(int rank, int size, int centre, Socket to_centre);

  // By the centre, for such a rank.
  void add(int rank, Socket socket) { sockets_.at(rank) = std::move(socket); }

  // Has an empty blob for each rank that is not in the star. Once it has thrown, the star is of no more use.
  std::vector<std::string> all_gather(const std::string& blob, SetupWait& wait);

  [[nodiscard]] bool is_centre() const { return rank_ == centre_; }

 private:
  void run(FunctionRef<void()> work);
  std::vector<std::string> gather_and_relay(const std::string& blob, SetupWait& wait);
  std::vector<std::string> send_and_collect(const std::string& blob, SetupWait& wait);
  void tick(const std::vector<int>& missing, SetupWait& wait);
  void tell_all(const std::string& message, const std::vector<int>& except = {}) const;
  [[nodiscard]] Late describe(const std::vector<int>& ranks) const;
  [[nodiscard]] std::string receive(int peer, const SetupWait& wait) const;

  int rank_;
  int centre_;
  std::vector<Socket> sockets_;
  Late late_;
  Clock::time_point last_told_ = Clock::now();
};

}  // namespace ferry
