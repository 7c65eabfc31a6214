// The calls of `deep_ep.Buffer`, from its tensors to its results. In Python they would cost the host twice
// what DeepEP's do.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <algorithm>

#include "call_launch.h"
#include "interpreter_lock.h"
#include "module.h"
#include "python_objects.h"
#include "tensor_caster.h"

namespace nb = nanobind;

namespace ferry {
namespace {

using i64 = std::int64_t;
using MaybeInt = std::optional<i64>;

constexpr int kNodeRanks = 8;

i64 round_up(i64 value, i64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// For sizing outputs before the core has checked the arguments, and refused any that this changed.
int within(i64 value, i64 least, i64 most) { return static_cast<int>(std::clamp(value, least, most)); }

class BufferCalls {
 public:
  BufferCalls(nb::handle exchange, nb::handle adapter, nb::handle translated, int rank, int ranks,
              int max_tokens, nb::handle arena)
      : owner_(nb::borrow(exchange)),
        exchange_(nb::cast<Exchange&>(exchange)),
        translated_(nb::borrow(translated)),
        arena_(arena.is_none() ? nb::object() : nb::borrow(arena)),
        is_inference_mode_(nb::module_::import_("torch").attr("is_inference_mode_enabled")),
        inference_mode_(nb::module_::import_("torch").attr("_C").attr("_InferenceMode")),
        adapter_(nb::cast<const TensorAdapter&>(adapter)),
        rank_(rank),
        ranks_(ranks),
        max_tokens_(max_tokens) {}

  // Returns the tokens for each rank and node, the slots for each expert, and each token's ranks.
  nb::typed<nb::tuple, nb::any, nb::any, nb::any, nb::any> survey(nb::handle topk_idx, i64 experts, i64 nodes,
                                                                  nb::handle scope) {
    const Tensor ids = adapter_.view("topk_idx", topk_idx);
    CallLaunch call(adapter_, scope, std::nullopt);
    if (!ids.device.is_cuda()) call.device = ids.device;
    const NewTensor per_rank = call.empty(DType::kInt32, {ranks_});
    const NewTensor per_expert = call.empty(DType::kInt32, {experts});
    const NewTensor chosen = call.empty(DType::kUInt8, {ids.shape[0], ranks_}, true);
    Survey results{chosen.tensor, per_rank.tensor, per_expert.tensor};
    NewTensor per_node{nb::none(), {}};
    if (nodes > 1) results.tokens_per_node = (per_node = call.empty(DType::kInt32, {nodes})).tensor;
    unlocked([&] { exchange_.survey(ids, results, call.launch); });
    return nb::make_tuple(per_rank.object, per_node.object, per_expert.object, chosen.object);
  }

  // Returns the rows, scales, ids, weights, counts and handle.
  nb::tuple dispatch(nb::handle x, nb::handle scales, nb::handle in_rank, nb::handle per_expert,
                     nb::handle topk_idx, nb::handle topk_weights, MaybeInt capacity, bool by_nodes,
                     MaybeInt num_sms, nb::handle scope) {
    const Payload payload = payload_of(x, scales);
    const RankChoice choice{adapter_.view("is_token_in_rank", in_rank),
                            adapter_.view("num_tokens_per_expert", per_expert)};
    const i64 tokens = payload.x.shape[0];
    Routing routing{
        .topk_ids = adapter_.maybe_view("topk_idx", topk_idx)
                        .value_or(Tensor::view(nullptr, DType::kInt32, {tokens, 0}, adapter_.device())),
        .topk_weights = adapter_.maybe_view("topk_weights", topk_weights),
        .layout = Layout::kRank,
        .capacity = capacity,
        .num_experts = choice.counts.shape[0],
        .extras = {.ranks = choice, .portable = true, .provenance = {.row_tokens = true}}};
    CallLaunch call(adapter_, scope, num_sms);
    call.arena = arena_;
    const int experts = within(choice.counts.shape[0], 1, kMaxExperts);
    const int topk = within(routing.topk_ids.shape[1], 0, kMaxTopk);
    routing.extras.checksums =
        place_first_table(call, route_by_ranks(experts, topk, within(tokens, 0, INT32_MAX / kMaxTopk), 0));

    Provenance& provenance = routing.extras.provenance;
    const NewTensor sums =
        by_nodes ? call.empty(DType::kInt32, {ranks_}) : call.empty(DType::kInt32, {ranks_, ranks_});
    provenance.source_ends = own_column(sums.tensor);
    const NewTensor token_rows = call.empty(DType::kInt32, {by_nodes ? 0 : tokens, ranks_});
    if (!by_nodes) provenance.token_rows = token_rows.tensor;

    const Dispatched got = plan_and_dispatch(payload, routing, call);
    const nb::object sent = call.output(Output::kSent);
    const nb::object received = call.output(Output::kReceived);
    const nb::object sources = call.output(Output::kRowTokens);
    const nb::object& rest = token_rows.object;
    return nb::make_tuple(
        call.output(Output::kRows), call.output(Output::kScales), call.output(Output::kTopkIds),
        call.output(Output::kTopkWeights), got.host_counts.value_or(std::vector<int>()),
        by_nodes ? nb::make_tuple(in_rank, sent, received, rest, rest, rest, sums.object, sources, rest, rest)
                 : nb::make_tuple(sums.object, sent, received, sources, in_rank, rest));
  }

  // Returns the rows and scales.
  nb::tuple dispatch_along(nb::handle x, nb::handle scales, nb::handle handle, MaybeInt num_sms,
                           nb::handle scope) {
    const Payload payload = payload_of(x, scales);
    const Route route = route_in(handle, true);
    CallLaunch call(adapter_, scope, num_sms);
    call.arena = arena_;
    unlocked([&] { exchange_.dispatch(payload, route, call.launch); });
    return nb::make_tuple(call.output(Output::kRows), call.output(Output::kScales));
  }

  // Returns the sums of the rows and of the weights.
  nb::typed<nb::tuple, nb::any, nb::any> combine(nb::handle x, nb::handle handle, nb::handle topk_weights,
                                                 nb::handle biases, MaybeInt num_sms, nb::handle scope) {
    const Tensor rows = adapter_.view("x", x);
    const Route route = route_in(handle, false);
    CombineOptions options{
        .weighted = false,
        .extras = {.node_ranks = is_by_nodes(handle) ? kNodeRanks : 0, .node_sums = false}};
    for (const nb::handle bias : biases) options.biases.push_back(adapter_.view("bias", bias));
    CallLaunch call(adapter_, scope, num_sms);
    NewTensor weights{nb::none(), {}};
    if (const auto given = adapter_.maybe_view("topk_weights", topk_weights)) {
      weights = call.empty(DType::kFloat32, {route.tokens, within(given->shape[1], 0, kMaxTopk)});
      options.extras.side = {*given, weights.tensor};
    }
    unlocked([&] { exchange_.combine(rows, route, options, call.launch); });
    return nb::make_tuple(call.output(Output::kRows), weights.object);
  }

  // Returns the rows, scales, counts, handle and receiver. The sizes have been checked.
  nb::tuple dispatch_padded(nb::handle x, nb::handle topk_idx, int most_tokens, int experts, int cast,
                            nb::handle global_scale, nb::handle out_scales, nb::handle load, bool hooked,
                            nb::handle scope) {
    const Payload payload{.x = adapter_.view("x", x),
                          .cast = static_cast<Cast>(cast),
                          .column_major_scales = true,
                          .out_scales = adapter_.maybe_view("the scales", out_scales),
                          .global_scale_tensor = adapter_.maybe_view("x_global_scale", global_scale)};
    const int local = experts_here(experts);
    const int capacity = ranks_ * most_tokens;
    Routing routing{
        .topk_ids = adapter_.view("topk_idx", topk_idx),
        .layout = Layout::kPadded,
        .capacity = capacity,
        .num_experts = experts,
        .extras = {.any_negative_id = true, .portable = true, .provenance = {.row_tokens = true}}};
    routing.extras.provenance.load = adapter_.maybe_view("cumulative_local_expert_recv_stats", load);
    CallLaunch call(adapter_, scope, std::nullopt);
    const auto [sources, runs] = with_versions([&] {
      return std::pair(call.empty(DType::kInt32, {local, capacity}),
                       call.empty(DType::kInt64, {local, ranks_}));
    });
    routing.extras.provenance.source_runs = runs.tensor;
    call.place(Output::kRowTokens, sources.tensor.data);
    const NewTensor totals = call.empty(DType::kInt32, {summary_words(local)});
    call.place(Output::kSummary, totals.tensor.data);

    // The route's tables share one block, which no caller sees.
    const RouteWords words = words_of({.layout = Layout::kPadded,
                                       .num_experts = experts,
                                       .local_experts = local,
                                       .topk = within(routing.topk_ids.shape[1], 1, kMaxTopk),
                                       .tokens = within(routing.topk_ids.shape[0], 0, most_tokens),
                                       .rows = local * capacity,
                                       .max_arrivals = ranks_ * max_tokens_,
                                       .ranks = ranks_});
    const i64 received_at = round_up(words.sent, kLineWords);
    const NewTensor tables = call.empty(DType::kInt32, {received_at + words.received});
    call.place(Output::kSent, tables.tensor.data);
    call.place(Output::kReceived, tables.tensor.as<int>() + received_at);

    Hook hook;
    if (hooked) call.launch.hook = &hook;
    adapter_.bump_version(load);
    Dispatched got = plan_and_dispatch(payload, routing, call);
    nb::setattr(storage_of(sources.object), route_attribute(),
                nb::make_tuple(std::move(got.route), runs.object, version_of(runs.object), tables.object));
    const nb::object rows = call.output(Output::kRows);
    const nb::object scales = call.output(Output::kScales);
    const nb::tuple handle =
        nb::make_tuple(sources.object, runs.object, most_tokens, payload.x.shape[1], experts);
    return nb::make_tuple(
        rows, scales, adapter_.part_of(totals, {local}, summary::kCounts), handle,
        hooked
            ? receiver(hook, call, nb::make_tuple(rows, scales, load, out_scales, handle, totals.object), 3)
            : nb::none());
  }

  // Returns the sums and the receiver.
  nb::tuple combine_padded(nb::handle x, nb::handle topk_idx, nb::handle topk_weights, nb::handle handle,
                           bool log_format, nb::handle out, const std::optional<ReadySignals>& ready,
                           MaybeInt num_sms, bool hooked, nb::handle scope) {
    const Tensor rows = adapter_.view("x", x);
    const CombineOptions options{.out = adapter_.maybe_view("out", out),
                                 .ready = ready,
                                 .extras = {.topk_ids = adapter_.view("topk_idx", topk_idx),
                                            .topk_weights = adapter_.view("topk_weights", topk_weights),
                                            .log_format = log_format && rows.shape[2] % kLogBlock == 0}};
    const nb::object route = padded_route(handle);
    const auto& plan = nb::cast<const Route&>(route);
    CallLaunch call(adapter_, scope, num_sms);
    Hook hook;
    if (hooked) call.launch.hook = &hook;
    adapter_.bump_version(out);
    unlocked([&] { exchange_.combine(rows, plan, options, call.launch); });
    const nb::object sums = out.is_none() ? call.output(Output::kRows) : nb::borrow(out);
    return nb::make_tuple(
        sums, hooked ? receiver(hook, call, nb::make_tuple(sums, x, topk_idx, topk_weights, handle), 1)
                     : nb::none());
  }

  // DeepEP's combine reads the handle's tensors. Ferry's does not, so it refuses those that have changed.
  [[nodiscard]] nb::typed<nb::object, Route> padded_route(nb::handle handle) const {
    try {
      const nb::object kept = storage_of(handle[0]).attr(route_attribute());
      const auto& route = nb::cast<const Route&>(kept[0]);
      const auto is_as_made = [&](nb::handle tensor, i64 columns) {
        const Tensor view = adapter_.view("handle", tensor);
        return view.dims == 2 && view.shape[0] == route.local_experts && view.shape[1] == columns &&
               version_of(tensor).equal(kept[2]);
      };
      const nb::object runs = handle[1];
      if (is_as_made(handle[0], route.group_rows) && is_as_made(runs, route.ranks) &&
          (runs.is(kept[1]) || storage_of(runs).is(storage_of(kept[1]))))
        return nb::object(kept[0]);
    } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch)
      // The same error follows.
    }
    refuse_handle("a low-latency dispatch, or one of its tensors is a copy or has been changed");
  }

  void follow() {
    const Launch launch{.stream = adapter_.current_stream()};
    unlocked([&] { exchange_.follow(launch); });
  }

  // The second half of a hooked call. It receives on the stream that sent, which the current one then
  // follows.
  class Receiver {
   public:
    // The receive writes the first `written` of the tuple `in_use`.
    Receiver(BufferCalls& calls, nb::object in_use, int written, Hook hook, const Launch& launch)
        : owner_(nb::find(calls)),
          calls_(calls),
          in_use_(std::move(in_use)),
          written_(written),
          hook_(std::move(hook)),
          launch_{.stream = launch.stream, .num_sms = launch.num_sms} {}

    void operator()() {
      if (!in_use_.is_valid()) return;
      for (int index = 0; index < written_; ++index)
        calls_.adapter_.bump_version(PyTuple_GetItem(in_use_.ptr(), index));
      const Launch current{.stream = calls_.adapter_.current_stream()};
      try {
        unlocked([&] {
          calls_.exchange_.receive(hook_, launch_);
          if (current.stream != launch_.stream) calls_.exchange_.follow(current);
          calls_.raise_overflow_now();
        });
      } catch (const Error& error) {
        set_python_error(calls_.translated_(python_error_of(error)));
        throw nb::python_error();
      }
      in_use_.reset();
    }

   private:
    nb::object owner_;
    BufferCalls& calls_;
    nb::object in_use_;  // before the hook, so that it is let go after it
    int written_;
    Hook hook_;
    Launch launch_;
  };

 private:
  static constexpr i64 kLineWords = 32;
  static constexpr i64 kLogBlock = 512;

  // Tensors that are made in inference mode do not count their changes.
  template <class Make>
  [[nodiscard]] auto with_versions(const Make& make) const -> decltype(make()) {
    if (!nb::cast<bool>(is_inference_mode_())) return make();
    const nb::object mode = inference_mode_(false);
    mode.attr("__enter__")();
    const auto leave = [](const nb::object* entered) {
      entered->attr("__exit__")(nb::none(), nb::none(), nb::none());
    };
    const std::unique_ptr<const nb::object, decltype(leave)> leaving(&mode, leave);
    return make();
  }

  static i64 summary_words(int local_experts) { return summary::kCounts + 2 * local_experts + 1; }
  static bool is_by_nodes(nb::handle handle) { return nb::len(handle) == 10; }

  static nb::handle route_attribute() {
    static const nb::handle kName = interned("ferry_route");
    return kName;
  }

  // A new tensor's is 1 if deterministic mode has filled it.
  static nb::object version_of(nb::handle tensor) {
    static const nb::handle kName = interned("_version");
    return tensor.attr(kName);
  }

  static nb::object storage_of(nb::handle tensor) {
    static const nb::handle kName = interned("untyped_storage");
    return tensor.attr(kName)();
  }

  // An error of `deep_ep`'s own, which has the peers told that this rank refuses.
  [[noreturn]] void refuse_handle(const std::string& of_what) const {
    set_python_error(translated_(
        python_error_of(InvalidType("handle is not one of " + of_what + "; pass it as it was returned"))));
    throw nb::python_error();
  }

  [[nodiscard]] int experts_here(int experts) const {
    return experts / ranks_ + (rank_ < experts % ranks_ ? 1 : 0);
  }

  [[nodiscard]] Payload payload_of(nb::handle x, nb::handle scales) const {
    return {.x = adapter_.view("x", x), .scales = adapter_.maybe_view("the scales of x", scales)};
  }

  [[nodiscard]] Route route_by_ranks(int experts, int topk, int tokens, int rows) const {
    return {.layout = Layout::kRank,
            .num_experts = experts,
            .local_experts = experts_here(experts),
            .topk = topk,
            .tokens = tokens,
            .rows = rows,
            .max_arrivals = rows,
            .portable = true,
            .by_ranks = true,
            .rank = rank_,
            .ranks = ranks_};
  }

  // A handle is only tensors, so this one's shape is [any, experts, topk + 1]. The checksums follow the
  // table, and the summary follows them. Returns the checksums.
  static Tensor place_first_table(CallLaunch& call, const Route& route) {
    const i64 summary_at = checksums_at(route) + kChecksums;
    const i64 plane = i64{route.num_experts} * (route.topk + 1);
    NewTensor sent =
        call.empty(DType::kInt32, {round_up(summary_at + summary_words(route.local_experts), plane) / plane,
                                   route.num_experts, route.topk + 1});
    const Tensor checksums = checksums_in(sent.tensor, route);
    call.place(Output::kSummary, sent.tensor.as<int>() + summary_at);
    call.place(Output::kSent, std::move(sent));
    return checksums;
  }

  static i64 checksums_at(const Route& route) { return round_up(words_of(route).sent, kLineWords); }

  static Tensor checksums_in(const Tensor& sent, const Route& route) {
    return Tensor::view(sent.as<int>() + checksums_at(route), DType::kInt32, {kChecksums}, sent.device);
  }

  // Of the running totals by source, which in a handle of six fields have a column for each rank.
  [[nodiscard]] Tensor own_column(Tensor sums) const {
    if (sums.dims != 2) return sums;
    sums.data = sums.as<int>() + rank_ * sums.strides[1];
    sums.dims = 1;
    return sums;
  }

  // A copy of a handle must work, so the route's tables are among its tensors, and the device checks them
  // all. Only the calls that read `is_token_in_rank` in DeepEP look at that, since its owner may have used it
  // again.
  [[nodiscard]] Route route_in(nb::handle handle, bool dispatches) const {
    try {
      const bool by_nodes = is_by_nodes(handle);
      const Tensor in_rank = adapter_.view("handle", handle[by_nodes ? 0 : 4]);
      const Tensor sources = adapter_.view("handle", handle[by_nodes ? 7 : 3]);
      const Tensor sums = adapter_.view("handle", handle[by_nodes ? 6 : 0]);
      const Tensor sent = adapter_.view("handle", handle[1]);
      if (in_rank.dims == 2 && sources.dims == 1 && sent.dims == 3 && sent.shape[1] > 0 &&
          sent.shape[2] > 0 && (sums.dims != 2 || sums.shape[1] == in_rank.shape[1])) {
        Route route = route_by_ranks(
            within(sent.shape[1], 1, kMaxExperts), within(sent.shape[2] - 1, 0, kMaxTopk),
            within(in_rank.shape[0], 0, INT32_MAX / kMaxTopk), within(sources.shape[0], 0, INT32_MAX));
        route.ranks = within(in_rank.shape[1], 0, INT32_MAX);
        route.sent = sent;
        route.received = adapter_.view("handle", handle[2]);
        RouteChecks checks{
            .checksums = checksums_in(sent, route), .row_tokens = sources, .source_ends = own_column(sums)};
        if (dispatches || by_nodes) checks.chosen = in_rank;
        if (!by_nodes) checks.token_rows = adapter_.view("handle", handle[5]);
        route.checks = std::make_shared<RouteChecks>(std::move(checks));
        if (route.ranks != ranks_ ||
            sent.span_bytes() >= i64{sizeof(int)} * (checksums_at(route) + kChecksums))
          return route;
      }
    } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch)
      // The same error as for wrong shapes follows.
    }
    refuse_handle("a normal dispatch");
  }

  Dispatched plan_and_dispatch(const Payload& payload, const Routing& routing, const CallLaunch& call) {
    const Unlocked released;
    Dispatched got = exchange_.dispatch(payload, routing, call.launch);
    if (routing.capacity && call.launch.hook == nullptr) raise_overflow_now();
    return got;
  }

  // On a CPU the call has ended, and Ferry would still put that error off until the next.
  void raise_overflow_now() {
    if (!adapter_.device().is_cuda()) exchange_.check();
  }

  nb::object receiver(Hook& hook, const CallLaunch& call, nb::object in_use, int written) {
    return nb::cast(Receiver(*this, std::move(in_use), written, std::move(hook), call.launch));
  }

  nb::object owner_;
  Exchange& exchange_;
  nb::object translated_;
  nb::object arena_;
  nb::object is_inference_mode_;
  nb::object inference_mode_;
  TensorAdapter adapter_;
  int rank_;
  int ranks_;
  int max_tokens_;
};

}  // namespace

void bind_buffer_calls(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ReadySignals>(module, "ReadySignals").def(nb::init<Tensor, MaybeInt, i64>(), any, any, any);
  nb::class_<BufferCalls::Receiver>(module, "Receiver").def("__call__", &BufferCalls::Receiver::operator());
  nb::class_<BufferCalls>(module, "BufferCalls")
      .def(nb::init<nb::handle, nb::handle, nb::handle, int, int, int, nb::handle>(), any, any, any, any, any,
           any, any)
      .def("survey", &BufferCalls::survey, any, any, any, any)
      .def("dispatch", &BufferCalls::dispatch, any, any, any, any, any, any, any, any, any, any)
      .def("dispatch_along", &BufferCalls::dispatch_along, any, any, any, any, any)
      .def("combine", &BufferCalls::combine, any, any, any, any, any, any)
      .def("dispatch_padded", &BufferCalls::dispatch_padded, any, any, any, any, any, any, any, any, any, any)
      .def("combine_padded", &BufferCalls::combine_padded, any, any, any, any, any, any, any, any, any, any)
      .def("padded_route", &BufferCalls::padded_route, any)
      .def("follow", &BufferCalls::follow);
}

}  // namespace ferry
