#pragma once

#include "bootstrap/listener.h"

namespace ferry {

// What the ranks of one exchange need to find one another without the group that made it.
struct Ticket {
  int size = 0;
  std::string name;                           // public: it is part of the sockets' addresses
  std::string token;                          // secret
  std::vector<std::string> rejoin_addresses;  // where the members of an exchange that spans nodes take calls

  static Ticket random(int size);

  // Throws `InvalidValue`.
  static Ticket parse(const std::string& written);

  [[nodiscard]] std::string written() const;

  // With one rejoin listener at most, which is beyond loopback if any is. That is all that joining needs to
  // know of them.
  [[nodiscard]] Ticket abridged() const;

  [[nodiscard]] std::string address(const std::string& place) const {
    return str_cat("ferry-", name, "-", place);
  }

  // A link to the process that is waiting to replace `rank`, on this host or at the caller's
  // `rejoin_listener`; empty if none is. Throws `PeerTimeout` if one is there and stays silent.
  [[nodiscard]] Socket call_replacement(int rank, int caller, Listener* rejoin_listener) const;

  // Tells the replacements at `rejoin_listener` of one that their tickets may lack.
  static void redirect_replacements(Listener& rejoin_listener, const std::string& to);
};

// Hexadecimal digits.
std::string random_digits(int count);

}  // namespace ferry
