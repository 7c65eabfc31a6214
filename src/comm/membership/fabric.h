#pragma once

#include "bootstrap/peer_info.h"
#include "comm/backend.h"

// Windows that ranks of other hosts can map, as in an NVLink domain.
namespace ferry {

// Adds to `info` what a peer needs to map `window`, if there is anything to offer. Two offers are of use to
// each other only if their domains, under "fabric", are equal. `node` is what FERRY_NODE was.
void offer_over_fabric(const Mapping& window, const std::string& node, PeerInfo& info);

// Throws `ResourceError`.
std::shared_ptr<std::byte> map_offered_window(Backend& backend, const PeerInfo& info);

}  // namespace ferry
