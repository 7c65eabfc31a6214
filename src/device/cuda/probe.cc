#include <iomanip>

#include "core/text.h"
#include "ferry/system.h"
#include "memory/cuda_driver.h"

namespace ferry {
namespace {

std::string uuid_text(const cudaUUID_t& uuid) {
  std::string result = "GPU";
  for (int at = 0; at < 16; ++at) {
    const bool starts_group = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
    result += str_cat(starts_group ? "-" : "", std::hex, std::setfill('0'), std::setw(2),
                      static_cast<u8>(uuid.bytes[at]) + 0);
  }
  return result;
}

GpuInfo describe_gpu(int device, int devices) {
  cudaDeviceProp card{};
  check_cuda(cudaGetDeviceProperties(&card, device), "read a GPU's properties");
  GpuInfo gpu{&card.name[0], uuid_text(card.uuid),     card.major,
              card.minor,    card.multiProcessorCount, static_cast<i64>(card.totalGlobalMem)};
  gpu.pci_address = str_cat(std::hex, std::setfill('0'), std::setw(4), card.pciDomainID, ":", std::setw(2),
                            card.pciBusID, ":", std::setw(2), card.pciDeviceID, ".0");
  if (card.major < 8) {
    gpu.problem = "Ferry needs compute capability 8.0 or later; use a newer card, or device=\"cpu\"";
  } else if (!supports_shared_windows(device)) {
    gpu.problem = "its driver cannot share memory between processes; use Linux's own NVIDIA driver";
  }
  for (int other = 0; other < devices; ++other) {
    int reachable = 1;
    if (other != device)
      check_cuda(cudaDeviceCanAccessPeer(&reachable, device, other), "look for peer access");
    if (reachable == 0) gpu.unreachable.push_back(other);
  }
  return gpu;
}

}  // namespace

CudaInfo cuda_info() {
  reserve_standard_streams();
  CudaInfo info{.architectures = FERRY_CUDA_ARCHITECTURES,
                .runtime_version = CUDART_VERSION,
                .link_model_nanoseconds = FERRY_LINK_MODEL_NS};
  (void)cudaDriverGetVersion(&info.driver_version);
  int devices = 0;
  const cudaError_t result = cudaGetDeviceCount(&devices);
  (void)cudaGetLastError();
  if (info.driver_version == 0) {
    info.problem = "no CUDA driver is installed; install NVIDIA's driver, or use device=\"cpu\"";
  } else if (result == cudaErrorInsufficientDriver) {
    info.problem =
        str_cat("the driver supports CUDA ", info.driver_version / 1000, " and this build needs CUDA ",
                CUDART_VERSION / 1000, "; update the driver, or build Ferry with an older nvcc");
  } else if (result != cudaSuccess) {
    info.problem = str_cat(cudaGetErrorString(result), "; check CUDA_VISIBLE_DEVICES, or use device=\"cpu\"");
  } else {
    for (int device = 0; device < devices; ++device) info.gpus.push_back(describe_gpu(device, devices));
  }
  return info;
}

}  // namespace ferry
