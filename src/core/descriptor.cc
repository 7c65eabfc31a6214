#include "core/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "core/folders.h"

namespace ferry {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> numbers;
};

OpenDescriptors& open_descriptors();

// The numbers stay taken, so that the objects which own them can still close them.
void disconnect_in_child() {
  OpenDescriptors& open = open_descriptors();
  const int nowhere = ::open("/", O_PATH | O_CLOEXEC);
  for (const int number : open.numbers) ::dup3(nowhere, number, O_CLOEXEC);
  ::close(nowhere);
  open.mutex.unlock();
}

// Never destroyed, because descriptors are closed until the process ends.
OpenDescriptors& open_descriptors() {
  static OpenDescriptors* const kOpen = [] {
    ::pthread_atfork([] { open_descriptors().mutex.lock(); }, [] { open_descriptors().mutex.unlock(); },
                     disconnect_in_child);
    return new OpenDescriptors;
  }();
  return *kOpen;
}

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.insert(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.erase(fd_);
  ::close(fd_);
}

i64 make_room_for_descriptors(i64 wanted) {
  constexpr i64 kSpare = 256;  // the program must not be left with none
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  const i64 open = std::ssize(names_in("/proc/self/fd"));
  const rlimit raised{lesser<rlim_t>(open + wanted + kSpare, limit.rlim_max), limit.rlim_max};
  if (raised.rlim_cur > limit.rlim_cur && ::setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return greater<i64>(0, static_cast<i64>(lesser<rlim_t>(limit.rlim_cur, open + wanted)) - open);
}

}  // namespace ferry
