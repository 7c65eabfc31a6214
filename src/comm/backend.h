#pragma once

#include <memory>
#include <string>

#include "core/function_ref.h"
#include "ferry/error.h"
#include "ferry/exchange.h"
#include "memory/mapping.h"
#include "protocol/device_comm.h"

namespace ferry {

struct NetContext;

// The memory, streams and waits of one kind of device. A failed step is reported in the control block, and
// not thrown.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Set-up, in this order.
  [[nodiscard]] virtual i64 default_ring_bytes() const = 0;
  [[nodiscard]] virtual std::string gpu_id() const = 0;  // the same text for ranks that share a GPU
  virtual Mapping create_window(i64 bytes) = 0;
  // Stands in for a window of `bytes` during a sleep. On a GPU only its first `head_bytes` exist. On the host
  // the rest takes memory as it is touched.
  virtual Mapping create_sleeping_window(i64 head_bytes, i64 bytes) = 0;
  virtual std::shared_ptr<std::byte> map_window(const Descriptor& handle, i64 bytes) = 0;
  virtual std::shared_ptr<std::byte> map_fabric_window(const std::string& /*handle*/, i64 /*bytes*/) {
    throw ResourceError("only GPUs have fabric handles");
  }

  // Points `comm.control_block` where steps can reach it. `while_waiting` is called during long waits on the
  // host, and may throw.
  virtual void start(DeviceComm& comm, int ranks_on_gpu, InterruptCheck while_waiting) = 0;

  // Across nodes. Steps that do not run on the host reach its memory at the address that `pin` returns, for
  // as long as that is held.
  [[nodiscard]] virtual bool can_span_nodes() const { return true; }
  [[nodiscard]] virtual std::string pci_address() const { return {}; }
  [[nodiscard]] virtual bool runs_on_host() const { return true; }
  virtual std::shared_ptr<std::byte> pin(std::byte* /*memory*/, i64 /*bytes*/) { return nullptr; }
  // While this is held, the thread's CUDA calls go to the backend's GPU. UCX makes some as it is set up.
  [[nodiscard]] virtual std::shared_ptr<void> make_current() const { return nullptr; }
  virtual void use_network(const NetContext* net, bool runs_across_nodes) = 0;  // no step may be queued

  // These work on windows, from the host, and have ended when they return. No step may be queued.
  virtual void fill(void* to, u8 value, i64 bytes) = 0;
  virtual void copy(void* to, const void* from, i64 bytes) = 0;
  virtual void replace_pages(Mapping& window, Mapping fresh) = 0;  // the window keeps its address

  // A reference for the caller's tensors. It lets go of `window` only once the caller's own work has ended.
  virtual std::shared_ptr<std::byte> retain(std::shared_ptr<std::byte> window) { return window; }

  // Runs `steps`, ordered after this exchange's earlier calls.
  virtual void call(const Launch& launch, FunctionRef<void()> steps) = 0;

  // Only inside `call`.
  virtual void run(const BarrierStep& step, const Launch& launch) = 0;
  // Zeroes `bytes` in each of `runs` places that lie `pitch` bytes apart.
  virtual void zero(void* first, i64 pitch, i64 bytes, i64 runs, const Launch& launch) = 0;
  virtual void allocate(Tensor& tensor, const Launch& launch) = 0;
  virtual void follow_allocations(const Launch& /*launch*/) {}
  [[nodiscard]] virtual bool capturing() const { return false; }

  [[nodiscard]] virtual bool is_captured(void* /*stream*/) const { return false; }

  // Waits until `ready`, which a queued step will bring about.
  virtual void wait_for(FunctionRef<bool()> /*ready*/, const Launch& /*launch*/) {}

  // Waits for every call queued so far, and for the work on `stream`.
  virtual void drain(void* /*stream*/) {}

  // Waits for all that may be using the window: calls, graph replays, and work on tensors that were handed
  // out.
  virtual void drain_window() {}

  [[nodiscard]] virtual int num_sms() const { return 0; }
};

std::unique_ptr<Backend> make_cpu_backend();

// Throws `ResourceError` if this build, the driver or the card cannot run it.
std::unique_ptr<Backend> make_cuda_backend(int device, std::optional<i64> num_sms);

}  // namespace ferry
