#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/text.h"

namespace ferry {

// A list of devices as NCCL reads it. "mlx5,ib0" passes the names that begin so, "=mlx5_1" only that name,
// and a leading "^" all the others. An entry may end in a port, as "mlx5_1:2".
class NameFilter {
 public:
  explicit NameFilter(std::string_view list)
      : excludes_(take_mark(list, '^')), is_exact_(take_mark(list, '=')), entries_(split(list, ',')) {}

  [[nodiscard]] bool passes(std::string_view name) const {
    const auto names_it = [&](std::string_view entry) {
      const auto [device, port] = parts_of(name);
      const auto [wanted, wanted_port] = parts_of(entry);
      return (is_exact_ ? device == wanted : device.starts_with(wanted)) &&
             (wanted_port.empty() || wanted_port == port);
    };
    return std::ranges::any_of(entries_, names_it) != excludes_;
  }

 private:
  static bool take_mark(std::string_view& list, char mark) {
    const bool has_it = list.starts_with(mark);
    if (has_it) list.remove_prefix(1);
    return has_it;
  }

  // NCCL lets more fields follow the port.
  static std::pair<std::string_view, std::string_view> parts_of(std::string_view name) {
    const std::size_t colon = min(name.find(':'), name.size());
    return {name.substr(0, colon), name.substr(colon, name.find(':', colon + 1) - colon)};
  }

  bool excludes_;
  bool is_exact_;
  std::vector<std::string> entries_;
};

}  // namespace ferry
