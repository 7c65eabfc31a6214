#include "transport/net/ucx_library.h"

#include <dlfcn.h>

#include <climits>
#include <csignal>
#include <map>

#include "core/text.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "transport/net/transport.h"

namespace ferry {
namespace {

constexpr unsigned kLeastMinor = 12;  // the first whose transports take settings from a program
// Earlier ones have an assertion that aborts the process if a peer dies while the two connect.
constexpr unsigned kLeastSafeMinor = 14;
constexpr const char* kCure =
    "install UCX 1.14 or later, such as HPC-X's or that of `conda install -c conda-forge ucx`, and unless it "
    "replaces the system's, name its libucp.so.0 in FERRY_UCX_LIBRARY";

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

// The UCX that is in the process already, as MPI's may be. There is no room for a second, since its libraries
// find one another by name, and libucs cannot be unloaded.
std::optional<std::string> loaded_library() {
  void* loaded = ::dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
  std::array<char, PATH_MAX> folder{};
  if (loaded == nullptr || ::dlinfo(loaded, RTLD_DI_ORIGIN, folder.data()) != 0) return std::nullopt;
  return str_cat(folder.data(), "/libucp.so.0");
}

// The system's is the likeliest to be built for the machine's RDMA ports. For TCP any will do, and the spare
// ones are the likeliest to be recent.
std::vector<std::string> libraries_to_try() {
  if (const auto named = env_text("FERRY_UCX_LIBRARY")) return {*named};
  if (const auto loaded = loaded_library()) return {*loaded};
  std::vector<std::string> paths{"libucp.so.0",
                                 env_text("HPCX_UCX_DIR").value_or("/opt/hpcx/ucx") + "/lib/libucp.so.0",
                                 "/usr/local/ucx/lib/libucp.so.0"};
  std::ranges::copy(split(spare_ucx(), ':'), std::back_inserter(paths));
  if (!nic_candidates(0, rdma_ports(), {}).front().is_rdma()) std::ranges::reverse(paths);
  return paths;
}

void* open_library() {
  reserve_standard_streams();
  const SignalHandlersKept kept;
  std::string why;
  for (const std::string& path : libraries_to_try()) {
    if (void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    if (why.empty()) why = ::dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread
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

// Loads UCX's modules, without which 1.21 and later refuse their settings.
std::string obstacle_to_verbs(const Ucx& ucx) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  ucx.check(ucx.query_components(&components, &count), "list its components");
  const bool has_verbs = std::any_of(components, components + count, [&](uct_component_h component) {
    uct_component_attr_t facts{.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
    return ucx.component_query(component, &facts) == UCS_OK && text_in(facts.name) == "ib";
  });
  ucx.release_component_list(components);
  if (has_verbs) return {};
  return str_cat(ucx.path, " has no verbs; ", kCure);
}

// A context opens as long as any transport is left, such as CUDA's or one that UCX_TLS names.
bool has_device(const Ucx& ucx, ucp_context* context, const std::string& name) {
  char* text = nullptr;
  std::size_t length = 0;
  FILE* stream = ::open_memstream(&text, &length);
  if (stream == nullptr) throw std::bad_alloc();
  ucx.context_print_info(context, stream);
  (void)std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  return std::string_view(text, length).find("/" + name + "\n") != std::string_view::npos;
}

// Before 1.17 a setting at the top of a transport's table lacks the transport's prefix.
std::string setting_name(const Ucx& ucx, const char* prefix, const char* name) {
  return str_cat(is_at_least(ucx, 17) ? prefix : "", name);
}

// By their names in UCX. Each overrides its UCX_ variable.
std::map<std::string, std::string> settings_for(const Ucx& ucx, const Nic& nic, const DirectMemory* direct) {
  const bool reaches_gpu = direct != nullptr && direct->on_gpu;
  std::map<std::string, std::string> settings{{"NET_DEVICES", nic.name}};
  if (!env_text("UCX_TLS")) settings.emplace("TLS", transports_for(ucx, nic, reaches_gpu));
  // Nothing here uses rendezvous. While it is on, UCX asks more of a lane than EFA and TCP can give to puts.
  settings.emplace("RNDV_THRESH", "inf");
  if (reaches_gpu) settings.emplace("PROTO_ENABLE", "y");
  if (direct != nullptr && !direct->may_emulate) {
    settings.emplace("PROTO_EMULATION_ENABLE", "n");
    if (is_at_least(ucx, 22)) settings.emplace("RMA_PPLN_ENABLE", "n");
  }
  if (!nic.is_rdma()) {
    // If a peer dies just after a blocking connect, UCX frees an endpoint that it still uses, and aborts. On
    // a dead path such a connect would also hold the worker for minutes.
    settings.emplace(setting_name(ucx, "TCP_", "CONN_NB"), "y");
    return settings;
  }
  // What the site has set for NCCL is what its switches expect. NCCL takes -1 for "choose".
  const auto follow = [&](const char* theirs, const char* ours, const std::string& name) {
    const std::string value = env_text(theirs).value_or("-1");
    if (!value.starts_with('-') && !env_text(ours)) settings.emplace(name, value);
  };
  if (nic.link_layer == kEfa) return settings;
  follow("NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", "IB_TRAFFIC_CLASS");
  follow("NCCL_IB_SL", "UCX_IB_SL", "IB_SL");
  // Scripts set this on InfiniBand too, where UCX would drop a port that has no such entry.
  if (nic.link_layer == "RoCE")
    follow("NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", setting_name(ucx, "IB_", "GID_INDEX"));
  return settings;
}

}  // namespace

Ucx::Ucx(bool may_be_unsafe) : library(open_library()) {
  if (Dl_info where{}; ::dladdr(reinterpret_cast<void*>(version), &where) != 0) path = where.dli_fname;
  if (!is_at_least(*this, kLeastMinor))
    throw ResourceError(str_cat(path, " is UCX ", version(), "; ", kCure));
  if (!may_be_unsafe && !is_at_least(*this, kLeastSafeMinor)) {
    throw ResourceError(str_cat(path, " is UCX ", version(),
                                ", which can abort a healthy rank when a peer dies; ", kCure,
                                ". To use this one all the same, name it there"));
  }
}

void* Ucx::find(const char* name) const {
  if (void* function = ::dlsym(library, name)) return function;
  throw ResourceError(str_cat("this UCX has no ", name, "; ", kCure));
}

const Ucx& Ucx::load() {
  // Asked once, because a library that is refused stays in the process, where it would pass for MPI's.
  static const bool kWasLoaded = loaded_library().has_value();
  // Never destroyed: exchanges close until the very end.
  static const Ucx* const kLoaded = new Ucx(kWasLoaded || env_text("FERRY_UCX_LIBRARY"));
  return *kLoaded;
}

void Ucx::check(ucs_status_t status, const std::string& action) const {
  if (status != UCS_OK) throw ResourceError(str_cat("UCX cannot ", action, ": ", status_string(status)));
}

void Ucx::check_use_of(const Nic& nic, ucs_status_t status) const {
  if (status == UCS_OK) return;
  throw UnusableNic(str_cat("UCX cannot use ", nic.name, " (chosen because ", nic.reason,
                            "): ", status_string(status),
                            "; `ucx_info -d` lists what it can use, and FERRY_NIC chooses among them"));
}

std::shared_ptr<ucp_context> Ucx::open(const Nic& nic, const DirectMemory* direct) const {
  const bool reaches_gpu = direct != nullptr && direct->on_gpu;
  if (direct != nullptr && (reaches_gpu || !direct->may_emulate)) {
    if (const std::string why = obstacle_to_gpudirect(*this, direct->may_emulate); !why.empty())
      throw ResourceError(why);
  }
  if (const std::string why = nic.is_rdma() ? obstacle_to_verbs(*this) : "";
      !why.empty() && !nic.link_layer.empty())
    throw UnusableNic(str_cat("UCX cannot use ", nic.name, ": ", why));
  ucp_config_t* read = nullptr;
  check(config_read(nullptr, nullptr, &read), "read the UCX_ variables");
  const std::unique_ptr<ucp_config_t, decltype(config_release)> config(read, config_release);
  for (const auto& [name, value] : settings_for(*this, nic, direct))
    check(config_modify(read, name.c_str(), value.c_str()), str_cat("set ", name, " to ", value));
  const ucp_params_t wanted{
      .field_mask = UCP_PARAM_FIELD_FEATURES,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (direct == nullptr ? 0 : u64{UCP_FEATURE_RMA})};
  ucp_context* context = nullptr;
  check_use_of(nic, init_version(UCP_API_MAJOR, min(UCP_API_MINOR, 11), &wanted, read, &context));
  std::shared_ptr<ucp_context> owned(context, cleanup);
  if (nic.is_rdma() && !nic.link_layer.empty() && !has_device(*this, context, nic.name))
    check_use_of(nic, UCS_ERR_NO_DEVICE);
  return owned;
}

UcxInfo ucx_info() {
  try {
    const Ucx& ucx = Ucx::load();
    return {.version = ucx.version(),
            .path = ucx.path,
            .verbs_problem = obstacle_to_verbs(ucx),
            .gpudirect_problem = obstacle_to_gpudirect(ucx, false)};
  } catch (const ResourceError& error) {
    return {.problem = error.what()};
  }
}

}  // namespace ferry
