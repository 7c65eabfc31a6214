#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <limits>
#include <map>

#include "core/folders.h"
#include "core/forking.h"
#include "core/text.h"
#include "ferry/error.h"
#include "memory/mapping.h"

namespace ferry {
namespace {

// Asking the kernel for more than this would wake its out-of-memory killer instead of failing.
i64 available_bytes() {
  constexpr i64 kUnknown = std::numeric_limits<i64>::max();
  i64 available = number_in<i64>("/sys/fs/cgroup/memory/memory.limit_in_bytes").value_or(kUnknown);
  if (const auto kib = number_in<i64>("/proc/meminfo", "MemAvailable:"))
    available = min(available, *kib * 1024);
  const auto limit = number_in<i64>("/sys/fs/cgroup/memory.max");
  const auto anonymous = number_in<i64>("/sys/fs/cgroup/memory.stat", "anon");
  const auto shared = number_in<i64>("/sys/fs/cgroup/memory.stat", "shmem");
  return limit && anonymous && shared ? min(available, *limit - *anonymous - *shared) : available;
}

[[noreturn]] void fail(i64 bytes, const std::string& cause) {
  throw ResourceError(str_cat("no memory for a window of ", bytes_text(bytes), " (", cause,
                              "); lower arena_bytes, max_tokens or ring_bytes, or free some memory"));
}

struct SharedMappings {
  std::map<void*, i64> sizes;

  // With MADV_DONTFORK the child could map something else there, and then write to it or unmap it through an
  // object of its parent's. Zeros would pass for data, so a touch faults.
  void drop_in_child() const {
    constexpr int kInItsPlace = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    for (const auto& [address, bytes] : sizes) {
      if (::mmap(address, bytes, PROT_NONE, kInItsPlace, -1, 0) == MAP_FAILED) ::munmap(address, bytes);
    }
  }
};

}  // namespace

Mapping create_host_memory(const char* name, i64 bytes) {
  if (const i64 available = available_bytes(); bytes > available) {
    fail(bytes, bytes_text(available) + " is available");
  }
  Mapping mapping = create_sparse_host_memory(name, bytes);
  constexpr i64 kPiece = 32 << 20;  // a signal undoes the piece in hand, so keep each one short
  for (i64 at = 0; at < bytes;) {
    if (::fallocate(mapping.handle.get(), 0, at, min(kPiece, bytes - at)) == 0) {
      at += kPiece;
    } else if (errno != EINTR) {
      fail(bytes, errno_text());
    }
  }
  return mapping;
}

Mapping create_sparse_host_memory(const char* name, i64 bytes) {
  Descriptor handle(::memfd_create(name, MFD_CLOEXEC));
  if (!handle) fail_to("create shared memory");
  ::fchmod(handle.get(), S_IRUSR | S_IWUSR);
  if (::ftruncate(handle.get(), bytes) != 0) fail(bytes, errno_text());
  std::shared_ptr<std::byte> memory = map_host_memory(handle, bytes);
  return {std::move(memory), bytes, std::move(handle)};
}

std::shared_ptr<std::byte> map_host_memory(const Descriptor& handle, i64 bytes) {
  const NotInherited<SharedMappings> mappings;
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle.get(), 0);
  if (address == MAP_FAILED) fail(bytes, errno_text());
  mappings->sizes[address] = bytes;
  return {static_cast<std::byte*>(address), [bytes](std::byte* mapped) {
            const NotInherited<SharedMappings> left;
            left->sizes.erase(mapped);
            ::munmap(mapped, bytes);
          }};
}

void replace_host_pages(Mapping& window, Mapping& fresh) {
  if (::mmap(window.memory.get(), window.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             fresh.handle.get(), 0) == MAP_FAILED) {
    fail(window.bytes, errno_text());
  }
}

}  // namespace ferry
