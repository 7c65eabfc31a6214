#pragma once

#include "comm/membership/membership.h"

namespace ferry {

// A GPU rank's attempt at GPUDirect in one generation. It is used only if every member's succeeds.
class GpuDirectSetup {
 public:
  GpuDirectSetup(const Membership& member, Generation& next) : member_(member), next_(next) {}

  // Gives the network context an endpoint that has registered the GPU's memory, or else says in `why_staged`
  // why not.
  void try_to_open(const MessageHandler::Places& places, const std::vector<std::shared_ptr<void>>& memory);

  // `endpoints` has each member's reason under "staged".
  void agree(const std::map<int, PeerInfo>& endpoints);

  // Only if they have agreed on GPUDirect.
  [[nodiscard]] const Descriptor& handle() const { return send_region_.handle; }
  void map_local_peer(int gateway, const Descriptor& handle, i64 bytes) const;
  void prepare_steps() const;

  [[nodiscard]] i64 bytes() const { return send_region_.bytes; }

 private:
  [[nodiscard]] DirectMemory take_memory(bool may_emulate);

  // Returns the send region's address for kernels.
  [[nodiscard]] std::byte* place_rings(int gateway, std::shared_ptr<std::byte> send_region, i64 bytes) const;

  const Membership& member_;
  Generation& next_;
  Mapping send_region_;
  bool on_gpu_ = true;  // or else pinned host memory stands in, which any UCX can reach
};

}  // namespace ferry
