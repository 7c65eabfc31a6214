#pragma once

#include <string>

#include "comm/backend.h"

// Windows that ranks of other hosts can map, as in an NVLink domain.
namespace ferry {

// What a peer needs to map `window`, as text; empty if there is nothing to offer. Two offers are of use to
// each other only if their domains are equal. `node` is what FERRY_NODE was.
struct FabricOffer {
  std::string domain;
  std::string handle;

  static FabricOffer of(const Mapping& window, const std::string& node);

  // Throws `ResourceError`.
  [[nodiscard]] std::shared_ptr<std::byte> map(Backend& backend, i64 bytes) const;
};

}  // namespace ferry
