#include "memory/cuda_driver.h"

#include <fcntl.h>

#include "core/folders.h"
#include "core/text.h"
#include "ferry/error.h"

namespace ferry {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

void* find_in_driver(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault, nullptr),
             "load the CUDA driver");
  if (function == nullptr)
    throw ResourceError(str_cat("the CUDA driver lacks ", name, "; install a newer one"));
  return function;
}

// Looked up at run time, so that the library loads on machines with no driver.
struct Driver {
// NOLINTBEGIN(bugprone-macro-parentheses): `member` is being declared
#define FERRY_DRIVER_CALL(member, name) \
  decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(find_in_driver(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  FERRY_DRIVER_CALL(error_text, cuGetErrorString);
  FERRY_DRIVER_CALL(attribute, cuDeviceGetAttribute);
  FERRY_DRIVER_CALL(retain_context, cuDevicePrimaryCtxRetain);
  FERRY_DRIVER_CALL(release_context, cuDevicePrimaryCtxRelease);
  FERRY_DRIVER_CALL(push_context, cuCtxPushCurrent);
  FERRY_DRIVER_CALL(pop_context, cuCtxPopCurrent);
  FERRY_DRIVER_CALL(granularity, cuMemGetAllocationGranularity);
  FERRY_DRIVER_CALL(create, cuMemCreate);
  FERRY_DRIVER_CALL(release, cuMemRelease);
  FERRY_DRIVER_CALL(export_handle, cuMemExportToShareableHandle);
  FERRY_DRIVER_CALL(import_handle, cuMemImportFromShareableHandle);
  FERRY_DRIVER_CALL(reserve, cuMemAddressReserve);
  FERRY_DRIVER_CALL(unreserve, cuMemAddressFree);
  FERRY_DRIVER_CALL(map, cuMemMap);
  FERRY_DRIVER_CALL(unmap, cuMemUnmap);
  FERRY_DRIVER_CALL(set_access, cuMemSetAccess);
#undef FERRY_DRIVER_CALL
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  driver().error_text(result, &reason);
  throw ResourceError(str_cat("cannot ", action, ": ", reason));
}

// One mapped allocation. Each part is given back only if it was taken.
struct DeviceRegion {
  std::shared_ptr<CudaContext> context;
  std::size_t reserved = 0;  // from `address` on
  std::size_t bytes = 0;     // of `allocation`, which may cover only the start of that
  CUmemGenericAllocationHandle allocation = 0;
  CUdeviceptr address = 0;
  bool mapped = false;
  pid_t process = ::getpid();

  DeviceRegion(std::shared_ptr<CudaContext> owner, i64 size)
      : context(std::move(owner)), reserved(size), bytes(size) {}
  DeviceRegion(const DeviceRegion&) = delete;
  DeviceRegion& operator=(const DeviceRegion&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only the first call of `driver` can throw
  ~DeviceRegion() {
    if (process != ::getpid()) return;  // a forked child may not call the driver
    const CudaContext::Scope scope(*context);
    if (mapped) driver().unmap(address, bytes);
    if (address != 0) driver().unreserve(address, reserved);
    if (allocation != 0) driver().release(allocation);
  }
};

void map_pages(DeviceRegion& region) {
  check(driver().map(region.address, region.bytes, 0, region.allocation, 0), "map a window");
  region.mapped = true;
  const CUmemAccessDesc access{{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = region.context->device()},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().set_access(region.address, region.bytes, &access, 1),
        "reach a window (do the cards have peer access? see `ferry doctor`)");
}

void unmap_pages(DeviceRegion& region) {
  check(driver().unmap(region.address, region.bytes), "unmap a window");
  region.mapped = false;
}

std::shared_ptr<std::byte> map_region(const std::shared_ptr<DeviceRegion>& region) {
  check(driver().reserve(&region->address, region->reserved, 0, 0, 0), "reserve addresses for a window");
  map_pages(*region);
  return {region, std::bit_cast<std::byte*>(region->address)};
}

// A card may support fabric handles and still refuse them. With no IMEX channel it always does.
bool create_for_fabric(DeviceRegion& region, CUmemAllocationProp properties) {
  if (names_in("/dev/nvidia-caps-imex-channels").empty()) return false;
  int supported = 0;
  driver().attribute(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, properties.location.id);
  properties.requestedHandleTypes =
      std::bit_cast<CUmemAllocationHandleType>(u32{kHandleType} | u32{CU_MEM_HANDLE_TYPE_FABRIC});
  return supported != 0 && driver().create(&region.allocation, region.bytes, &properties, 0) == CUDA_SUCCESS;
}

std::string fabric_handle_of(const DeviceRegion& region) {
  CUmemFabricHandle handle{};
  if (driver().export_handle(&handle, region.allocation, CU_MEM_HANDLE_TYPE_FABRIC, 0) != CUDA_SUCCESS)
    return {};
  return {std::begin(handle.data), std::end(handle.data)};
}

std::shared_ptr<std::byte> map_shared(const std::shared_ptr<CudaContext>& context, void* handle,
                                      CUmemAllocationHandleType type, i64 bytes) {
  const CudaContext::Scope scope(*context);
  const auto region = std::make_shared<DeviceRegion>(context, bytes);
  check(driver().import_handle(&region->allocation, handle, type), "open a peer's window");
  return map_region(region);
}

}  // namespace

void check_cuda(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  (void)cudaGetLastError();
  throw ResourceError(str_cat("cannot ", action, ": ", cudaGetErrorString(result)));
}

CudaContext::CudaContext(int device) : device_(device) {
  check(driver().retain_context(&context_, device), "open the GPU");
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first call of `driver` can throw
CudaContext::~CudaContext() { driver().release_context(device_); }

CudaContext::Scope::Scope(const CudaContext& context)
    : pushed_(driver().push_context(context.context_) == CUDA_SUCCESS) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first call of `driver` can throw
CudaContext::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

bool supports_shared_windows(int device) {
  int supported = 0;
  driver().attribute(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device);
  return supported != 0;
}

Mapping create_device_memory(const std::shared_ptr<CudaContext>& context, i64 bytes) {
  const CudaContext::Scope scope(*context);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kHandleType;
  properties.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = context->device()};
  int nics_can_reach = 0;
  driver().attribute(&nics_can_reach, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                     context->device());
  properties.allocFlags.gpuDirectRDMACapable = nics_can_reach != 0 ? 1 : 0;
  std::size_t granularity = 0;
  check(driver().granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "size a window");
  bytes = round_up(bytes, static_cast<i64>(granularity));

  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "read the GPU's free memory");
  const auto region = std::make_shared<DeviceRegion>(context, bytes);
  const bool fits = region->bytes <= free;
  const bool on_fabric = fits && create_for_fabric(*region, properties);
  CUresult created = fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  if (fits && !on_fabric) created = driver().create(&region->allocation, bytes, &properties, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) {
    throw ResourceError(str_cat("no memory for a window of ", bytes_text(bytes), " (the GPU has ",
                                bytes_text(static_cast<i64>(free)),
                                " free); lower arena_bytes, max_tokens or ring_bytes, or free some memory"));
  }
  check(created, "create a window");
  int fd = -1;
  check(driver().export_handle(&fd, region->allocation, kHandleType, 0), "share a window");
  Descriptor handle(fd);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return {map_region(region), bytes, std::move(handle), region,
          on_fabric ? fabric_handle_of(*region) : std::string()};
}

std::shared_ptr<std::byte> map_device_memory(const std::shared_ptr<CudaContext>& context,
                                             const Descriptor& handle, i64 bytes) {
  return map_shared(context, std::bit_cast<void*>(i64{handle.get()}), kHandleType, bytes);
}

std::shared_ptr<std::byte> map_fabric_memory(const std::shared_ptr<CudaContext>& context,
                                             const std::string& handle, i64 bytes) {
  CUmemFabricHandle opaque{};
  handle.copy(reinterpret_cast<char*>(&opaque.data), sizeof(opaque.data));
  return map_shared(context, &opaque, CU_MEM_HANDLE_TYPE_FABRIC, bytes);
}

void replace_device_pages(Mapping& window, Mapping& fresh) {
  auto& kept = *static_cast<DeviceRegion*>(window.region.get());
  auto& spent = *static_cast<DeviceRegion*>(fresh.region.get());
  const CudaContext::Scope scope(*kept.context);
  unmap_pages(spent);
  unmap_pages(kept);
  std::swap(kept.allocation, spent.allocation);
  std::swap(kept.bytes, spent.bytes);
  map_pages(kept);
}

}  // namespace ferry
