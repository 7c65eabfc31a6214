#include "ops/moe/moe.h"

#include "ops/moe/checks/arguments.h"

namespace ferry {
namespace {

u64 next_identity() {
  static std::atomic<u64> exchanges{0};
  return ++exchanges;
}

void write_placement(Backend& backend, const Seats& seats, std::span<const int> members, MoeState& state) {
  const auto table = std::make_unique<PlacementTable>();
  fill_table(seats, members, *table);
  backend.copy(&state.placement, table.get(), sizeof(PlacementTable));
}

}  // namespace

Moe::Moe(const Group& group, const ExchangeOptions& options)
    : options_(options),
      identity_(next_identity()),
      rank_(group.rank()),
      group_size_(group.size()),
      communicator_(group,
                    {.device = options.device,
                     .ring_bytes = options.ring_bytes,
                     .arena_bytes = options.arena_bytes,
                     .num_sms = options.num_sms,
                     .timeout_seconds = options.timeout_seconds,
                     .interrupt_check = options.interrupt_check,
                     .refusal = options.refusal,
                     .auto_mask = options.auto_mask,
                     .shrink = options.shrink,
                     .max_ranks = options.max_ranks,
                     .across_nodes = options.across_nodes},
                    *this) {}

Requirements Moe::requirements(int ranks) {
  const bool places_all = std::ssize(options_.placement.experts) == ranks;
  check_options(options_, places_all ? ranks : group_size_);
  seats_ = SeatPlan(with_room(seats_of(options_, group_size_), group_size_, ranks));
  num_seats_ = count_of(*seats_.current());
  own_seats_ = static_cast<i32>(seats_.current()->experts[rank_].size());
  return {.state_bytes = sizeof(MoeState),
          .least_ring_bytes = least_ring_bytes(ranks),
          .banks = moe_bank_layout(ranks, options_.max_tokens, options_.hidden, options_.topk),
          .settings = {{"num_experts", str_cat(options_.num_experts)},
                       {"hidden", str_cat(options_.hidden)},
                       {"topk", str_cat(options_.topk)},
                       {"max_tokens", str_cat(options_.max_tokens)}}};
}

void Moe::start(Backend& backend) {
#ifdef FERRY_HAS_CUDA
  if (!backend.runs_on_host()) runner_ = make_cuda_runner(backend);
#endif
  if (backend.runs_on_host()) runner_ = make_cpu_runner(backend);
}

SharedState Moe::shared_state() const {
  return {"expert_ranks or placement", seats_.changes(), describe_seats(checksum_of(*seats_.current())),
          describe_seats(checksum_of(seats_.proposed()))};
}

void Moe::init_window(const Membership& member, const Generation& next) const {
  MoeState& fresh = moe_state(Window(next.window.memory.get(), member.comm.layout));
  write_placement(*member.backend, seats_.after(next.state_version), next.members, fresh);
  if (member.window.memory)
    member.backend->copy(&fresh.expert_load, &moe_state(member.comm).expert_load, sizeof(fresh.expert_load));
}

void Moe::enter(const Membership& member, u64 state_version) {
  seats_.advance_to(state_version);
  runner_->enter(member);
}

void Moe::resume(Part part, const Launch& launch) {
  std::visit(
      [&](auto& step) {
        step.part = part;
        runner_->run(&step, launch);
      },
      hooked_steps_.at(part.hook));
}

void Moe::place(const Seats& placement, void* stream) {
  const MoeSignature signature{.opcode = Opcode::kPlacement, .route = checksum_of(placement)};
  communicator_.barrier_at_rest(signature.opaque(), stream, [&] {
    if (comm().shrinks) throw InvalidValue("an Exchange that shrinks keeps its placement; create another");
    check_seats(placement, options_.num_experts, comm().ranks);
    check_same_room(placement, *seats_.current());
    check_still_reached(placement, *seats_.current(), communicator_.membership().members);
    seats_.propose(placement);
  });
  communicator_.backend().drain_window();
  write_placement(communicator_.backend(), seats_.proposed(), communicator_.membership().members,
                  moe_state(comm()));
  seats_.advance_to(seats_.changes() + 1);
}

Counters Moe::counters() {
  return {communicator_.view_of_window(&moe_state(comm()).expert_load[0], DType::kInt64, {own_seats_}),
          communicator_.view_of_window(&comm().window().head().wait_nanoseconds[0], DType::kInt64,
                                       {comm().ranks})};
}

const MoeResults& Moe::await_count(u64 serial, const Launch& launch) {
  const MoeResults& results = moe_results(communicator_.membership().own_control_block());
  communicator_.wait_for([&] { return load_acquire(results.count_serial) == serial; }, launch);
  return results;
}

}  // namespace ferry
