#pragma once

#include <cuda_runtime.h>

#include "device/cuda/launch_config.h"
#include "ferry/tensor.h"
#include "memory/cuda_driver.h"

namespace ferry::gpu {

// A launch names its kernel as `kKernel<function>`, which adds it to `all_kernels` when the program starts.
// It is a constant, and only a lack of memory for a few pointers could make it throw.
template <auto* kFunction>
// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp,readability-identifier-naming)
inline const auto kKernel = (all_kernels().push_back(reinterpret_cast<const void*>(kFunction)), kFunction);

template <class Kernel>
Kernel* for_dtype(DType dtype, Kernel* bfloat16, Kernel* float16, Kernel* float32) {
  return dtype == DType::kBFloat16 ? bfloat16 : dtype == DType::kFloat16 ? float16 : float32;
}

// The kernel must start with `pdl_wait`.
template <class... Parameter>
void launch_kernel(void (*kernel)(Parameter...), const LaunchConfig& config, i32 blocks, i32 threads,
                   i32 shared_bytes, const std::type_identity_t<Parameter>&... arguments) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t launch{dim3(blocks),
                                  dim3(threads),
                                  static_cast<std::size_t>(shared_bytes),
                                  as_stream(config.stream),
                                  &overlap,
                                  config.has_dependent_launch ? 1U : 0U};
  check_cuda(cudaLaunchKernelEx(&launch, kernel, arguments...), "launch a kernel");
}

// What is left for row buffers beside a kernel's one static variable.
template <class Shared>
constexpr i32 dynamic_shared_bytes(i32 shared_bytes) {
  return shared_bytes - round_up<i32>(sizeof(Shared), 1024);
}

}  // namespace ferry::gpu
