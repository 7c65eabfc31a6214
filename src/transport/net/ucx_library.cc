#include "transport/net/ucx_library.h"

#include <dlfcn.h>

#include <csignal>
#include <map>

#include "core/text.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "transport/net/send_region.h"

namespace ferry {
namespace {

constexpr const char* kCure =
    "install UCX 1.11 or later, as with `apt-get install libucx0` or `pip install "
    "ferry-ep[ucx]`, or name its libucp.so.0 in FERRY_UCX_LIBRARY";

// UCX takes these over as it loads, so that a hang-up would no longer end the process.
class SignalHandlersKept {
 public:
  SignalHandlersKept() {
    for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE})
      ::sigaction(signal, nullptr, &kept_[signal]);
  }
  SignalHandlersKept(const SignalHandlersKept&) = delete;
  SignalHandlersKept& operator=(const SignalHandlersKept&) = delete;
  ~SignalHandlersKept() {
    for (const auto& [signal, action] : kept_) ::sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> kept_;
};

// The system's comes first, because only it is built for the machine's NICs.
void* open_library() {
  reserve_standard_streams();
  const SignalHandlersKept kept;
  const std::optional<std::string> named = env_text("FERRY_UCX_LIBRARY");
  if (void* library = ::dlopen(named.value_or("libucp.so.0").c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  const std::string why = ::dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread
  if (const std::string spare = spare_ucx(); !named && !spare.empty()) {
    if (void* library = ::dlopen(spare.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw ResourceError(str_cat("ranks on several nodes need UCX, which does not load (", why, "); ", kCure));
}

bool is_at_least(const Ucx& ucx, unsigned minor) {
  std::array<unsigned, 3> version{};
  ucx.version_numbers(version.data(), &version[1], &version[2]);
  return version >= std::array{1U, minor, 0U};
}

// Before 1.16 a short put reads GPU memory with the CPU. Before 1.21 UCX cannot be kept from emulating a put
// with CUDA calls, which a kernel that waits for that put may hold up.
std::string obstacle_to_gpudirect(const Ucx& ucx, bool may_emulate) {
  const unsigned least_minor = may_emulate ? 16 : 21;
  if (is_at_least(ucx, least_minor)) return {};
  return str_cat("GPUDirect needs UCX 1.", least_minor, " or later, and this is ", ucx.version());
}

// Shared memory would join ranks that FERRY_NODE has set apart, and cannot report a peer's failure. Opening
// CUDA's transports changes the caller's context, but before 1.18 UCX warns if it lacks one that is left out.
const char* transports_for(const Ucx& ucx, const Nic& nic, bool reaches_gpu) {
  if (!nic.is_rdma()) return reaches_gpu ? "tcp,cuda_copy" : "tcp";
  return reaches_gpu ? "^sm,self,cuda_ipc" : is_at_least(ucx, 18) ? "^sm,self,cuda" : "^sm,self";
}

}  // namespace

Ucx::Ucx() : library(open_library()) {
  if (Dl_info where{}; ::dladdr(reinterpret_cast<void*>(version), &where) != 0) path = where.dli_fname;
}

void* Ucx::find(const char* name) const {
  if (void* function = ::dlsym(library, name)) return function;
  throw ResourceError(str_cat("this UCX has no ", name, "; ", kCure));
}

const Ucx& Ucx::load() {
  static const Ucx* const kLoaded = new Ucx;  // never destroyed: exchanges close until the very end
  return *kLoaded;
}

void Ucx::check(ucs_status_t status, const std::string& action) const {
  if (status != UCS_OK) throw ResourceError(str_cat("UCX cannot ", action, ": ", status_string(status)));
}

std::shared_ptr<ucp_context> Ucx::open(const Nic& nic, const DirectMemory* direct) const {
  const bool reaches_gpu = direct != nullptr && direct->on_gpu;
  if (direct != nullptr && (reaches_gpu || !direct->may_emulate)) {
    if (const std::string why = obstacle_to_gpudirect(*this, direct->may_emulate); !why.empty())
      throw ResourceError(why);
  }
  ucp_config_t* read = nullptr;
  check(config_read(nullptr, nullptr, &read), "read the UCX_ variables");
  const std::unique_ptr<ucp_config_t, decltype(config_release)> config(read, config_release);
  check(config_modify(read, "NET_DEVICES", nic.name.c_str()), "choose " + nic.name);
  if (!env_text("UCX_TLS"))
    check(config_modify(read, "TLS", transports_for(*this, nic, reaches_gpu)), "choose its transports");
  if (reaches_gpu) check(config_modify(read, "PROTO_ENABLE", "y"), "use its protocols for GPUs");
  if (direct != nullptr && !direct->may_emulate) {
    check(config_modify(read, "PROTO_EMULATION_ENABLE", "n"), "do without emulated puts");
    if (is_at_least(*this, 22)) check(config_modify(read, "RMA_PPLN_ENABLE", "n"), "do without staged puts");
  }
  const ucp_params_t wanted{
      .field_mask = UCP_PARAM_FIELD_FEATURES,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (direct == nullptr ? 0 : u64{UCP_FEATURE_RMA})};
  ucp_context* context = nullptr;
  check(init_version(UCP_API_MAJOR, min(UCP_API_MINOR, 11), &wanted, read, &context),
        str_cat("open ", nic.name, " (chosen because ", nic.reason,
                "; `ucx_info -d` lists what it can use, and FERRY_NIC chooses among them)"));
  return {context, cleanup};
}

UcxInfo ucx_info() {
  try {
    const Ucx& ucx = Ucx::load();
    return {
        .version = ucx.version(), .path = ucx.path, .gpudirect_problem = obstacle_to_gpudirect(ucx, false)};
  } catch (const ResourceError& error) {
    return {.problem = error.what()};
  }
}

}  // namespace ferry
