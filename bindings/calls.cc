// Dispatch and combine, from Python's arguments to the core. The host's time is most of a small call, so the
// usual values are read here: checks in Python would add about 40% to a small dispatch.
// ferry/_runtime/arguments.py converts or refuses the others.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "call_launch.h"
#include "ferry/error.h"
#include "interpreter_lock.h"
#include "module.h"

namespace nb = nanobind;

namespace ferry {
namespace {

nb::object from_arguments(const char* name) {
  return nb::module_::import_("ferry._runtime.arguments").attr(name);
}

// One keyword argument.
struct Option {
  Option(nb::handle keyword, nb::handle given)
      : key(keyword), name(nb::borrow<nb::str>(key).c_str()), value(given) {}

  [[nodiscard]] bool is(const char* keyword) const { return std::strcmp(keyword, name) == 0; }

  [[nodiscard]] std::int64_t integer() const {
    std::int64_t number = 0;
    if (PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number)) return number;
    return nb::cast<std::int64_t>(from_arguments("integer")(key, value));
  }

  [[nodiscard]] std::optional<std::int64_t> maybe_integer() const {
    return value.is_none() ? std::nullopt : std::optional(integer());
  }

  [[nodiscard]] bool flag() const {
    return nb::cast<bool>(PyBool_Check(value.ptr()) ? nb::borrow(value) : from_arguments("flag")(key, value));
  }

  [[nodiscard]] std::optional<DType> maybe_dtype() const {
    if (value.is_none()) return std::nullopt;
    return static_cast<DType>(nb::cast<int>(from_arguments("dtype_code")(key, value)));
  }

  // Its position among the keyword's choices.
  [[nodiscard]] int choice() const {
    static const nb::handle kChoices = from_arguments("CHOICES").release();
    const nb::object choices = kChoices[key];
    if (value.is_none() || PyUnicode_CheckExact(value.ptr())) {
      if (const Py_ssize_t at = PySequence_Index(choices.ptr(), value.ptr()); at >= 0)
        return static_cast<int>(at);
      PyErr_Clear();
    }
    return nb::cast<int>(from_arguments("choice")(key, value, choices));
  }

  void refuse_as_unknown(const char* call) const { from_arguments("refuse_keyword")(key, call); }

  nb::handle key;
  const char* name;
  nb::handle value;
};

// In both calls the constructor converts, and `run` is the first that the peers hear of the call. The caller
// keeps the arguments alive until then.
class DispatchCall {
 public:
  DispatchCall(const TensorAdapter& adapter, nb::handle x, nb::handle ids, nb::handle weights,
               const Route* route, const nb::dict& options, const RoutingExtras* extras)
      : adapter_(adapter), route_(route), payload_{.x = adapter.view("x", x)} {
    for (const auto [key, value] : options) read({key, value});
    if (route != nullptr) return;
    if (extras != nullptr) routing_.extras = *extras;
    if (ids.is_none() && !routing_.extras.ranks)
      throw InvalidValue("topk_ids is missing; pass it, or route= from an earlier dispatch");
    routing_.topk_ids = ids.is_none()
                            ? Tensor::view(nullptr, DType::kInt32, {payload_.x.shape[0], 0}, adapter.device())
                            : adapter.view("topk_ids", ids);
    routing_.topk_weights = adapter.maybe_view("topk_weights", weights);
  }

  // Returns the outputs and their stream, and then a new route with its counts.
  nb::tuple run(Exchange& exchange, nb::handle scope) const {
    CallLaunch call(adapter_, scope, num_sms_);
    call.read_settings(scope);
    Dispatched got = unlocked([&] {
      return route_ == nullptr ? exchange.dispatch(payload_, routing_, call.launch)
                               : exchange.dispatch(payload_, *route_, call.launch);
    });
    nb::list outputs = call.outputs();
    if (got.route.layout == Layout::kSource) add_views(got, outputs);
    return nb::make_tuple(outputs, call.output_stream(),
                          route_ == nullptr ? nb::cast(std::move(got.route)) : nb::none(),
                          std::move(got.host_counts));
  }

 private:
  static void add_views(const Dispatched& got, const nb::list& outputs) {
    const auto add = [&](Output output, const std::optional<Tensor>& view) {
      if (view) outputs[static_cast<int>(output)] = WindowView{*view};
    };
    add(Output::kRows, got.rows);
    add(Output::kScales, got.scales);
    add(Output::kTopkIds, got.topk_ids);
    add(Output::kTopkWeights, got.topk_weights);
  }

  void read(const Option& option) {
    // clang-format off
    if (option.is("layout")) routing_.layout = static_cast<Layout>(option.choice());
    else if (option.is("align")) routing_.align = option.integer();
    else if (option.is("capacity")) routing_.capacity = option.maybe_integer();
    else if (option.is("overflow")) routing_.drop_overflow = option.choice() == 1;
    else if (option.is("num_experts")) routing_.num_experts = option.maybe_integer();
    else if (option.is("num_sms")) num_sms_ = option.maybe_integer();
    else if (option.is("cast")) payload_.cast = static_cast<Cast>(option.choice());
    else if (option.is("scale_order")) payload_.column_major_scales = option.choice() == 1;
    else if (option.is("scales")) payload_.scales = adapter_.maybe_view(option.name, option.value);
    else if (option.is("out")) payload_.out = adapter_.maybe_view(option.name, option.value, true);
    else if (option.is("out_scales")) payload_.out_scales = adapter_.maybe_view(option.name, option.value, true);
    else if (option.is("global_scale")) read_global_scale(option);
    else if (!option.is("route")) option.refuse_as_unknown("dispatch");
    // clang-format on
  }

  void read_global_scale(const Option& option) {
    if (option.value.is_none()) return;
    payload_.global_scale =
        nb::cast<std::optional<float>>(from_arguments("as_number")(option.key, option.value));
    if (!payload_.global_scale) payload_.global_scale_tensor = adapter_.view(option.name, option.value);
  }

  const TensorAdapter& adapter_;
  const Route* route_;
  Payload payload_;
  Routing routing_;
  std::optional<std::int64_t> num_sms_;
};

class CombineCall {
 public:
  CombineCall(const TensorAdapter& adapter, nb::handle rows, const Route& route, nb::handle biases,
              const nb::dict& options, const CombineExtras* extras)
      : adapter_(adapter), route_(route), rows_(adapter.view("rows", rows)) {
    if (extras != nullptr) options_.extras = *extras;
    for (const nb::handle bias : biases) options_.biases.push_back(adapter.view("bias", bias));
    for (const auto [key, value] : options) read({key, value});
    if (ready_) {
      options_.ready = {*ready_, block_rows_, threshold_.value_or(1)};
    } else if (block_rows_ || threshold_) {
      throw InvalidValue("block_rows and ready_threshold describe ready; pass that too, or drop them");
    }
  }

  // Returns the sums, unless they went to `out`, and their stream.
  nb::tuple run(Exchange& exchange, nb::handle scope) const {
    CallLaunch call(adapter_, scope, num_sms_);
    call.read_settings(scope);
    unlocked([&] { exchange.combine(rows_, route_, options_, call.launch); });
    return nb::make_tuple(call.output(Output::kRows), call.output_stream());
  }

 private:
  void read(const Option& option) {
    // clang-format off
    if (option.is("num_sms")) num_sms_ = option.maybe_integer();
    else if (option.is("weighted")) options_.weighted = option.flag();
    else if (option.is("node_sums")) options_.extras.node_sums = option.flag();
    else if (option.is("out")) options_.out = adapter_.maybe_view(option.name, option.value, true);
    else if (option.is("cast")) options_.cast = static_cast<Cast>(option.choice());
    else if (option.is("out_dtype")) options_.out_dtype = option.maybe_dtype();
    else if (option.is("ready")) ready_ = adapter_.maybe_view(option.name, option.value);
    else if (option.is("block_rows")) block_rows_ = option.maybe_integer();
    else if (option.is("ready_threshold")) threshold_ = option.integer();
    else if (!option.is("bias")) option.refuse_as_unknown("combine");
    // clang-format on
  }

  const TensorAdapter& adapter_;
  const Route& route_;
  Tensor rows_;
  CombineOptions options_;
  std::optional<Tensor> ready_;
  std::optional<std::int64_t> block_rows_;
  std::optional<std::int64_t> threshold_;
  std::optional<std::int64_t> num_sms_;
};

}  // namespace

void bind_calls(nb::module_& module) {
  using nb::handle;
  const auto any = nb::arg().none();
  nb::class_<Hook>(module, "Hook").def(nb::init<>());
  nb::class_<DispatchCall>(module, "DispatchCall")
      .def(nb::init<const TensorAdapter&, handle, handle, handle, const Route*, const nb::dict&,
                    const RoutingExtras*>(),
           nb::arg(), any, any, any, any, nb::arg(), any)
      .def("run", &DispatchCall::run, nb::arg(), any);
  nb::class_<CombineCall>(module, "CombineCall")
      .def(nb::init<const TensorAdapter&, handle, const Route&, handle, const nb::dict&,
                    const CombineExtras*>(),
           nb::arg(), any, nb::arg(), nb::arg(), nb::arg(), any)
      .def("run", &CombineCall::run, nb::arg(), any);
}

}  // namespace ferry
