#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>

#include "memory/mapping.h"

namespace ferry {

// Throws `ResourceError`, saying what Ferry was trying to do.
void check_cuda(cudaError_t result, const char* action);
inline cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

// A reference to a device's primary context, the one that PyTorch and the CUDA runtime use too.
class CudaContext {
 public:
  explicit CudaContext(int device);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  // Makes the context current for a while. Unlike `cudaSetDevice`, going back creates no context on card 0.
  class Scope {
   public:
    explicit Scope(const CudaContext& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;
  };

  [[nodiscard]] int device() const { return device_; }

 private:
  int device_;
  CUcontext context_ = nullptr;
};

[[nodiscard]] bool supports_shared_windows(int device);

// Device memory through CUDA's virtual memory calls. Its contents are not set.
Mapping create_device_memory(const std::shared_ptr<CudaContext>& context, i64 bytes);

std::shared_ptr<std::byte> map_device_memory(const std::shared_ptr<CudaContext>& context,
                                             const Descriptor& handle, i64 bytes);

std::shared_ptr<std::byte> map_fabric_memory(const std::shared_ptr<CudaContext>& context,
                                             const std::string& handle, i64 bytes);

// As `replace_host_pages`. No kernel may be using either, and `fresh` is left unmapped.
void replace_device_pages(Mapping& window, Mapping& fresh);

}  // namespace ferry
