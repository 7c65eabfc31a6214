#pragma once

#include "exchange/membership.h"

namespace ferry {

// A GPU rank's attempt at GPUDirect in one generation. It is used only if every member's succeeds.
class Docking {
 public:
  Docking(const Membership& member, Generation& next) : member_(member), next_(next) {}

  // Gives the span a port that has registered the GPU's memory, or else says in `why_staged` why not.
  void try_to_open(const Inbox::Places& places, const std::vector<std::shared_ptr<void>>& memory);

  // `ports` has each member's reason under "staged".
  void agree(const std::map<int, Card>& ports);

  // Only if they have agreed on GPUDirect.
  [[nodiscard]] const Descriptor& handle() const { return dock_.handle; }
  void map_neighbours(int gateway, const Descriptor& handle, i64 bytes) const;
  void prepare_steps() const;

  [[nodiscard]] i64 bytes() const { return dock_.bytes; }

 private:
  [[nodiscard]] DirectMemory take_memory(bool may_emulate);

  // Returns the dock's address for kernels.
  [[nodiscard]] std::byte* place_rings(int gateway, std::shared_ptr<std::byte> dock, i64 bytes) const;

  const Membership& member_;
  Generation& next_;
  Mapping dock_;
  bool on_gpu_ = true;  // or else pinned host memory stands in, which any UCX can reach
};

}  // namespace ferry
