#pragma once

#include <memory>

#include "core/base.h"
#include "core/descriptor.h"

namespace ferry {

// Memory that other processes can map. The system counts its references, so it lasts until the last process
// has let go, in whatever order that happens.
struct Mapping {
  std::shared_ptr<std::byte> memory;
  i64 bytes = 0;
  Descriptor handle;  // what a peer needs to map it
};

// Zeroed host memory, all taken now, so that a first touch cannot fail. Throws `ResourceError`.
Mapping create_host_memory(i64 bytes);

std::shared_ptr<std::byte> map_host_memory(const Descriptor& handle, i64 bytes);

}  // namespace ferry
