#include "comm/membership/membership.h"

#include <unistd.h>

#include "comm/checks.h"
#include "comm/health/heartbeat.h"
#include "core/atomic.h"
#include "ferry/system.h"
#include "transport/net/send_proxy.h"

namespace ferry {

Peer Peer::with_control_block(int rank, int ranks, const std::string& host, i32 pid, Device device,
                              bool is_copy) {
  // Heartbeats fill only a few pages of a copy, and a rank may hold hundreds.
  Mapping mapping =
      (is_copy ? create_sparse_host_memory : create_host_memory)(kControlBlockName, kControlBlockBytes);
  Peer peer{.control_block = as_control_block(mapping.memory),
            .control_block_handle = std::move(mapping.handle)};
  ControlBlock& control_block = *peer.control_block;
  put_text(control_block.host, host);
  control_block.pid = pid;
  control_block.rank = rank;
  control_block.ranks = ranks;
  control_block.cuda_index = device.cuda_index;
  control_block.clock_offset = device.is_cuda() ? kUnknownOffset : 0;
  control_block.is_copy = is_copy ? 1 : 0;
  store_release(control_block.format, ControlBlock::kFormat);
  return peer;
}

Mapping Membership::open(int rank, int ranks, int group_size, const CommOptions& options) {
  check_options(options, group_size);
  const Requirements needs = operation->requirements(ranks);
  if (options.ring_bytes) check_range("ring_bytes", *options.ring_bytes, needs.least_ring_bytes, kMostBytes);
  timeouts = Timeouts::from_env();
  timeouts.limit_seconds = options.timeout_seconds.value_or(timeouts.limit_seconds);
  timeouts.setting = "timeout= or FERRY_TIMEOUT";
  backend = options.device.is_cuda() ? make_cuda_backend(options.device.cuda_index, options.num_sms)
                                     : make_cpu_backend();
  operation->start(*backend);
  const i64 ring_bytes =
      options.ring_bytes.value_or(max(backend->default_ring_bytes(), 2 * needs.least_ring_bytes));
  settings = {{"the version of Ferry", version()},
              {"device", options.device.is_cuda() ? "cuda" : "cpu"},
              {"max_ranks", str_cat(ranks)}};
  settings.insert(settings.end(), needs.settings.begin(), needs.settings.end());
  settings.insert(settings.end(),
                  {{"ring_bytes", str_cat(ring_bytes)}, {"shrink", options.shrink ? "on" : "off"}});
  ticket = Ticket::random(ranks);

  const WindowLayout layout = WindowLayout::of(ranks, ring_bytes, needs.banks, needs.state_bytes);
  Mapping first = backend->create_window(layout.arena + options.arena_bytes);
  window_bytes = first.bytes - options.arena_bytes;
  arena = std::make_shared<Arena>(first.memory.get() + layout.arena, options.arena_bytes);
  peers.resize(ranks);
  peers[rank] = Peer::with_control_block(rank, ranks, host_name(), ::getpid(), options.device, false);
  expects_other_nodes = options.across_nodes || (ranks > group_size && ranks > kMaxNodeRanks);
  node = env_text("FERRY_NODE").value_or("");
  comm = {rank, ranks, first.memory.get(), layout, peers[rank].control_block.get(), 0, options.shrink};
  return first;
}

void Membership::init_window(const Generation& next) const {
  std::byte* pages = next.window.memory.get();
  const Window fresh(pages, comm.layout);
  backend->fill(pages, 0, next.is_asleep ? comm.layout.signals : comm.layout.ring);

  std::array<std::byte*, kMaxRanks> windows{};
  for (int rank = 0; rank < comm.ranks; ++rank) {
    windows[rank] = rank == comm.rank ? comm.base : next.peers[rank].window.get();
    if (!next.on_fabric && next.topology.are_apart(comm.rank, rank))
      windows[rank] = next.net->nominal_window_of(rank, comm.layout);
    if (!next.is_member(rank) && !next.is_asleep)
      mark_absent(rank, fresh, comm.layout.slots,
                  [&](void* first, u8 value, i64 bytes) { backend->fill(first, value, bytes); });
  }
  backend->copy(&fresh.head().windows, &windows, sizeof(windows));
  if (next.net) backend->copy(&fresh.head().net_state, &next.net->net_state, sizeof(NetDeviceState));
  const Progress progress{
      .step = next.origin,
      .origin = next.origin,
      .admission = next.admission,
      .agreed = next.origin,
      // So that a stray graph replay waits for no peer. It may still fault, on outputs in the window.
      .halted = next.is_asleep ? Outcome::kAborted : Outcome::kFine};
  backend->copy(&fresh.head().progress, &progress, sizeof(progress));

  operation->init_window(*this, next);

  if (!window.memory) return;
  backend->copy(&fresh.head().wait_nanoseconds, &comm.window().head().wait_nanoseconds,
                sizeof(WindowHead::wait_nanoseconds));
  if (const i64 used = arena->used_bytes(); used > 0) backend->copy(arena_in(next), arena_in(*this), used);
}

std::byte* Membership::arena_in(const Generation& generation) const {
  if (generation.saved_arena.memory) return generation.saved_arena.memory.get();
  return generation.window.memory.get() + comm.layout.arena;
}

void Membership::enter(Generation next) {
  if (window.memory) {
    backend->replace_pages(window, std::move(next.window));
    next.window = std::move(window);
  }
  next.window.handle = {};
  // A member that stays keeps its link, which must outlast any attempt at a new generation.
  for (int rank = 0; rank < comm.ranks; ++rank) {
    if (rank != comm.rank && next.is_member(rank) && !is_member(rank)) continue;
    peers[rank].window = next.peers[rank].window;
    if (!next.is_member(rank)) peers[rank].link = {};
    std::swap(peers[rank], next.peers[rank]);
  }
  // Its network closes after the notification that explains it.
  const auto last = std::exchange<Generation>(*this, std::move(next));
  comm.tag = static_cast<u32>(std::hash<std::string>{}(ticket.name));
  backend->use_network(on_fabric ? nullptr : net.get(), runs_across_nodes());
  operation->enter(*this, state_version);

  for (const int member : members) {
    ControlBlock& each = control_block(member);
    if (member != comm.rank && each.is_copy == 0) continue;
    put_text(each.exchange, ticket.name);
    for (int rank = 0; rank < comm.ranks; ++rank) each.members[rank] = is_member(rank) ? 1 : 0;
    if (member == comm.rank) continue;
    raise_to(each.finished, origin);
    store_release(each.regrouping, 0);
    store_release(each.heartbeat, nanoseconds_now());
    raise_to(each.generation, number);
  }
  ControlBlock& own = own_control_block();
  store_release(own.finished, origin);
  store_release(own.waiting_in, 0);
  store_release(own.gated, 0);
  store_release(own.abort_from, kNever);
  for (Exclusion& exclusion : own.exclusions) store_release(exclusion, Exclusion::kNone);
  store_release(own.failure, Outcome::kFine);
  store_release(own.regrouping, 0);
  store_release(own.heartbeat, nanoseconds_now());
  store_release(own.generation, number);
  if (net || last.net) notify_peers();
}

ControlBlocks Membership::control_blocks() const {
  ControlBlocks result(comm.ranks);
  for (const int rank : members) result[rank] = &control_block(rank);
  return result;
}

void Membership::notify_peers() const {
  const std::string heartbeat = net ? Heartbeat::of(control_blocks(), own_control_block()).bytes() : "";
  for (const Peer& peer : peers) {
    if (peer.link) peer.link.offer(peer.link.is_tcp() ? heartbeat : "");
  }
}

void Membership::send_reason(i32 number) const {
  if (!net) return;
  const std::string_view reason = &own_control_block().reasons[number][0];
  for (const int peer : net->remote) {
    ActiveMessage message;
    std::memcpy(
        message.add_bytes(WireOp::kReason, u64{ControlBlock::kReasonBytes} * number, reason.size() + 1),
        reason.data(), reason.size() + 1);
    net->endpoint->send_at_once(peer, message);
  }
  // The step would overtake it. A peer that is stopped reads it on waking.
  if (on_fabric) net->endpoint->get_acks_briefly();
}

void Membership::await_delivery(const InterruptCheck& interrupt_check) const {
  if (!net) return;
  if (on_fabric) return notify_peers();  // the rows are there, and only a heartbeat can say so
  const u64 generation = own_control_block().generation;
  const auto goes_on = [&](int rank) {
    return is_present(control_block(rank)) && !has_halted(control_block(rank), generation);
  };
  // It finds the rows in its socket when it continues.
  const auto is_stopped = [&](int rank) { return silent_seconds(control_block(rank)) > kSilentSeconds; };
  if (net->send_proxy) net->send_proxy->catch_up();
  net->endpoint->ask_for_acks();
  SetupWait wait(comm.rank, "take in this rank's last rows", timeouts, interrupt_check);
  while (goes_on(comm.rank)) {
    std::vector<int> owing = net->endpoint->await_acks();
    std::erase_if(owing, [&](int rank) { return !goes_on(rank) || is_stopped(rank); });
    if (owing.empty()) return;
    wait.tick({owing, describe(control_blocks(), owing)});
  }
}

}  // namespace ferry
