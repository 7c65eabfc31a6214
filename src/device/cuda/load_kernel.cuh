#pragma once

#include <cuda_runtime.h>

#include "device/cuda/launch_config.h"
#include "ferry/tensor.h"

namespace ferry::gpu {

// Loads kernels and lets each use whatever of `shared_bytes` its static variables leave.
template <class... Kernel>
cudaError_t load_kernels(i32 shared_bytes, Kernel*... kernels) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    cudaFuncAttributes attributes{};
    cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
    if (result != cudaSuccess) return result;
    result = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_bytes - static_cast<i32>(attributes.sharedSizeBytes));
    if (result != cudaSuccess) return result;
  }
  return cudaSuccess;
}

template <class Kernel>
Kernel* for_dtype(DType dtype, Kernel* bfloat16, Kernel* float16, Kernel* float32) {
  return dtype == DType::kBFloat16 ? bfloat16 : dtype == DType::kFloat16 ? float16 : float32;
}

// For a kernel that starts with `pdl_wait`.
template <class... Parameter>
cudaError_t launch_overlapped(void (*kernel)(Parameter...), const LaunchConfig& config, i32 blocks,
                              i32 threads, i32 shared_bytes, cudaStream_t stream,
                              const std::type_identity_t<Parameter>&... arguments) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t launch{dim3(blocks), dim3(threads), static_cast<std::size_t>(shared_bytes),
                                  stream,       &overlap,      config.has_dependent_launch ? 1U : 0U};
  return cudaLaunchKernelEx(&launch, kernel, arguments...);
}

// What is left for row buffers beside a kernel's one static variable.
template <class Shared>
constexpr i32 dynamic_shared_bytes(i32 shared_bytes) {
  return shared_bytes - round_up<i32>(sizeof(Shared), 1024);
}

}  // namespace ferry::gpu
