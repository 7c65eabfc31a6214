#include "comm/membership/fabric.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {
namespace {

// In tests, descriptors take the place of the driver's handles, so that one machine can stand in for a
// domain.
constexpr const char* kStandIn = "local";

Descriptor descriptor_of_another_process(const std::string& handle) {
  pid_t pid = 0;
  int fd = -1;
  std::istringstream(handle) >> pid >> fd;
  const Descriptor process(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  Descriptor copy(process ? static_cast<int>(::syscall(SYS_pidfd_getfd, process.get(), fd, 0)) : -1);
  if (!copy) throw ResourceError(str_cat("cannot take a window from process ", pid, ": ", errno_text()));
  return copy;
}

}  // namespace

void offer_over_fabric(const Mapping& window, const std::string& node, PeerInfo& info) {
  if (env_choice("FERRY_FABRIC", "1", {"0", "1"}) == "0") return;
  const bool stands_in = env_choice("FERRY_TEST_LOCAL_FABRIC", "0", {"0", "1"}) == "1";
  if (!stands_in && window.fabric_handle.empty()) return;
  info.set("fabric", stands_in ? kStandIn : "NVLink " + node);
  info.set("fabric handle",
           stands_in ? str_cat(::getpid(), " ", window.handle.get()) : to_hex(window.fabric_handle));
}

std::shared_ptr<std::byte> map_offered_window(Backend& backend, const PeerInfo& info) {
  const std::string handle = info.get("fabric handle");
  const auto bytes = static_cast<i64>(info.number("window"));
  if (info.get("fabric") == kStandIn) return backend.map_window(descriptor_of_another_process(handle), bytes);
  return backend.map_fabric_window(from_hex(handle), bytes);
}

}  // namespace ferry
