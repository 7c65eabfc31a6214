// The usual calls of `ferry.Exchange`, from plain PyTorch tensors to their results. The host's time is most
// of a small call. Each returns None, having done nothing, for arguments that Python must convert or refuse.

#include "plain_calls.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "call.h"
#include "interpreter_lock.h"

namespace nb = nanobind;

namespace ferry {
namespace {

using MaybeInt = std::optional<std::int64_t>;

bool is_named(nb::handle key, const char* name) {
  return PyUnicode_CompareWithASCIIString(key.ptr(), name) == 0;
}

bool read(nb::handle value, std::int64_t& number) {
  return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number);
}

bool read(nb::handle value, MaybeInt& number) { return value.is_none() || read(value, number.emplace()); }

// `names` is a tuple in the order of the enum.
template <class Enum>
bool read_choice(nb::handle value, nb::handle names, Enum& choice) {
  if (!value.is_none() && !PyUnicode_CheckExact(value.ptr())) return false;
  const Py_ssize_t place = PySequence_Index(names.ptr(), value.ptr());
  if (place >= 0) choice = static_cast<Enum>(place);
  PyErr_Clear();
  return place >= 0;
}

class PlainCalls {
 public:
  PlainCalls(nb::handle exchange, const TensorAdapter& adapter)
      : owner_(nb::borrow(exchange)),
        exchange_(nb::cast<Exchange&>(exchange)),
        adapter_(adapter),
        layouts_(nb::module_::import_("ferry._native").attr("LAYOUTS")),
        casts_(nb::module_::import_("ferry._native").attr("CASTS")) {}

  // Returns the rows, scales, ids and weights, and then the arguments of a `ferry.Route`.
  nb::object dispatch(nb::handle x, nb::handle ids, nb::handle weights, const nb::dict& options) {
    Payload payload;
    Routing routing;
    MaybeInt num_sms;
    if (!adapter_.read_plain(x, payload.x) || !adapter_.read_plain(ids, routing.topk_ids) ||
        !read_optional(weights, routing.topk_weights))
      return nb::none();
    for (const auto [key, value] : options) {
      const bool understood = is_named(key, "layout")     ? read_choice(value, layouts_, routing.layout)
                              : is_named(key, "num_sms")  ? read(value, num_sms)
                              : is_named(key, "align")    ? read(value, routing.align)
                              : is_named(key, "capacity") ? read(value, routing.capacity)
                              : is_named(key, "cast")
                                  ? read_choice(value, casts_, payload.cast)
                                  : is_named(key, "scales") && read_optional(value, payload.scales);
      if (!understood) return nb::none();
    }
    Call call(adapter_, nb::none(), num_sms);
    Dispatched got;
    {
      const Unlocked unlocked;
      got = exchange_.dispatch(payload, routing, call.launch);
    }
    return nb::make_tuple(call.output(Output::kRows), call.output(Output::kScales),
                          call.output(Output::kTopkIds), call.output(Output::kTopkWeights),
                          std::move(got.route),
                          nb::make_tuple(call.output(Output::kSent), call.output(Output::kReceived)),
                          call.output(Output::kSummary), std::move(got.host_counts), stream_of(call));
  }

  // Returns the sums and the stream.
  nb::object combine(nb::handle x, const Route& route, const nb::dict& options) {
    Tensor rows;
    MaybeInt num_sms;
    if (!adapter_.read_plain(x, rows)) return nb::none();
    for (const auto [key, value] : options) {
      if (!is_named(key, "num_sms") || !read(value, num_sms)) return nb::none();
    }
    Call call(adapter_, nb::none(), num_sms);
    {
      const Unlocked unlocked;
      exchange_.combine(rows, route, {}, call.launch);
    }
    return nb::make_tuple(call.output(Output::kRows), stream_of(call));
  }

 private:
  bool read_optional(nb::handle value, std::optional<Tensor>& view) const {
    return value.is_none() || adapter_.read_plain(value, view.emplace());
  }

  static std::uintptr_t stream_of(const Call& call) {
    return reinterpret_cast<std::uintptr_t>(call.launch.stream);
  }

  nb::object owner_;
  Exchange& exchange_;
  TensorAdapter adapter_;
  nb::object layouts_;
  nb::object casts_;
};

}  // namespace

void bind_plain_calls(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PlainCalls>(module, "PlainCalls")
      .def(nb::init<nb::handle, const TensorAdapter&>())
      .def("dispatch", &PlainCalls::dispatch, any, any, any, nb::arg())
      .def("combine", &PlainCalls::combine, any, nb::arg(), nb::arg());
}

}  // namespace ferry
