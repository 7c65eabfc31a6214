// The private module `ferry._native`. It translates; python/ferry is the API.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "buffer_calls.h"
#include "call.h"
#include "constants.h"
#include "extras.h"
#include "ferry/ferry.h"
#include "interpreter_lock.h"
#include "plain_calls.h"
#include "python_objects.h"
#include "reports.h"
#include "segments.h"
#include "tensor_caster.h"
#include "tensor_reader.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ferry {
namespace {

using MaybeTensor = std::optional<Tensor>;
using MaybeInt = std::optional<std::int64_t>;

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(python_error_of(error));
  }
}

// Only the main thread handles signals, and another might not get the lock back while Python shuts down.
InterruptCheck signal_check() {
  const auto main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return [main_thread] {
    if (PyThread_get_thread_ident() != main_thread || !nb::is_alive()) return;
    const Locked locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
}

// `group` is a `ferry.Group`, which outlives the result.
Group group_of(nb::handle group) {
  return {nb::cast<int>(group.attr("rank")), nb::cast<int>(group.attr("size")),
          [group](const std::string& blob) {
            const Locked locked;
            std::vector<std::string> blobs;
            for (const nb::handle each : group.attr("all_gather")(nb::bytes(blob.data(), blob.size()))) {
              const auto bytes = nb::cast<nb::bytes>(each);
              blobs.emplace_back(bytes.c_str(), bytes.size());
            }
            return blobs;
          }};
}

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_static("from_env",
                  [] {
                    const InterruptCheck check = signal_check();
                    const Unlocked unlocked;
                    return Group::from_env(check);
                  })
      .def_static("from_ticket", [](const std::string& ticket,
                                    int rank) { return Group::from_ticket(ticket, rank, signal_check()); })
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def("all_gather", [](const Group& group, const nb::bytes& blob) {
        const std::string own(blob.c_str(), blob.size());
        std::vector<std::string> blobs;
        {
          const Unlocked unlocked;
          blobs = group.all_gather(own);
        }
        nb::list result;
        for (const std::string& each : blobs) result.append(nb::bytes(each.data(), each.size()));
        return result;
      });
}

void bind_arguments(nb::module_& module) {
  using Lists = std::vector<std::vector<std::int32_t>>;
  nb::class_<Seats>(module, "Seats")
      .def(nb::init<Lists, Lists>())
      .def_ro("experts", &Seats::experts)
      .def_ro("shares", &Seats::shares);

  nb::class_<ExchangeOptions>(module, "ExchangeOptions")
      .def("__init__",
           [](ExchangeOptions* self) { new (self) ExchangeOptions{.interrupt_check = signal_check()}; })
      .def_rw("num_experts", &ExchangeOptions::num_experts)
      .def_rw("hidden", &ExchangeOptions::hidden)
      .def_rw("topk", &ExchangeOptions::topk)
      .def_rw("max_tokens", &ExchangeOptions::max_tokens)
      .def_rw("expert_ranks", &ExchangeOptions::expert_ranks)
      .def_rw("placement", &ExchangeOptions::placement)
      .def_rw("ring_bytes", &ExchangeOptions::ring_bytes, nb::arg().none())
      .def_rw("arena_bytes", &ExchangeOptions::arena_bytes)
      .def_rw("num_sms", &ExchangeOptions::num_sms, nb::arg().none())
      .def_rw("timeout_seconds", &ExchangeOptions::timeout_seconds, nb::arg().none())
      .def_rw("auto_mask", &ExchangeOptions::auto_mask)
      .def_rw("shrink", &ExchangeOptions::shrink)
      .def_rw("refusal", &ExchangeOptions::refusal)
      .def_prop_rw(
          "cuda_index", [](const ExchangeOptions& self) { return self.device.cuda_index; },
          [](ExchangeOptions& self, int index) { self.device = {index}; });

  nb::class_<Payload>(module, "Payload")
      .def(
          "__init__",
          [](Payload* self, const Tensor& x, const MaybeTensor& scales, int cast, bool column_major,
             const MaybeTensor& out, const MaybeTensor& out_scales, std::optional<float> global_scale,
             const MaybeTensor& global_scale_tensor) {
            new (self) Payload{x,          scales,       static_cast<Cast>(cast), column_major, out,
                               out_scales, global_scale, global_scale_tensor};
          },
          "x"_a, "scales"_a.none(), "cast"_a, "column_major"_a, "out"_a.none(), "out_scales"_a.none(),
          "global_scale"_a.none(), "global_scale_tensor"_a.none());

  nb::class_<ReadySignals>(module, "ReadySignals")
      .def(
          "__init__",
          [](ReadySignals* self, const Tensor& signals, MaybeInt block_rows, std::int64_t threshold) {
            new (self) ReadySignals{signals, block_rows, threshold};
          },
          "signals"_a, "block_rows"_a.none(), "threshold"_a);

  nb::class_<Hook>(module, "Hook").def(nb::init<>());

  nb::class_<Routing>(module, "Routing")
      .def(
          "__init__",
          [](Routing* self, const Tensor& ids, const MaybeTensor& weights, int layout, std::int64_t align,
             MaybeInt capacity, bool drop, MaybeInt num_experts, const RoutingExtras* extras) {
            new (self) Routing{ids,
                               weights,
                               static_cast<Layout>(layout),
                               align,
                               capacity,
                               drop,
                               num_experts,
                               extras == nullptr ? RoutingExtras{} : *extras};
          },
          "ids"_a, "weights"_a.none(), "layout"_a, "align"_a, "capacity"_a.none(), "drop"_a,
          "num_experts"_a.none(), "extras"_a.none() = nb::none());

  nb::class_<CombineOptions>(module, "CombineOptions")
      .def(
          "__init__",
          [](CombineOptions* self, std::vector<Tensor> biases, bool weighted, const MaybeTensor& out,
             const std::optional<ReadySignals>& ready, const CombineExtras* extras, bool node_sums) {
            new (self) CombineOptions{std::move(biases), weighted, out, ready,
                                      extras == nullptr ? CombineExtras{} : *extras};
            self->extras.node_sums = node_sums;
          },
          "biases"_a, "weighted"_a, "out"_a.none(), "ready"_a.none(), "extras"_a.none() = nb::none(),
          "node_sums"_a = true);
}

// Bytes of the window: a NumPy array on the CPU, a DLPack capsule on a GPU.
template <class Find>
nb::object window_bytes(const Find& find) {
  Tensor block;
  {
    const Unlocked unlocked;
    block = find();
  }
  const nb::capsule owner(new Tensor(block), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const auto size = static_cast<std::size_t>(block.span_bytes());
  if (!block.device.is_cuda())
    return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(block.data, {size}, owner));
  return nb::cast(nb::ndarray<std::uint8_t>(block.data, {size}, owner, {}, nb::dtype<std::uint8_t>(),
                                            nb::device::cuda::value, block.device.cuda_index));
}

void bind_exchange(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocked_call;
  nb::class_<Exchange>(module, "Exchange")
      .def("__init__",
           [](Exchange* self, nb::handle python_group, const ExchangeOptions& options) {
             const Group group = group_of(python_group);
             const Unlocked unlocked;
             new (self) Exchange(group, options);
           })
      .def("dispatch",
           [](Exchange& self, const Payload& payload, const Routing& routing, nb::handle scope) {
             const Call call(scope);
             const Unlocked unlocked;
             Dispatched got = self.dispatch(payload, routing, call.launch);
             return std::pair(std::move(got.route), std::move(got.host_counts));
           })
      .def("dispatch_along",
           [](Exchange& self, const Payload& payload, const Route& route, nb::handle scope) {
             const Call call(scope);
             const Unlocked unlocked;
             self.dispatch(payload, route, call.launch);
           })
      .def("combine",
           [](Exchange& self, const Tensor& rows, const Route& route, const CombineOptions& options,
              nb::handle scope) {
             const Call call(scope);
             const Unlocked unlocked;
             self.combine(rows, route, options, call.launch);
           })
      .def(
          "list_experts",
          [](Exchange& self, const Tensor& map, const MaybeTensor& probs, const Tensor& ids,
             const MaybeTensor& weights, nb::handle scope) {
            const Call call(scope);
            const Unlocked unlocked;
            self.list_experts({map, probs, ids, weights}, call.launch);
          },
          "map"_a, "probs"_a.none(), "ids"_a, "weights"_a.none(), "scope"_a)
      .def("receive",
           [](Exchange& self, nb::handle scope) {
             const Call call(scope);
             const Unlocked unlocked;
             self.receive(*call.launch.hook, call.launch);
           })
      .def(
          "barrier",
          [](Exchange& self, std::uintptr_t stream, int gradients) {
            self.barrier(
                {.stream = std::bit_cast<void*>(stream), .gradients = static_cast<Gradients>(gradients)});
          },
          "stream"_a, "gradients"_a = 0, unlocked_call)
      .def("arena_bytes",
           [](Exchange& self, std::int64_t bytes) {
             return window_bytes([&] { return self.empty(DType::kUInt8, {bytes}); });
           })
      .def("in_arena", &Exchange::in_arena, unlocked_call)
      .def("expert_load",
           [](const Exchange& self) { return window_bytes([&] { return self.counters().expert_load; }); })
      .def(
          "wait_nanoseconds",
          [](const Exchange& self) { return window_bytes([&] { return self.counters().wait_nanoseconds; }); })
      .def(
          "check", [](Exchange& self, std::uintptr_t stream) { self.check(std::bit_cast<void*>(stream)); },
          unlocked_call)
      .def(
          "refuse",
          [](Exchange& self, const std::string& reason, std::uintptr_t stream) {
            self.refuse(reason, std::bit_cast<void*>(stream));
          },
          unlocked_call)
      .def(
          "mask",
          [](Exchange& self, const std::vector<std::int64_t>& ranks, std::uintptr_t stream) {
            self.mask(ranks, std::bit_cast<void*>(stream));
          },
          unlocked_call)
      .def(
          "admit",
          [](Exchange& self, std::uintptr_t stream) { return self.admit(std::bit_cast<void*>(stream)); },
          unlocked_call)
      .def(
          "place",
          [](Exchange& self, const Seats& placement, std::uintptr_t stream) {
            self.place(placement, std::bit_cast<void*>(stream));
          },
          unlocked_call)
      .def(
          "mark_left_out",
          [](Exchange& self, const Tensor& status, std::uintptr_t stream) {
            self.mark_left_out(status, {.stream = std::bit_cast<void*>(stream)});
          },
          unlocked_call)
      .def(
          "left_out",
          [](Exchange& self, std::uintptr_t stream) { return self.left_out(std::bit_cast<void*>(stream)); },
          unlocked_call)
      .def(
          "take_back",
          [](Exchange& self, const std::vector<std::int64_t>& ranks, std::uint64_t reached,
             std::uint64_t required, std::uintptr_t stream) {
            self.take_back(ranks, {reached, required}, std::bit_cast<void*>(stream));
          },
          unlocked_call)
      .def("masked", &Exchange::masked, unlocked_call)
      .def("network",
           [](const Exchange& self) {
             const Unlocked unlocked;
             const NetworkReport report = self.network();
             return std::tuple(report.nodes, report.why_apart, report.nic, report.bytes_sent, report.is_rdma,
                               report.uses_gpudirect, report.why_staged);
           })
      .def("close", &Exchange::close, unlocked_call)
      .def("finish_if_idle", &Exchange::finish_if_idle, unlocked_call)
      .def_prop_ro("name", &Exchange::name)
      .def_prop_ro("ticket", &Exchange::ticket)
      .def_prop_ro("placement", &Exchange::placement)
      .def_prop_ro("local_experts", &Exchange::local_experts)
      .def_prop_ro("num_sms", &Exchange::num_sms)
      .def_prop_ro("window_bytes", &Exchange::window_bytes);
}

}  // namespace
}  // namespace ferry

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // an exchange in a module global rightly lives until exit
  nb::register_exception_translator(ferry::translate_error);
  ferry::bind_constants(module);
  ferry::bind_group(module);
  nb::class_<ferry::TensorAdapter>(module, "TensorAdapter").def(nb::init<nb::handle, int, bool>());
  ferry::bind_route(module);
  ferry::bind_extras(module);
  ferry::bind_arguments(module);
  ferry::bind_exchange(module);
  ferry::bind_tensor_reader(module);
  ferry::bind_plain_calls(module);
  ferry::bind_buffer_calls(module);
  ferry::bind_segments(module);
  ferry::bind_reports(module);
}
