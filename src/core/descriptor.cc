#include "core/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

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

}  // namespace ferry
