// The allocator under a `torch.cuda.MemPool` over an arena; python/ferry/_runtime/pool.py is the pool.
//
// PyTorch asks it for segments, and cuts tensors from them. It passes no pointer of ours, so the thread that
// is about to allocate says where a new segment may come from.

#include <dlfcn.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>
#include <mutex>
#include <new>

#include "ferry/exchange.h"
#include "interpreter_lock.h"
#include "module.h"

namespace nb = nanobind;

namespace ferry {
namespace {

struct ArenaBlock {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

// PyTorch's own, so that it reads and clears their errors as it does for its other segments.
struct CudaRuntime {
  int (*allocate)(void**, std::size_t) = nullptr;
  int (*release)(void*) = nullptr;

  static const CudaRuntime& of_torch() {
    static const CudaRuntime kFound = [] {
      CudaRuntime found;
      if (void* library = ::dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
        found.allocate = reinterpret_cast<decltype(allocate)>(::dlsym(library, "cudaMalloc"));
        found.release = reinterpret_cast<decltype(release)>(::dlsym(library, "cudaFree"));
      }
      return found;
    }();
    return kFound;
  }
};

// The segments that lie in arenas. Each keeps its window mapped, even after the exchange has closed.
struct ArenaSegments {
  std::mutex mutex;
  std::map<void*, std::shared_ptr<void>> owners;

  // Never destroyed: CUDA may have shut down by then.
  static ArenaSegments& all() {
    static auto* const kAll = new ArenaSegments;
    return *kAll;
  }
};

using Fallback = std::pair<std::uintptr_t, std::size_t>;  // the address and size of an ordinary segment

thread_local std::optional<ArenaBlock> only_source;  // if set, there is at most one new segment, from this
thread_local std::vector<Fallback> new_fallbacks;

void* allocate_segment(std::size_t bytes, int /*device*/, void* /*stream*/) {
  if (only_source) {
    // Null would mean that the GPU is full: PyTorch would count that, and tell its observers.
    if (bytes > only_source->bytes) throw std::bad_alloc();
    ArenaSegments& segments = ArenaSegments::all();
    const std::lock_guard lock(segments.mutex);
    only_source->bytes = 0;
    return segments.owners.emplace(only_source->memory.get(), only_source->memory).first->first;
  }
  void* memory = nullptr;
  const auto allocate = CudaRuntime::of_torch().allocate;
  if (allocate == nullptr || allocate(&memory, bytes) != 0) return nullptr;
  new_fallbacks.emplace_back(std::bit_cast<std::uintptr_t>(memory), bytes);
  return memory;
}

void release_segment(void* memory, std::size_t /*bytes*/, int /*device*/, void* /*stream*/) {
  ArenaSegments& segments = ArenaSegments::all();
  std::unique_lock lock(segments.mutex);
  const auto owner = segments.owners.extract(memory);
  lock.unlock();  // the last owner of a window waits for the GPU
  if (owner.empty()) CudaRuntime::of_torch().release(memory);
}

}  // namespace

void bind_segments(nb::module_& module) {
  nb::class_<ArenaBlock>(module, "ArenaBlock")
      .def(nb::init<>())
      .def_static(
          "largest_in",
          [](Exchange& exchange) {
            const std::int64_t bytes = exchange.arena_room();
            if (bytes == 0) return ArenaBlock{};
            return ArenaBlock{exchange.empty(DType::kUInt8, {bytes}).owner, static_cast<std::size_t>(bytes)};
          },
          nb::call_guard<Unlocked>())
      .def("part",
           [](const ArenaBlock& self, std::size_t offset, std::size_t bytes) {
             return ArenaBlock{{self.memory, static_cast<std::byte*>(self.memory.get()) + offset}, bytes};
           })
      .def_prop_ro("address",
                   [](const ArenaBlock& self) { return std::bit_cast<std::uintptr_t>(self.memory.get()); })
      .def_ro("bytes", &ArenaBlock::bytes);

  module.def("segment_functions", [] {
    return std::pair(std::bit_cast<std::uintptr_t>(&allocate_segment),
                     std::bit_cast<std::uintptr_t>(&release_segment));
  });
  module.def("can_fall_back", [] { return CudaRuntime::of_torch().allocate != nullptr; });
  module.def(
      "limit_segments", [](std::optional<ArenaBlock> source) { only_source = std::move(source); },
      nb::arg().none());
  module.def("take_fallback_segments", [] { return std::exchange(new_fallbacks, {}); });
}

}  // namespace ferry
