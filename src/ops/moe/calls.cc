#include "ops/moe/calls.h"

#include "core/tensor_checks.h"
#include "ferry/error.h"
#include "ops/moe/compat/extra_arguments.h"
#include "ops/moe/compat/route_checks.h"
#include "ops/moe/outputs.h"
#include "ops/moe/source/calls.h"
#include "ops/moe/step_maker.h"
#include "transport/net/proxy_fifo.h"

namespace ferry {
namespace {

// A row in the log format does not cross the network in pieces.
constexpr i32 kWidestLogRow = 16384;
static_assert(2 * kWidestLogRow + 512 <= WorkBatch::kBytes);

class Call {
 public:
  Call(Moe& moe, const Launch& launch)
      : moe_(moe),
        communicator_(moe.communicator()),
        device_(communicator_.device()),
        launch_(launch),
        comm_(moe.comm()),
        outputs_(moe, launch),
        steps_(moe, launch) {}

  Dispatched plan_and_dispatch(const Payload& payload, const Routing& routing) {
    Dispatched got = plan_and_move(payload, routing);
    if (routing.extras.checksums) write_checksums(routing.extras, got);
    return got;
  }

  Dispatched dispatch_along(const Payload& payload, const Route& route) {
    Dispatched got{.route = route};
    WireFormat wire;
    prepare([&] {
      check_own(route);
      wire = check_payload(payload, route.layout, device_);
      check_reuse(payload, route);
      check_no_views(comm_, payload, nullptr);
      if (needs_slots(route.layout)) check_slots_hold_tokens(comm_, route.tokens, wire);
      outputs_.add_rows(payload, wire, got);
      if (route.checks) plan_checks(route, RouteTables::of(route, comm_.ranks));
    });
    run_checks();
    const DispatchStep rows = steps_.dispatch(payload, wire, got);
    if (needs_slots(route.layout)) {
      run_in_slots(steps_.reused_in_slots(route, wire, rows));
    } else {
      run(rows);
    }
    return got;
  }

  Tensor combine_along(const Tensor& rows, const Route& route, const CombineOptions& options) {
    Tensor out;
    CombineStep step;
    prepare([&] {
      check_own(route);
      check_combine(rows, route, options, device_);
      check_combine_extras(rows, route, options, launch_, device_);
      if (options.extras.log_format && device_.is_cuda() && communicator_.runs_across_nodes())
        check_range("the width of rows in the log format", rows.shape[2], 1, kWidestLogRow);
      check_no_views(comm_, &rows, options);
      out = outputs_.sums_for(rows, route, options);
      step = steps_.combine(rows, route, options, out);
      step.slot_use = slot_use_for(route, step);
      (step.slot_use == SlotUse::kAlways ? check_slots_hold_terms : check_ring_holds_terms)(comm_, step);
      if (route.checks) plan_checks(route, step.route);
      if (!arrivals_check_ || route.layout != Layout::kExpert) return;
      const i64 words = i64{route.max_arrivals} * route.topk * i64{sizeof(Slot) / sizeof(i32)};
      followed_slots_ = outputs_.allocate(Output::kReceived, DType::kInt32, {max<i64>(words, 1)});
      step.route.slots = arrivals_check_->followed = followed_slots_.as<Slot>();
    });
    run_checks();
    if (step.slot_use == SlotUse::kNever) {
      run(step);
    } else {
      run_in_slots(step);
    }
    return out;
  }

 private:
  Dispatched plan_and_move(const Payload& payload, const Routing& routing) {
    Dispatched got;
    Route& route = got.route;
    WireFormat wire;
    const bool padded = routing.layout == Layout::kPadded;
    const bool syncs = !padded && !routing.capacity;
    // If the room is known beforehand, every step is queued at once, and the device never waits for the host.
    const bool room_known = !syncs || (payload.out && (payload.out_scales || !has_scales(payload)));
    i32 room = 0;
    prepare([&] {
      wire = check_payload(payload, routing.layout, device_);
      check_routing(routing, payload, device_);
      check_no_views(comm_, payload, &routing);
      check_layout(routing.layout, comm_);
      if (syncs) check_may_sync();
      if (needs_slots(routing.layout)) check_slots_hold_tokens(comm_, routing.topk_ids.shape[0], wire);
      if (hooked() && routing.drop_overflow && !padded) {
        throw InvalidValue(
            R"(a hooked call drops rows only in the padded layout; use that, or overflow="error")");
      }
      room = room_for(payload, routing);
      route = outputs_.start_route(routing, padded ? room : 0);
      check_routing_extras(routing, route, launch_, device_);
      route.tried_slots = needs_slots(routing.layout) || suits_slots(routing, route, wire);
      if (padded) {
        check_groups(payload, route);
        outputs_.add_results(payload, routing, wire, route.local_experts * room, most_arrivals(), got);
      } else if (room_known) {
        outputs_.add_results(payload, routing, wire, room, room, got);
      }
    });

    CountStep count = steps_.count(payload, routing, route, wire, room);
    if (route.tried_slots) {
      run_in_slots(StepMaker::planned_in_slots(count, steps_.index(routing, count, got),
                                               steps_.dispatch(payload, wire, got)));
      return got;
    }
    count.serial = syncs ? moe_.next_count_serial() : 0;
    run(count);
    if (routing.drop_overflow) {
      count.second_count = true;
      run(count);
    }
    if (!room_known) {
      if (try_with_guessed_room(payload, routing, wire, count, got)) return got;
      const MoeResults& counted = moe_.await_count(count.serial, launch_);
      prepare([&] { outputs_.add_results(payload, routing, wire, counted.rows, counted.arrivals, got); });
    }
    run(steps_.index(routing, count, got));
    run(steps_.dispatch(payload, wire, got));
    if (syncs) cut_to_counts(moe_.await_count(count.serial, launch_), got);
    return got;
  }

  template <class Work>
  void prepare(const Work& work) {
    communicator_.prepare(launch_, [&] {
      check_launch(launch_);
      if (hooked()) communicator_.hooks().check_room();
      work();
    });
    communicator_.backend().follow_allocations(launch_);
    outputs_.zero_padding();
  }

  void plan_checks(const Route& route, const RouteTables& tables) {
    const RouteChecks& checks = *route.checks;
    Fault* fault = &comm_.progress().plan_fault;
    if (checks.checksums) checksum_check_ = checksum_job(route, checks, fault, device_);
    if (checks.arrivals) arrivals_check_ = arrivals_job(tables, checks, fault, device_);
  }

  void run_checks() {
    if (checksum_check_) run(*checksum_check_);
    if (arrivals_check_) run(*arrivals_check_);
  }

  void write_checksums(const RoutingExtras& extras, const Dispatched& got) {
    const RouteChecks checks{extras.checksums, extras.ranks.value().chosen, got.row_tokens,
                             extras.provenance.source_ends, extras.provenance.token_rows};
    const ChecksumJob job = checksum_job(got.route, checks, nullptr, device_);
    moe_.runner().run(&job, launch_);
  }

  template <class Step>
  void run(const Step& step) {
    moe_.queue(launch_, [&] { moe_.runner().run(&step, launch_); });
  }

  template <class Step>
  void run_in_slots(const Step& step) {
    moe_.queue(launch_, [&] { moe_.run_in_slots(step, launch_); });
  }

  // Queues the steps after `count` without waiting for it. False if they were not taken.
  bool try_with_guessed_room(const Payload& payload, const Routing& routing, const WireFormat& wire,
                             const CountStep& count, Dispatched& got) {
    const i32 guess = guess_rows(payload, routing, got.route, wire);
    if (guess == 0) return false;
    prepare([&] { outputs_.add_results(payload, routing, wire, guess, guess, got); });
    IndexStep index = steps_.index(routing, count, got);
    DispatchStep rows = steps_.dispatch(payload, wire, got);
    index.guessed = rows.guessed = true;
    run(index);
    run(rows);
    const MoeResults& counted = moe_.await_count(count.serial, launch_);
    if (counted.rows > guess) return false;
    cut_to_counts(counted, got);
    for_each_output_by_rows(got, launch_.shorten);
    return true;
  }

  [[nodiscard]] bool hooked() const { return launch_.hook != nullptr; }
  [[nodiscard]] bool needs_slots(Layout layout) const { return layout == Layout::kPadded || hooked(); }
  [[nodiscard]] i32 most_arrivals() const { return comm_.ranks * comm_.layout.slots.max_rows; }

  // Another exchange's slots may have held more tokens than these do.
  [[nodiscard]] SlotUse slot_use_for(const Route& route, const CombineStep& step) const {
    if (needs_slots(route.layout)) return SlotUse::kAlways;
    const bool may = route.tried_slots && route.exchange == moe_.identity() &&
                     moe_signature(step.header).scale_words == 0 && step.node_ranks == 0 &&
                     slots_hold_terms(comm_, comm_.layout.slots.max_rows, step);
    return may ? SlotUse::kIfRouteIsSmall : SlotUse::kNever;
  }

  // The slots cannot wait for outputs to be allocated, so they need a capacity. At 1 token on eight ranks of
  // an H200, they take 17 microseconds of the GPU where the rings' three steps take 51; outside a graph, 76
  // and 96. Fewer SMs change neither time of the three steps.
  //
  // A capacity beyond what the slots could deliver says that peers may bring large batches.
  [[nodiscard]] bool suits_slots(const Routing& routing, const Route& route, const WireFormat& wire) const {
    const i64 rows_each = route.layout == Layout::kRank ? 1 : route.topk;
    const i64 most_rows = most_arrivals() * rows_each + i64{route.local_experts} * (route.align - 1);
    return routing.capacity && *routing.capacity <= most_rows && !routing.drop_overflow && !route.by_ranks &&
           most_arrivals() > 0 && slots_hold_tokens(comm_, route.tokens, wire);
  }

  [[nodiscard]] i32 room_for(const Payload& payload, const Routing& routing) const {
    const bool by_default = routing.layout == Layout::kPadded && !payload.out && !payload.out_scales;
    return static_cast<i32>(routing.capacity.value_or(by_default ? most_arrivals() : room_in(payload)));
  }

  // Room that is likely to be enough if the peers' batches are like this one, or 0 if the call should wait
  // for the counts. That wait is a large part of only a small call, which also has little to spare.
  [[nodiscard]] i32 guess_rows(const Payload& payload, const Routing& routing, const Route& route,
                               const WireFormat& wire) const {
    constexpr i64 kLeastTokens = 16;
    constexpr i64 kLargeBytes = 16 << 20;
    constexpr i64 kMostRows = 1 << 13;
    if (!launch_.shorten || communicator_.backend().runs_on_host() || payload.out || payload.out_scales ||
        payload.column_major_scales || routing.extras.provenance.source_stride)
      return 0;
    const i64 twice_the_mean = i64{2} * (route.topk == 0 ? comm_.ranks : route.topk);
    const i64 rows_each =
        route.layout == Layout::kRank ? min<i64>(twice_the_mean, comm_.ranks) : twice_the_mean;
    const i64 rows =
        max<i64>(route.tokens, kLeastTokens) * rows_each + i64{route.local_experts} * (route.align - 1);
    return rows <= kMostRows && rows * wire.format().whole().bytes() < kLargeBytes ? static_cast<i32>(rows)
                                                                                   : 0;
  }

  void check_may_sync() const {
    if (hooked())
      throw InvalidValue(R"(a hooked call cannot wait for the counts; pass capacity, or layout="padded")");
    if (!communicator_.backend().capturing()) return;
    throw InvalidValue(
        "without capacity the host waits for the counts, which it cannot do during CUDA graph "
        R"(capture; pass capacity, layout="padded", or an earlier route)");
  }

  void check_own(const Route& route) const {
    check_layout(route.layout, comm_);
    if (route.layout == Layout::kSource)
      throw InvalidValue(
          R"(route is in layout="source", which serves only one combine; pass topk_ids again)");
    if (route.by_ranks && hooked()) throw InvalidValue("a route by ranks takes no hook; do without it");
    if (route.portable) return check_portable_route(route, comm_, moe_.local_experts_of(route), device_);
    if (route.exchange == moe_.identity()) return;
    throw InvalidValue("route was made by another Exchange; use a route from a dispatch on this one");
  }

  static bool has_scales(const Payload& payload) { return payload.scales || payload.cast != Cast::kNone; }

  Moe& moe_;
  Communicator& communicator_;
  Device device_;
  const Launch& launch_;
  const DeviceComm& comm_;
  Outputs outputs_;
  StepMaker steps_;
  std::optional<ChecksumJob> checksum_check_;
  std::optional<ArrivalsJob> arrivals_check_;
  Tensor followed_slots_;
};

}  // namespace

Dispatched plan_and_dispatch(Moe& moe, const Payload& payload, const Routing& routing, const Launch& launch) {
  if (routing.layout == Layout::kSource) return dispatch_by_source(moe, payload, routing, launch);
  return Call(moe, launch).plan_and_dispatch(payload, routing);
}

Dispatched dispatch_along(Moe& moe, const Payload& payload, const Route& route, const Launch& launch) {
  return Call(moe, launch).dispatch_along(payload, route);
}

Tensor combine_along(Moe& moe, const Tensor& rows, const Route& route, const CombineOptions& options,
                     const Launch& launch) {
  if (route.layout == Layout::kSource) return combine_by_source(moe, rows, route, options, launch);
  return Call(moe, launch).combine_along(rows, route, options);
}

}  // namespace ferry
