#include "transport/net/locked_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <utility>

#include "core/folders.h"
#include "core/text.h"

namespace ferry {
namespace {

// UCX 1.22 pins 78 MiB on soft-RoCE, whatever the number of peers. Its pools grow under load.
constexpr i64 kWorkerBytes = 128 << 20;

// Tried, because a capability lifts the limit, but not one that a container's user namespace grants.
bool may_lock(i64 bytes) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return true;
  const bool is_refused = ::mlock2(memory, bytes, MLOCK_ONFAULT) != 0 && (errno == ENOMEM || errno == EPERM);
  ::munmap(memory, bytes);
  return !is_refused;
}

}  // namespace

std::string lack_of_locked_memory() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  const i64 pinned = 1024 * number_in<i64>("/proc/self/status", "VmPin:").value_or(0);
  const i64 needed = kWorkerBytes + max(pinned, kWorkerBytes);  // a change of members holds two workers
  if (std::cmp_less(limit.rlim_cur, needed)) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_MEMLOCK, &limit);
  }
  if (std::cmp_greater_equal(limit.rlim_cur, needed) || may_lock(needed)) return {};
  return str_cat("RDMA needs ", bytes_text(needed), " of locked memory, and a process on ", host_name(),
                 " may lock ", bytes_text(static_cast<i64>(limit.rlim_cur)),
                 "; start it with `ulimit -l unlimited`, or in Docker with `--ulimit memlock=-1`");
}

}  // namespace ferry
