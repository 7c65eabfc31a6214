#include "ferry/system.h"

#include <fcntl.h>
#include <unistd.h>

#include <mutex>

#include "core/text.h"

namespace ferry {
namespace {

std::mutex spare_ucx_mutex;
std::string spare_ucx_path;

}  // namespace

void set_spare_ucx(const std::string& path) {
  const std::lock_guard lock(spare_ucx_mutex);
  spare_ucx_path = path;
}

std::string spare_ucx() {
  const std::lock_guard lock(spare_ucx_mutex);
  return spare_ucx_path;
}

void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) >= 0) continue;
    int opened = ::open("/dev/null", O_RDWR);      // takes the lowest free number
    if (opened < 0) opened = ::open("/", O_PATH);  // a chroot may have no /dev
    if (opened > STDERR_FILENO) ::close(opened);   // another thread came first
  }
}

const char* version() { return FERRY_VERSION; }

// Ranks that share a GPU wait for one another, so each must leave SMs for the rest.
int most_sms(int card_sms, int ranks_on_gpu) {
  const double share = max(1, card_sms / max(1, ranks_on_gpu));
  return static_cast<int>(min(share, env_number("FERRY_MAX_SMS", 1).value_or(share)));
}

}  // namespace ferry
