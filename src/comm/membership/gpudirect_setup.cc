// A GPU rank's attempt at GPUDirect in one generation. It is used only if every member's succeeds.

#include "comm/membership/net_setup.h"
#include "ferry/error.h"

namespace ferry {

// Gives the network context an endpoint that has registered the GPU's memory, or else says in `why_staged`
// why not.
void NetSetup::try_gpudirect(const MessageHandler::Places& places,
                             const std::vector<std::shared_ptr<void>>& memory) {
  NetContext& net = *next_.net;
  send_region_ = {};  // of an attempt on another NIC
  net.why_staged.clear();
  net.is_staged_unasked = false;
  const std::string setting = env_choice("FERRY_GPUDIRECT", "1", {"0", "1", "force"});
  on_gpu_ = env_choice("FERRY_TEST_PINNED_GPUDIRECT", "0", {"0", "1"}) == "0";
  const bool forced = setting == "force" || !on_gpu_;
  if (member_.backend->runs_on_host() || next_.on_fabric) return;
  if (next_.is_asleep) {
    net.why_staged = "the exchange is asleep";
    return;
  }
  if (member_.comm.shrinks) {
    net.why_staged = "the exchange shrinks, and the puts of a rank that it leaves out could not be stopped";
    return;
  }
  if (setting == "0" || !(forced || net.nic.is_rdma())) {
    net.why_staged = setting == "0" ? "FERRY_GPUDIRECT is 0" : net.nic.name + " is not an RDMA port";
    return;
  }
  try {
    net.endpoint = std::make_unique<NetEndpoint>(net.nic, places, memory, take_direct_memory(forced));
  } catch (const ResourceError& error) {
    if (!on_gpu_) throw;
    if (forced) throw ResourceError(str_cat(error.what(), "; so FERRY_GPUDIRECT cannot be force"));
    send_region_ = {};
    net.why_staged = error.what();
    net.is_staged_unasked = true;
  }
}

// The window gets a mapping of its own, because the next generation takes over its address while rows still
// come.
DirectMemory NetSetup::take_direct_memory(bool may_emulate) {
  const WindowLayout& layout = member_.comm.layout;
  const i64 send_region_bytes =
      SendRegionLayout::ring(std::ssize(next_.net->homes_served), layout.ring_bytes);
  Backend& backend = *member_.backend;
  send_region_ = on_gpu_ ? backend.create_window(send_region_bytes)
                         : create_host_memory("ferry-send", send_region_bytes);
  const auto window =
      on_gpu_ ? backend.map_window(next_.window.handle, next_.window.bytes) : next_.net->staging_window;
  return {.regions = {{{send_region_.memory, send_region_bytes},
                       {{window, window.get() + layout.ring}, layout.arena - layout.ring}}},
          .on_gpu = on_gpu_,
          .may_emulate = may_emulate};
}

void NetSetup::choose_way_for_rows(PeerInfos endpoints) {
  endpoints_ = std::move(endpoints);
  NetContext& net = *next_.net;
  for (const auto& [rank, endpoint] : endpoints_) {
    if (!net.why_staged.empty() || endpoint.get("staged").empty()) continue;
    net.why_staged = str_cat("on rank ", rank, ", ", endpoint.get("staged"));
    net.is_staged_unasked = true;
  }
  if (!send_region_.memory || !net.why_staged.empty()) return;
  net.send_region = send_region_.memory.get();
  net.ring_in_send_region_of.resize(member_.comm.ranks);
  for (const int peer : net.remote) {
    if (net.gateway_to(peer) != peer) continue;
    const std::vector<int> homes = net.topology.homes_served_by(peer);
    net.ring_in_send_region_of[peer] = SendRegionLayout::ring(
        std::ranges::find(homes, net.rank) - homes.begin(), member_.comm.layout.ring_bytes);
  }
}

void NetSetup::map_send_region(int gateway, const Descriptor& handle) const {
  const auto bytes = static_cast<i64>(endpoints_.at(gateway).number("send region"));
  (void)place_rings(
      gateway, on_gpu_ ? member_.backend->map_window(handle, bytes) : map_host_memory(handle, bytes), bytes);
}

// Returns the send region's address for kernels.
std::byte* NetSetup::place_rings(int gateway, std::shared_ptr<std::byte> send_region, i64 bytes) const {
  NetContext& net = *next_.net;
  std::byte* first = net.forward_buffers_memory.emplace_back(std::move(send_region)).get();
  if (!on_gpu_) first = for_steps(first, bytes);
  for (i64 place = 0; const int home : net.topology.homes_served_by(gateway))
    net.forward_buffer_rings[home] = first + SendRegionLayout::ring(place++, member_.comm.layout.ring_bytes);
  return first;
}

}  // namespace ferry
