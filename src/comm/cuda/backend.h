#pragma once

#include <cuda_runtime_api.h>

#include "comm/backend.h"
#include "device/cuda/launch_config.h"

namespace ferry::gpu {

// What an operation needs beyond `Backend` to launch its kernels.
class CudaBackend : public Backend {
 public:
  // Loads kernels into the context and raises their limit of shared memory. A first launch would do that
  // under the context's lock, and could then wait for a kernel that is waiting for a peer.
  virtual void load(cudaError_t (*load_kernels)(i32 shared_bytes)) const = 0;

  [[nodiscard]] virtual LaunchConfig config_for(const Launch& launch) const = 0;
  [[nodiscard]] virtual bool runs_across_nodes() const = 0;

  // The sources of steps are compiled twice, so that one node pays nothing for the network. True if the
  // kernels for several nodes must run, which are also those for more ranks than a node holds.
  [[nodiscard]] virtual bool needs_network_kernels() const = 0;
};

inline cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

template <bool kForSeveralNodes>
struct BarrierKernel {
  static cudaError_t load(i32 shared_bytes);
  static cudaError_t launch(const BarrierStep& step, const LaunchConfig& config, cudaStream_t stream);

  // By the code that was loaded, and not by the GPU, which also runs what was compiled for an older one.
  static bool is_for_sm90();
};

}  // namespace ferry::gpu
