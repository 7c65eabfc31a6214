#pragma once

#include "comm/backend.h"
#include "device/cuda/launch_config.h"

namespace ferry::gpu {

// What an operation needs beyond `Backend` to launch its kernels.
class CudaBackend : public Backend {
 public:
  [[nodiscard]] virtual LaunchConfig config_for(const Launch& launch) const = 0;
  [[nodiscard]] virtual bool runs_across_nodes() const = 0;

  // The sources of steps are compiled twice, so that one node pays nothing for the network. True if the
  // kernels for several nodes must run, which are also those for more ranks than a node holds.
  [[nodiscard]] virtual bool needs_network_kernels() const = 0;
};

template <bool kForSeveralNodes>
void launch_barrier(const BarrierStep& step, const LaunchConfig& config);

}  // namespace ferry::gpu
