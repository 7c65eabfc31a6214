#include "comm/cuda/backend.h"

#include <future>
#include <thread>

#include "core/atomic.h"
#include "core/timeouts.h"
#include "ferry/error.h"
#include "ferry/system.h"
#include "memory/cuda_driver.h"

namespace ferry {
namespace gpu {
namespace {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;
using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

// All that a kernel's static variables may take.
constexpr double kLeastSharedBytes = 48 << 10;

constexpr int kDefaultSms = 16;
constexpr int kDefaultDecodingSms = 64;
// Sized for a rank that has its GPU's L2 cache to itself. In the focus set-up on an H100, a combine reaches
// about 325 GB/s with 4.5 MiB, and 425 with 8 or 14. With the modelled link it reaches 180, 275 and 350.
// Eight busy ranks on one card take a fifth longer with 8 MiB than with 4.5.
constexpr i64 kDefaultRingBytes = 8 << 20;

cudaError_t synchronize(const CudaContext& context) {
  const CudaContext::Scope scope(context);
  return cudaDeviceSynchronize();
}

GpuInfo usable_gpu(int device) {
  const CudaInfo info = cuda_info();
  if (!info.problem.empty()) throw ResourceError(info.problem);
  if (device >= std::ssize(info.gpus)) {
    throw InvalidValue(str_cat("device is cuda:", device, ", but this process sees ", info.gpus.size(),
                               " GPUs; pass a lower index, or change CUDA_VISIBLE_DEVICES"));
  }
  const GpuInfo& gpu = info.gpus[device];
  if (!gpu.problem.empty()) throw ResourceError(str_cat("cannot use ", gpu.name, ": ", gpu.problem));
  return gpu;
}

class DeviceBackend final : public CudaBackend {
 public:
  DeviceBackend(int device, std::optional<i64> num_sms)
      : gpu_(usable_gpu(device)), context_(std::make_shared<CudaContext>(device)), wanted_sms_(num_sms) {
    const CudaContext::Scope scope(*context_);
    config_.bulk = env_number("FERRY_CUDA_BULK", 0).value_or(1) != 0;
    check_cuda(cudaDeviceGetAttribute(&config_.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
               "read the GPU's shared memory size");
    if (const auto cap = env_number("FERRY_TEST_SHARED_BYTES", kLeastSharedBytes))
      config_.shared_bytes = static_cast<i32>(min<double>(*cap, config_.shared_bytes));
    for (const void* kernel : all_kernels()) load(kernel);
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    own_stream_.reset(stream);
    for (Event* event : {&last_call_, &last_captured_call_, &marker_}) *event = make_event();
  }

  ~DeviceBackend() override {
    const CudaContext::Scope scope(*context_);
    control_block_.reset();
    own_stream_.reset();
    for (Event* event : {&last_call_, &last_captured_call_, &marker_}) event->reset();
  }

  [[nodiscard]] i64 default_ring_bytes() const override { return kDefaultRingBytes; }
  [[nodiscard]] std::string gpu_id() const override { return gpu_.uuid; }
  Mapping create_window(i64 bytes) override { return create_device_memory(context_, bytes); }
  Mapping create_sleeping_window(i64 head_bytes, i64 /*bytes*/) override { return create_window(head_bytes); }

  std::shared_ptr<std::byte> map_window(const Descriptor& handle, i64 bytes) override {
    return map_device_memory(context_, handle, bytes);
  }

  std::shared_ptr<std::byte> map_fabric_window(const std::string& handle, i64 bytes) override {
    return map_fabric_memory(context_, handle, bytes);
  }

  void start(DeviceComm& comm, int ranks_on_gpu, InterruptCheck while_waiting) override {
    most_sms_ = most_sms(gpu_.sms, ranks_on_gpu);
    // Two calls that wait must leave a few SMs to the kernels that they wait for. More than two ranks on a
    // card could fill it with the calls of two exchanges.
    constexpr int kSpareSms = 4;
    const int half = (gpu_.sms - kSpareSms) / 2;
    decoding_sms_ = ranks_on_gpu > 2 ? kDefaultSms : std::clamp(half, kDefaultSms, kDefaultDecodingSms);
    while_waiting_ = std::move(while_waiting);
    is_large_ = comm.ranks > kMaxNodeRanks;

    control_block_ = pin(reinterpret_cast<std::byte*>(comm.control_block), sizeof(ControlBlock));
    comm.control_block = reinterpret_cast<ControlBlock*>(control_block_.get());
  }

  // A graph holds the kernels that it was captured with.
  [[nodiscard]] bool can_span_nodes() const override { return across_nodes_ || last_capture_ == 0; }
  [[nodiscard]] std::string pci_address() const override { return gpu_.pci_address; }
  [[nodiscard]] bool runs_on_host() const override { return false; }

  std::shared_ptr<std::byte> pin(std::byte* memory, i64 bytes) override {
    const CudaContext::Scope scope(*context_);
    check_cuda(cudaHostRegister(memory, bytes, cudaHostRegisterMapped), "pin host memory");
    const std::shared_ptr<void> pinned(memory, [context = context_](void* host) {
      const CudaContext::Scope unpinning(*context);
      (void)cudaHostUnregister(host);
    });
    void* mapped = nullptr;
    check_cuda(cudaHostGetDevicePointer(&mapped, memory, 0), "map host memory");
    return {pinned, static_cast<std::byte*>(mapped)};
  }

  [[nodiscard]] std::shared_ptr<void> make_current() const override {
    return std::make_shared<CudaContext::Scope>(*context_);
  }

  void use_network(const NetContext* /*net*/, bool runs_across_nodes) override {
    across_nodes_ = runs_across_nodes;
  }

  void fill(void* to, u8 value, i64 bytes) override {
    const CudaContext::Scope scope(*context_);
    check_cuda(cudaMemsetAsync(to, value, bytes, own_stream_.get()), "fill a part of the window");
    check_cuda(cudaStreamSynchronize(own_stream_.get()), "fill a part of the window");
  }

  void copy(void* to, const void* from, i64 bytes) override {
    const CudaContext::Scope scope(*context_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own_stream_.get()), "write to the window");
    check_cuda(cudaStreamSynchronize(own_stream_.get()), "write to the window");
  }

  void replace_pages(Mapping& window, Mapping fresh) override { replace_device_pages(window, fresh); }

  // Unlike `cudaFree`, unmapping does not wait for the kernels that use the memory.
  std::shared_ptr<std::byte> retain(std::shared_ptr<std::byte> window) override {
    retained_ = true;
    return {window.get(), [window, context = context_, process = ::getpid()](std::byte*) {
              if (process == ::getpid()) (void)synchronize(*context);
            }};
  }

  void call(const Launch& launch, FunctionRef<void()> steps) override {
    const CudaContext::Scope scope(*context_);
    cudaStream_t stream = as_stream(launch.stream);
    // A stream that is to follow a capture joins it only by waiting for it.
    if (launch.allocation_stream && capture_of(as_stream(*launch.allocation_stream)) != 0)
      follow_allocations(launch);
    const u64 capture = capture_of(stream);
    capturing_ = capture != 0;
    // An event recorded outside a capture, or in another one, cannot be waited for inside it.
    cudaEvent_t last = capturing_ ? last_captured_call_.get() : last_call_.get();
    if (capturing_ ? std::exchange(last_capture_, capture) == capture : !is_last_stream(stream)) {
      check_cuda(cudaStreamWaitEvent(stream, last), "order a call after the one before");
    }
    try {
      steps();
    } catch (...) {
      (void)cudaEventRecord(last, stream);
      throw;
    }
    // Every call records this. Leaving it out gains under 1 microsecond on two ranks of an H200.
    check_cuda(cudaEventRecord(last, stream), "record the end of a call");
  }

  void run(const BarrierStep& step, const Launch& launch) override {
    (needs_network_kernels() ? launch_barrier<true> : launch_barrier<false>)(step, config_for(launch));
  }

  void zero(void* first, i64 pitch, i64 bytes, i64 runs, const Launch& launch) override {
    check_cuda(cudaMemset2DAsync(first, pitch, 0, bytes, runs, as_stream(launch.stream)),
               "zero an output's padding");
  }

  void allocate(Tensor& tensor, const Launch& launch) override {
    cudaStream_t stream = as_stream(launch.stream);
    check_cuda(cudaMallocAsync(&tensor.data, max<i64>(tensor.span_bytes(), 1), stream), "allocate an output");
    tensor.owner = std::shared_ptr<void>(tensor.data, [context = context_, stream](void* data) {
      const CudaContext::Scope scope(*context);
      (void)cudaFreeAsync(data, stream);
    });
  }

  void follow_allocations(const Launch& launch) override {
    if (!launch.allocation_stream || *launch.allocation_stream == launch.stream) return;
    check_cuda(cudaEventRecord(marker_.get(), as_stream(*launch.allocation_stream)), "mark an allocation");
    check_cuda(cudaStreamWaitEvent(as_stream(launch.stream), marker_.get()), "wait for an allocation");
  }

  [[nodiscard]] bool capturing() const override { return capturing_; }

  [[nodiscard]] bool is_captured(void* stream) const override {
    const CudaContext::Scope scope(*context_);
    return capture_of(as_stream(stream)) != 0;
  }

  void wait_for(FunctionRef<bool()> ready, const Launch& launch) override {
    poll(ready, [&] { (void)is_complete(cudaStreamQuery(as_stream(launch.stream))); });
  }

  void drain(void* stream) override {
    const CudaContext::Scope scope(*context_);
    if (is_captured(stream)) {
      throw InvalidValue("cannot wait for the device during CUDA graph capture; do it after the capture");
    }
    check_cuda(cudaEventRecord(marker_.get(), as_stream(stream)), "mark a stream");
    await(marker_);
    await(last_call_);
  }

  void drain_window() override {
    const CudaContext::Scope scope(*context_);
    await(last_call_);
    if (last_capture_ == 0 && !retained_) return;
    // That work may be on any stream. Another thread waits for it, so that this one can be interrupted.
    std::packaged_task<cudaError_t()> task([context = context_] { return synchronize(*context); });
    std::future<cudaError_t> result = task.get_future();
    std::thread waiter(std::move(task));
    try {
      poll([&] { return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }, [] {});
    } catch (...) {
      waiter.detach();
      throw;
    }
    waiter.join();
    check_cuda(result.get(), "wait for the work that uses the window");
  }

  [[nodiscard]] int num_sms() const override { return config_for({}).sms; }

  [[nodiscard]] LaunchConfig config_for(const Launch& launch) const override {
    LaunchConfig config = config_;
    config.stream = launch.stream;
    const std::optional<i64> budget = launch.num_sms ? launch.num_sms : wanted_sms_;
    config.sms = static_cast<i32>(min<i64>(budget.value_or(kDefaultSms), most_sms_));
    config.decoding_sms = static_cast<i32>(min<i64>(budget.value_or(decoding_sms_), most_sms_));
    return config;
  }

  [[nodiscard]] bool runs_across_nodes() const override { return across_nodes_; }
  [[nodiscard]] bool needs_network_kernels() const override { return across_nodes_ || is_large_; }

 private:
  // Loads a kernel into the context, and lets it use the shared memory that its static variables leave. A
  // first launch would load it under the context's lock, and could then wait for a kernel that is waiting for
  // a peer.
  void load(const void* kernel) {
    cudaFuncAttributes attributes{};
    const cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction ||
        result == cudaErrorUnsupportedPtxVersion || result == cudaErrorJitCompilationDisabled ||
        result == cudaErrorJitCompilerNotFound) {
      (void)cudaGetLastError();
      throw ResourceError(str_cat(gpu_.name, " is sm_", gpu_.major, gpu_.minor,
                                  ", and this build has code for ", FERRY_CUDA_ARCHITECTURES,
                                  "; install Ferry again with CUDAARCHS=", gpu_.major, gpu_.minor));
    }
    check_cuda(result, "load Ferry's kernels");
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    config_.shared_bytes - static_cast<i32>(attributes.sharedSizeBytes)),
               "load Ferry's kernels");
    // By the code that was loaded, since a GPU also runs what was compiled for an older one.
    config_.has_dependent_launch = attributes.ptxVersion >= 90;
  }

  // 0 if the stream is not being captured.
  static u64 capture_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "look at the stream");
    return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
  }

  // Handles are used again for new streams, and ids are not.
  bool is_last_stream(cudaStream_t stream) {
    unsigned long long id = 0;
    check_cuda(cudaStreamGetId(stream, &id), "look at the stream");
    return std::exchange(last_stream_, id) == id;
  }

  static bool is_complete(cudaError_t result) {
    if (result != cudaErrorNotReady) check_cuda(result, "wait for the GPU");
    return result == cudaSuccess;
  }

  void await(const Event& event) const {
    poll([&] { return is_complete(cudaEventQuery(event.get())); }, [] {});
  }

  // Spins at first, because the GPU stands idle from the moment that a count is ready until the host sees it.
  void poll(FunctionRef<bool()> ready, FunctionRef<void()> now_and_then) const {
    constexpr double kSpinSeconds = 0.02;
    const auto start = Clock::now();
    for (auto last_check = start; !ready();) {
      if (seconds_since(start) < kSpinSeconds) {
        std::this_thread::yield();
        continue;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(20));
      if (Clock::now() - last_check < kWaitSlice) continue;
      while_waiting_();
      now_and_then();
      last_check = Clock::now();
    }
  }

  GpuInfo gpu_;
  std::shared_ptr<CudaContext> context_;
  std::optional<i64> wanted_sms_;
  i32 decoding_sms_ = 0;
  i32 most_sms_ = 0;
  LaunchConfig config_;
  InterruptCheck while_waiting_;
  std::shared_ptr<std::byte> control_block_;
  Stream own_stream_{nullptr, cudaStreamDestroy};
  Event last_call_{nullptr, cudaEventDestroy};
  Event last_captured_call_{nullptr, cudaEventDestroy};
  Event marker_{nullptr, cudaEventDestroy};
  u64 last_capture_ = 0;
  std::optional<u64> last_stream_;  // of the last call outside a capture
  bool capturing_ = false;
  std::atomic<bool> retained_ = false;
  bool across_nodes_ = false;
  bool is_large_ = false;  // for one node's kernels, even if all other nodes are masked
};

}  // namespace

}  // namespace gpu

std::unique_ptr<Backend> make_cuda_backend(int device, std::optional<i64> num_sms) {
  return std::make_unique<gpu::DeviceBackend>(device, num_sms);
}

}  // namespace ferry
