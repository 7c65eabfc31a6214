#include "comm/cpu/backend.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "core/text.h"
#include "core/threads.h"
#include "ferry/error.h"

namespace ferry {
namespace cpu {
namespace {

// A launcher that pins each rank to a core leaves it one; then the machine's count is the one that matters.
int cores_for_the_job() {
  const int own = allowed_cores().value_or(1);
  return own > 1 ? own : static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
}

class HostBackend final : public CpuBackend {
 public:
  [[nodiscard]] const Waiting& waiting() const override { return waiting_; }
  [[nodiscard]] i64 default_ring_bytes() const override { return 3 << 20; }
  [[nodiscard]] std::string gpu_id() const override { return {}; }
  Mapping create_window(i64 bytes) override { return create_host_memory("ferry-window", bytes); }

  Mapping create_sleeping_window(i64 /*head_bytes*/, i64 bytes) override {
    return create_sparse_host_memory("ferry-window", bytes);
  }

  std::shared_ptr<std::byte> map_window(const Descriptor& handle, i64 bytes) override {
    return map_host_memory(handle, bytes);
  }

  void replace_pages(Mapping& window, Mapping fresh) override { replace_host_pages(window, fresh); }
  void fill(void* to, u8 value, i64 bytes) override { std::memset(to, value, bytes); }
  void copy(void* to, const void* from, i64 bytes) override { std::memcpy(to, from, bytes); }

  void start(DeviceComm& comm, int /*ranks_on_gpu*/, InterruptCheck while_waiting) override {
    ranks_ = comm.ranks;
    waiting_.while_waiting = std::move(while_waiting);
  }

  // Each rank's progress thread needs a core too.
  void use_network(const NetContext* net, bool /*runs_across_nodes*/) override {
    waiting_.net = net;
    waiting_.spin = (net == nullptr ? ranks_ : 2 * ranks_) <= cores_for_the_job();
  }

  void call(const Launch& /*launch*/, FunctionRef<void()> steps) override {
    const IeeeArithmetic arithmetic;
    steps();
  }

  void run(const BarrierStep& step, const Launch& /*launch*/) override {
    StepContext context(step.comm, waiting_, step.header);
    if (context.announce(step.header) && !step.refuses()) {
      context.send_end_of_step();
      context.collect();
    }
    context.finish();
  }

  void zero(void* first, i64 pitch, i64 bytes, i64 runs, const Launch& /*launch*/) override {
    for (i64 run = 0; run < runs; ++run) std::memset(static_cast<std::byte*>(first) + run * pitch, 0, bytes);
  }

  void allocate(Tensor& tensor, const Launch& /*launch*/) override {
    constexpr i64 kAlignment = 64;
    const i64 bytes = round_up(tensor.span_bytes() + 1, kAlignment);
    tensor.data = std::aligned_alloc(kAlignment, bytes);
    if (tensor.data == nullptr) throw ResourceError("no memory for an output of " + bytes_text(bytes));
    tensor.owner = std::shared_ptr<void>(tensor.data, [](void* data) { std::free(data); });
  }

 private:
  Waiting waiting_;
  int ranks_ = 1;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<cpu::HostBackend>(); }

}  // namespace ferry
