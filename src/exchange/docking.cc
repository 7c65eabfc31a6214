#include "exchange/docking.h"

#include "ferry/error.h"

namespace ferry {

void Docking::try_to_open(const Inbox::Places& places, const std::vector<std::shared_ptr<void>>& memory) {
  Span& span = *next_.span;
  const std::string setting = env_text("FERRY_GPUDIRECT").value_or("1");
  on_gpu_ = setting != "pinned";
  const bool forced = setting == "force" || !on_gpu_;
  if (!forced && setting != "0" && setting != "1")
    throw InvalidValue(text("FERRY_GPUDIRECT is \"", setting, "\"; set it to 0, 1, force or pinned"));
  if (member_.backend->runs_on_host() || next_.on_fabric) return;
  if (member_.self.shrinks) {
    span.why_staged = "the exchange shrinks, and the puts of a rank that it leaves out could not be stopped";
    return;
  }
  if (setting == "0" || !(forced || span.nic.is_rdma())) {
    span.why_staged = setting == "0" ? "FERRY_GPUDIRECT is 0" : span.nic.name + " is not an RDMA port";
    return;
  }
  try {
    span.port = std::make_unique<Port>(span.nic, places, memory, take_memory(forced));
  } catch (const ResourceError& error) {
    if (forced) throw ResourceError(text(error.what(), "; so FERRY_GPUDIRECT cannot be ", setting));
    dock_ = {};
    span.why_staged = error.what();
    span.is_staged_unasked = true;
  }
}

// The window gets a mapping of its own, because the next generation takes over its address while rows still
// come.
DirectMemory Docking::take_memory(bool may_emulate) {
  const WindowLayout& layout = member_.self.layout;
  const i64 dock_bytes = DockLayout::ring(std::ssize(next_.span->homes_served), layout.ring_bytes);
  Backend& backend = *member_.backend;
  dock_ = on_gpu_ ? backend.create_window(dock_bytes) : create_host_memory("ferry-dock", dock_bytes);
  const auto window =
      on_gpu_ ? backend.map_window(next_.window.handle, next_.window.bytes) : next_.span->porch;
  return {.regions = {{{dock_.memory, dock_bytes},
                       {{window, window.get() + layout.ring}, layout.arena - layout.ring}}},
          .on_gpu = on_gpu_,
          .may_emulate = may_emulate};
}

void Docking::agree(const std::map<int, Card>& ports) {
  Span& span = *next_.span;
  for (const auto& [rank, port] : ports) {
    if (!span.why_staged.empty() || port.get("staged").empty()) continue;
    span.why_staged = text("on rank ", rank, ", ", port.get("staged"));
    span.is_staged_unasked = true;
  }
  if (!dock_.memory || !span.why_staged.empty()) return;
  span.dock = dock_.memory.get();
  span.ring_in_dock_of.resize(member_.self.ranks);
  for (const int peer : span.remote) {
    if (span.gateway_to(peer) != peer) continue;
    const std::vector<int> homes = span.topology.homes_served_by(peer);
    span.ring_in_dock_of[peer] =
        DockLayout::ring(std::ranges::find(homes, span.rank) - homes.begin(), member_.self.layout.ring_bytes);
  }
}

void Docking::map_neighbours(int gateway, const Descriptor& handle, i64 bytes) const {
  (void)place_rings(
      gateway, on_gpu_ ? member_.backend->map_window(handle, bytes) : map_host_memory(handle, bytes), bytes);
}

void Docking::prepare_steps() const {
  Crossing& crossing = next_.span->crossing;
  crossing.dock = place_rings(member_.self.rank, dock_.memory, dock_.bytes);
  if (on_gpu_) crossing.landing = member_.self.base;
}

std::byte* Docking::place_rings(int gateway, std::shared_ptr<std::byte> dock, i64 bytes) const {
  Span& span = *next_.span;
  std::byte* first = span.mirrors_memory.emplace_back(std::move(dock)).get();
  if (!on_gpu_) first = span.pinned.emplace_back(member_.backend->pin(first, bytes)).get();
  for (i64 place = 0; const int home : span.topology.homes_served_by(gateway))
    span.mirror_rings[home] = first + DockLayout::ring(place++, member_.self.layout.ring_bytes);
  return first;
}

}  // namespace ferry
