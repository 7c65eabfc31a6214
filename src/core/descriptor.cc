#include "core/descriptor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <set>

#include "core/forking.h"
#include "core/text.h"
#include "ferry/error.h"
#include "ferry/system.h"

namespace ferry {
namespace {

struct OpenDescriptors {
  std::set<int> numbers;

  // The numbers stay taken, so that the objects which own them can still close them.
  void drop_in_child() const {
    if (numbers.empty()) return;
    ::close(*numbers.begin());  // or there may be none to open
    const int nowhere = ::open("/", O_PATH | O_CLOEXEC);
    for (const int number : numbers) ::dup3(nowhere, number, O_CLOEXEC);
    if (!numbers.contains(nowhere)) ::close(nowhere);
  }
};

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd >= 0) NotInherited<OpenDescriptors>()->numbers.insert(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  const NotInherited<OpenDescriptors> open;
  open->numbers.erase(fd_);
  ::close(fd_);
}

// Counts the free numbers one by one, since reading /proc would take a descriptor.
i64 make_room_for_descriptors(i64 wanted) {
  constexpr i64 kSpare = 256;  // the program must not be left with none
  reserve_standard_streams();
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  rlimit raised{0, limit.rlim_max};
  i64 room = 0;
  i64 room_now = 0;
  for (; raised.rlim_cur < raised.rlim_max && room < wanted + kSpare; ++raised.rlim_cur) {
    if (::fcntl(static_cast<int>(raised.rlim_cur), F_GETFD) >= 0) continue;
    ++room;
    if (raised.rlim_cur < limit.rlim_cur) ++room_now;
  }
  return min(wanted, room > room_now && ::setrlimit(RLIMIT_NOFILE, &raised) == 0 ? room : room_now);
}

void require_descriptors(i64 needed, const std::string& need) {
  const i64 room = make_room_for_descriptors(needed);
  if (room == needed) return;
  throw ResourceError(str_cat(need, ", and this process may open only ", room,
                              "; close some, or raise the hard limit (`ulimit -Hn`) by ", needed - room,
                              " or more"));
}

void fail_to(const char* action) {
  const bool out_of_files = errno == EMFILE || errno == ETOOMANYREFS;
  throw ResourceError(str_cat("cannot ", action, ": ", errno_text(),
                              out_of_files ? "; close some, or raise the hard limit (`ulimit -Hn`)" : ""));
}

}  // namespace ferry
