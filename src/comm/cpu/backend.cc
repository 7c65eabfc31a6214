#include "comm/backend.h"

#include <sched.h>

#include <cstdlib>
#include <cstring>

#include "core/text.h"
#include "ferry/error.h"
#include "ops/moe/cpu_steps.h"

namespace ferry {
namespace cpu {
namespace {

// A launcher that pins each rank to a core leaves it one; then the machine's count is the one that matters.
int cores_for_the_job() {
  cpu_set_t allowed;
  const int own = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return own > 1 ? own : static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] i64 default_ring_bytes() const override { return 3 << 20; }
  [[nodiscard]] std::string gpu_id() const override { return {}; }
  Mapping create_window(i64 bytes) override { return create_host_memory("ferry-window", bytes); }

  std::shared_ptr<std::byte> map_window(const Descriptor& handle, i64 bytes) override {
    return map_host_memory(handle, bytes);
  }

  void replace_pages(Mapping& window, Mapping fresh) override { replace_host_pages(window, fresh); }
  void fill(void* to, u8 value, i64 bytes) override { std::memset(to, value, bytes); }
  void copy(void* to, const void* from, i64 bytes) override { std::memcpy(to, from, bytes); }

  void start(DeviceComm& comm, int /*ranks_on_gpu*/, InterruptCheck while_waiting) override {
    ranks_ = comm.ranks;
    metadata_bytes_ = comm.layout.slots.metadata_bytes;
    tools_.waiting.while_waiting = std::move(while_waiting);
  }

  // Each rank's progress thread needs a core too.
  void use_network(const NetContext* net, bool /*runs_across_nodes*/) override {
    tools_.waiting.net = net;
    tools_.staged_metadata.resize(net == nullptr ? 0 : ranks_ * metadata_bytes_);
    tools_.waiting.spin = (net == nullptr ? ranks_ : 2 * ranks_) <= cores_for_the_job();
  }

  void call(const Launch& /*launch*/, FunctionRef<void()> steps) override {
    const IeeeArithmetic arithmetic;
    steps();
  }

  void run(const EmptyStep& step, const Launch& /*launch*/) override {
    StepContext context(step.comm, tools_.waiting, step.header);
    if (context.announce(step.header) && !step.refuses()) {
      context.send_end_of_step();
      context.collect();
    }
    context.finish();
  }

  void run(const CountStep& step, const Launch& /*launch*/) override { count(step, tools_); }
  void run(const IndexStep& step, const Launch& /*launch*/) override { index(step, tools_); }
  void run(const DispatchStep& step, const Launch& /*launch*/) override {
    dispatch_through_rings(step, tools_);
  }
  void run(const SlotDispatchStep& step, const Launch& /*launch*/) override {
    dispatch_through_slots(step, tools_);
  }

  void run(const CombineStep& step, const Launch& /*launch*/) override {
    if (step.slot_use == SlotUse::kAlways || step.in_slots(*step.route.head))
      return combine_through_slots(step, tools_);
    combine_through_rings(step, tools_);
  }

  void run(const ShrinkStep& step, const Launch& /*launch*/) override {
    StepContext(step.comm, tools_.waiting, {.signature = {.kind = StepKind::kShrink}}, step.part).take(step);
  }

  void run(const ChecksumJob& job, const Launch& /*launch*/) override { check_route({}, job); }
  void run(const ArrivalsJob& job, const Launch& /*launch*/) override { check_route({}, job); }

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
  Tools tools_{};
  int ranks_ = 1;
  i64 metadata_bytes_ = 0;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<cpu::CpuBackend>(); }

}  // namespace ferry
