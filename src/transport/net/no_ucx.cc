// Stands in for UCX in a build without its headers.

#include "ferry/error.h"
#include "ferry/system.h"
#include "transport/net/transport.h"

namespace ferry {

UcxInfo ucx_info() {
  return {
      .problem =
          "ranks on several nodes need UCX, and this Ferry was built without its headers; install them, as "
          "with `apt-get install libucx-dev`, and then Ferry again"};
}

// NOLINTBEGIN(performance-unnecessary-value-param): the real one keeps it
std::unique_ptr<NetTransport> make_ucx_transport(const Nic& /*nic*/, int /*ranks*/,
                                                 NetTransport::Deliver /*deliver*/,
                                                 const DirectMemory* /*direct*/) {
  throw ResourceError(ucx_info().problem);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace ferry
