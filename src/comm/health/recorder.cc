#include "comm/health/recorder.h"

#ifdef FERRY_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

#include "core/atomic.h"
#include "core/timeouts.h"
#include "ferry/error.h"

namespace ferry {
namespace {

#ifdef FERRY_NVTX
nvtxDomainHandle_t nvtx_domain() {
  static auto* const kDomain = nvtxDomainCreateA("Ferry");
  return kDomain;
}

void open_range(const char* name) {
  const nvtxEventAttributes_t range{.version = NVTX_VERSION,
                                    .size = sizeof(nvtxEventAttributes_t),
                                    .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                    .message = {.ascii = name}};
  nvtxDomainRangePushEx(nvtx_domain(), &range);
}

void close_range() { nvtxDomainRangePop(nvtx_domain()); }
#else
void open_range(const char* /*name*/) {}
void close_range() {}
#endif

}  // namespace

void record_call(ControlBlock& control_block, const CallFacts& facts, FunctionRef<void()> call) {
  const u64 serial = control_block.calls_made + 1;
  CallRecord& record = control_block.calls[serial % CallRecord::kKept];
  record = {.begin = nanoseconds_now()};
  put_text(record.name, facts.name);
  if (facts.rows != nullptr && facts.rows->dims > 0 && facts.rows->dims <= Tensor::kMaxDims) {
    record.tokens = static_cast<i32>(facts.tokens);
    record.hidden = static_cast<i32>(facts.rows->shape.at(facts.rows->dims - 1));
    record.layout = static_cast<u8>(facts.layout);
    record.dtype = static_cast<u8>(facts.rows->dtype);
    record.hooked = facts.hooked ? 1 : 0;
  }
  store_release(record.serial, serial);
  store_release(control_block.calls_made, serial);
  open_range(facts.name);

  const auto end = [&](const char* error) {
    close_range();
    put_text(record.error, error);
    store_release(record.end, nanoseconds_now());
  };
  try {
    call();
  } catch (const Error& error) {
    end(kind_of(error));
    throw;
  } catch (...) {
    end("an interrupt");
    throw;
  }
  end("");
}

// A step ended no later than now, so the least difference seen is the best. It may creep up, as clocks drift.
void align_clocks(ControlBlock& control_block, double seconds_passed) {
  constexpr double kMostDrift = 1e-4;
  if (control_block.cuda_index < 0) return;
  const u64 end =
      load_acquire(control_block.steps[StepRecord::place_of(load_acquire(control_block.finished), true)].end);
  if (end == 0) return;
  const i64 allowed =
      load_acquire(control_block.clock_offset) + static_cast<i64>(1e9 * kMostDrift * seconds_passed);
  store_release(control_block.clock_offset, min(allowed, nanoseconds_now() - static_cast<i64>(end)));
}

}  // namespace ferry
