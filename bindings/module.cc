// The private module `ferry._native`. It translates; python/ferry is the API.

#include "module.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ferry/ferry.h"
#include "interpreter_lock.h"
#include "python_objects.h"
#include "tensor_caster.h"

namespace nb = nanobind;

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
                    return unlocked([&] { return Group::from_env(check); });
                  })
      .def_static("from_ticket", [](const std::string& ticket,
                                    int rank) { return Group::from_ticket(ticket, rank, signal_check()); })
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def("all_gather", [](const Group& group, const nb::bytes& blob) {
        const std::string own(blob.c_str(), blob.size());
        nb::list result;
        for (const std::string& each : unlocked([&] { return group.all_gather(own); }))
          result.append(nb::bytes(each.data(), each.size()));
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
      .def_rw("max_ranks", &ExchangeOptions::max_ranks, nb::arg().none())
      .def_rw("across_nodes", &ExchangeOptions::across_nodes)
      .def_rw("refusal", &ExchangeOptions::refusal)
      .def_prop_rw(
          "cuda_index", [](const ExchangeOptions& self) { return self.device.cuda_index; },
          [](ExchangeOptions& self, int index) { self.device = {index}; });

  nb::class_<Route>(module, "Route")
      .def(nb::init<const Route&>())
      .def_prop_ro("layout", [](const Route& self) { return static_cast<int>(self.layout); })
      .def_ro("local_experts", &Route::local_experts)
      .def_ro("topk", &Route::topk)
      .def_ro("tokens", &Route::tokens)
      .def_rw("rows", &Route::rows)
      .def_ro("group_rows", &Route::group_rows)
      .def_ro("max_arrivals", &Route::max_arrivals)
      .def("by_token",
           [](Route route, int tokens) {
             route.layout = Layout::kRank;
             route.align = 1;
             route.rows = tokens;
             return route;
           })
      .def("following", [](Route route, const Tensor& arrivals, std::int64_t source_stride) {
        route.checks =
            std::make_shared<RouteChecks>(RouteChecks{.arrivals = arrivals, .source_stride = source_stride});
        return route;
      });
}

// Bytes of the window: a NumPy array on the CPU, a DLPack capsule on a GPU.
template <class Find>
nb::object window_bytes(const Find& find) {
  const Tensor block = unlocked(find);
  const nb::capsule owner(new Tensor(block), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const auto size = static_cast<std::size_t>(block.span_bytes());
  if (!block.device.is_cuda())
    return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(block.data, {size}, owner));
  return nb::cast(nb::ndarray<std::uint8_t>(block.data, {size}, owner, {}, nb::dtype<std::uint8_t>(),
                                            nb::device::cuda::value, block.device.cuda_index));
}

void bind_window_view(nb::module_& module) {
  nb::class_<WindowView>(module, "WindowView")
      .def_prop_ro("key",
                   [](const WindowView& self) {
                     const Tensor& tensor = self.tensor;
                     return std::tuple(reinterpret_cast<std::uintptr_t>(tensor.data),
                                       static_cast<int>(tensor.dtype), tensor.shape[0], tensor.shape[1],
                                       tensor.shape[2]);
                   })
      .def("bytes", [](const WindowView& self) { return window_bytes([&] { return self.tensor; }); });
}

// Binds a method that takes a stream last, which Python passes as a number. It releases the interpreter lock.
template <class... Argument, class Method>
auto on_stream(Method method) {
  return [method](Exchange& self, const Argument&... arguments, std::uintptr_t stream) {
    return unlocked([&] { return std::invoke(method, self, arguments..., as_stream(stream)); });
  };
}

void bind_exchange(nb::module_& module) {
  using Ranks = std::vector<std::int64_t>;
  const nb::call_guard<Unlocked> unlocked_call;
  const auto any = nb::arg().none();
  nb::class_<Exchange>(module, "Exchange")
      .def("__init__",
           [](Exchange* self, nb::handle python_group, const ExchangeOptions& options) {
             const Group group = group_of(python_group);
             unlocked([&] { new (self) Exchange(group, options); });
           })
      .def(
          "list_experts",
          [](Exchange& self, const Tensor& map, const MaybeTensor& probs, const Tensor& ids,
             const MaybeTensor& weights, MaybeInt num_sms, std::uintptr_t stream) {
            self.list_experts({map, probs, ids, weights}, {.stream = as_stream(stream), .num_sms = num_sms});
          },
          any, any, any, any, any, any, unlocked_call)
      .def(
          "receive",
          [](Exchange& self, const Hook& hook, MaybeInt num_sms, std::uintptr_t stream) {
            self.receive(hook, {.stream = as_stream(stream), .num_sms = num_sms});
          },
          nb::arg(), any, nb::arg(), unlocked_call)
      .def("reduce", on_stream<Tensor, Route, Tensor, Tensor>(
                         [](Exchange& self, const Tensor& rows, const Route& route, const Tensor& arrivals,
                            const Tensor& out,
                            void* stream) { self.reduce(rows, route, arrivals, out, {.stream = stream}); }))
      .def("barrier", on_stream<Gradients>([](Exchange& self, Gradients gradients, void* stream) {
             self.barrier({.stream = stream, .gradients = gradients});
           }))
      .def("arena_bytes",
           [](Exchange& self, std::int64_t bytes) {
             return window_bytes([&] { return self.empty(DType::kUInt8, {bytes}); });
           })
      .def(
          "combine_buffer",
          [](Exchange& self, const Route& route, int dtype, std::int64_t hidden) {
            return WindowView{self.combine_buffer(route, static_cast<DType>(dtype), hidden)};
          },
          unlocked_call)
      .def("in_arena", &Exchange::in_arena, unlocked_call)
      .def("expert_load",
           [](const Exchange& self) { return window_bytes([&] { return self.counters().expert_load; }); })
      .def(
          "wait_nanoseconds",
          [](const Exchange& self) { return window_bytes([&] { return self.counters().wait_nanoseconds; }); })
      .def("check", on_stream<>(&Exchange::check))
      .def("refuse", on_stream<std::string>(&Exchange::refuse))
      .def("mask", on_stream<Ranks>(&Exchange::mask))
      .def("admit", on_stream<>(&Exchange::admit))
      .def("sleep", on_stream<>(&Exchange::sleep))
      .def("wake", on_stream<>(&Exchange::wake))
      .def_prop_ro("is_asleep", &Exchange::is_asleep)
      .def("place", on_stream<Seats>(&Exchange::place))
      .def("mark_left_out", on_stream<Tensor>([](Exchange& self, const Tensor& status, void* stream) {
             self.mark_left_out(status, {.stream = stream});
           }))
      .def("left_out", on_stream<>(&Exchange::left_out))
      .def("take_back",
           on_stream<Ranks, std::uint64_t, std::uint64_t>(
               [](Exchange& self, const Ranks& ranks, std::uint64_t reached, std::uint64_t required,
                  void* stream) { self.take_back(ranks, {reached, required}, stream); }))
      .def("masked", &Exchange::masked, unlocked_call)
      .def("network",
           [](const Exchange& self) {
             const NetworkReport report = unlocked([&] { return self.network(); });
             return std::tuple(report.nodes, report.why_apart, report.nic, report.bytes_sent, report.is_rdma,
                               report.uses_gpudirect, report.why_staged, report.nic_gbps);
           })
      .def("ping", &Exchange::ping, unlocked_call)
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
  ferry::bind_tensor_adapter(module);
  ferry::bind_extras(module);
  ferry::bind_arguments(module);
  ferry::bind_window_view(module);
  ferry::bind_exchange(module);
  ferry::bind_calls(module);
  ferry::bind_buffer_calls(module);
  ferry::bind_segments(module);
  ferry::bind_reports(module);
}
