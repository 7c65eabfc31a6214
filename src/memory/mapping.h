#pragma once

#include <memory>
#include <string>

#include "core/base.h"
#include "core/descriptor.h"

namespace ferry {

// Memory that other processes can map. The system counts its references, so it lasts until the last process
// has let go, in whatever order that happens. A forked child has no part of it.
struct Mapping {
  std::shared_ptr<std::byte> memory;
  i64 bytes = 0;
  Descriptor handle;             // what a peer needs to map it
  std::shared_ptr<void> region;  // on a GPU, what the driver has given for it
  std::string fabric_handle;     // for peers on other hosts of an NVLink domain, if the driver offers one
};

// Zeroed host memory, all taken now, so that a first touch cannot fail. Throws `ResourceError`.
Mapping create_host_memory(const char* name, i64 bytes);

// The same, but each page is taken at its first touch.
Mapping create_sparse_host_memory(const char* name, i64 bytes);

std::shared_ptr<std::byte> map_host_memory(const Descriptor& handle, i64 bytes);

// Puts the pages of `fresh`, which is as large, at the address of `window`. Whoever else has mapped the old
// pages keeps those.
void replace_host_pages(Mapping& window, Mapping& fresh);

}  // namespace ferry
