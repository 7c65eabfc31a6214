#pragma once

#include "group/socket.h"

namespace ferry {

// What the ranks of one exchange need to find one another without the group that made it.
struct Ticket {
  int size = 0;
  std::string name;   // public: it is part of the sockets' addresses
  std::string token;  // secret

  static Ticket random(int size);

  // Throws `InvalidValue`.
  static Ticket parse(const std::string& written);

  [[nodiscard]] std::string written() const;
  [[nodiscard]] std::string address(const std::string& place) const {
    return text("ferry-", name, "-", place);
  }

  // A link to the process that is waiting to replace `rank`; empty if none is. `caller` is the caller's rank.
  // Throws `PeerTimeout` if one is there and stays silent.
  [[nodiscard]] Socket call_replacement(int rank, int caller) const;
};

// Hexadecimal digits.
std::string random_digits(int count);

}  // namespace ferry
