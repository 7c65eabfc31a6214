#pragma once

#include <map>

#include "exchange/docking.h"
#include "group/tcp.h"

namespace ferry {

using Cards = std::map<int, Card>;

// The stages that joining gains when the members are on several nodes. Each returns what the peers need for
// the next.
class Spanning {
 public:
  // `cards` are those with which the members introduced themselves.
  Spanning(const Membership& member, const Cards& cards, Generation& next);

  // All that is left to do in an exchange that has shrunk to one node, for its replacements' sake.
  Card open_door();
  void note_doors(const Cards& doors);

  void call_lower_ranks(const Cards& doors);
  Card open_port(SetupWait& wait);
  void choose_way_for_rows(const Cards& ports);
  void prepare_steps() const;
  void connect(const Cards& ports);

  // What holds this rank's mirrors, and a neighbour's.
  [[nodiscard]] std::vector<int> mirror_handles() const;
  void map_mirrors(int gateway, std::span<const Descriptor> handles, const Card& port);

 private:
  void make_room_for_links() const;
  [[nodiscard]] TcpAddress own_address() const;
  [[nodiscard]] i64 mirrors_bytes(int gateway) const;
  void place_mirrors(int gateway, std::shared_ptr<std::byte> memory);
  void copy_board(int rank);
  void warn_of_slow_ways() const;

  const Membership& member_;
  const Cards& cards_;
  Generation& next_;
  int rank_;
  MirrorLayout layout_;
  std::optional<Lobby> lobby_;
  std::vector<Socket> links_;
  Mapping mirrors_;
  Docking docking_;
};

}  // namespace ferry
