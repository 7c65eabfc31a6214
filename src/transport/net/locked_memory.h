#pragma once

#include <string>

namespace ferry {

// Why this process could not pin what one more UCX worker needs on an RDMA port. Empty if it could.
std::string lack_of_locked_memory();

}  // namespace ferry
