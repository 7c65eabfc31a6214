#include "exchange/membership.h"

#include <unistd.h>

#include <bit>

#include "backends/porter.h"
#include "core/atomic.h"
#include "exchange/arguments.h"
#include "exchange/bulletin.h"
#include "ferry/system.h"

namespace ferry {
namespace {

Card settings_of(const ExchangeOptions& options, i64 ring_bytes) {
  Card card;
  card.set("the version of Ferry", version());
  card.set("device", options.device.is_cuda() ? "cuda" : "cpu");
  card.set("num_experts", options.num_experts);
  card.set("hidden", options.hidden);
  card.set("topk", options.topk);
  card.set("max_tokens", options.max_tokens);
  card.set("ring_bytes", ring_bytes);
  card.set("shrink", options.shrink ? "on" : "off");
  return card;
}

}  // namespace

Peer Peer::with_board(Mapping mapping, int rank, int ranks, const std::string& host, i32 pid, Device device) {
  Peer peer{.board = as_board(mapping.memory), .board_handle = std::move(mapping.handle)};
  Board& board = *peer.board;
  put_text(board.host, host);
  board.pid = pid;
  board.rank = rank;
  board.ranks = ranks;
  board.cuda_index = device.cuda_index;
  board.clock_offset = device.is_cuda() ? kUnknownOffset : 0;
  return peer;
}

Mapping Membership::open(int rank, int ranks, const ExchangeOptions& options) {
  check_options(options, ranks);
  patience = Patience::from_env();
  patience.limit_seconds = options.timeout_seconds.value_or(patience.limit_seconds);
  patience.setting = "timeout= or FERRY_TIMEOUT";
  backend = options.device.is_cuda() ? make_cuda_backend(options.device.cuda_index, options.num_sms)
                                     : make_cpu_backend();
  seats = SeatPlan(seats_of(options, ranks));
  const i64 ring_bytes =
      options.ring_bytes.value_or(greater(backend->default_ring_bytes(), 2 * least_ring_bytes(ranks)));
  settings = settings_of(options, ring_bytes);
  ticket = Ticket::random(ranks);

  const WindowLayout layout = WindowLayout::of(
      ranks, ring_bytes, SlotLayout::of(ranks, options.max_tokens, options.hidden, options.topk));
  Mapping first = backend->create_window(layout.arena + options.arena_bytes);
  window_bytes = first.bytes - options.arena_bytes;
  arena = std::make_shared<Arena>(first.memory.get() + layout.arena, options.arena_bytes);
  peers.resize(ranks);
  peers[rank] = Peer::with_board(create_host_memory(kBoardName, kBoardBytes), rank, ranks, host_name(),
                                 ::getpid(), options.device);
  store_release(peers[rank].board->format, Board::kFormat);
  node = env_text("FERRY_NODE").value_or("");
  self = {rank, ranks, first.memory.get(), layout, peers[rank].board.get(), 0, options.shrink};
  return first;
}

void Membership::furnish(const Generation& next) const {
  std::byte* pages = next.window.memory.get();
  const Window fresh(pages, self.layout);
  backend->fill(pages, 0, self.layout.ring);

  const auto tables = std::make_unique<Tables>();
  fill_table(seats.after(next.placings), next.members, tables->placement);
  for (int rank = 0; rank < self.ranks; ++rank) {
    tables->windows[rank] = rank == self.rank ? self.base : next.peers[rank].window.get();
    // Of a remote rank's window only the ring is here, as its mirror. Other places in it serve as offsets.
    if (!next.on_fabric && next.topology.are_apart(self.rank, rank)) {
      tables->windows[rank] =
          std::bit_cast<std::byte*>(std::bit_cast<i64>(next.span->mirror_rings[rank]) - self.layout.ring);
    }
    if (!std::ranges::binary_search(next.members, rank))
      stand_in_for(rank, fresh, self.layout.slots,
                   [&](void* first, u8 value, i64 bytes) { backend->fill(first, value, bytes); });
  }
  backend->copy(&fresh.head().tables, tables.get(), sizeof(Tables));
  if (next.span) backend->copy(&fresh.head().crossing, &next.span->crossing, sizeof(Crossing));
  const Progress progress{
      .step = next.origin, .origin = next.origin, .admission = admission_in(next), .agreed = next.origin};
  backend->copy(&fresh.head().progress, &progress, sizeof(progress));

  if (!window.memory) return;
  backend->copy(&fresh.head().statistics, &self.window().head().statistics, sizeof(Statistics));
  if (const i64 used = arena->used_bytes(); used > 0)
    backend->copy(pages + self.layout.arena, self.base + self.layout.arena, used);
}

u64 Membership::admission_in(const Generation& next) const {
  return std::ranges::includes(members, next.members) ? admission : next.origin;
}

void Membership::enter(Generation next) {
  admission = admission_in(next);
  if (window.memory) {
    backend->replace_pages(window, std::move(next.window));
  } else {
    window = std::move(next.window);
    window.handle = {};
  }
  // A member that stays keeps its link, which must outlast any attempt at a new generation.
  for (int rank = 0; rank < self.ranks; ++rank) {
    Peer& joined = next.peers[rank];
    if (rank == self.rank) continue;
    const bool stays = std::ranges::binary_search(next.members, rank);
    if (stays && !is_member(rank)) {
      peers[rank] = std::move(joined);
      continue;
    }
    peers[rank].window = joined.window;
    if (!stays) peers[rank].link = {};
  }
  members = std::move(next.members);
  calls = 0;
  calls_differed = next.calls_differed;
  awaited = std::move(next.awaited);
  seats.advance_to(next.placings);
  ticket = next.ticket;
  self.tag = static_cast<u32>(std::hash<std::string>{}(ticket.name));
  topology = std::move(next.topology);
  why_apart = std::move(next.why_apart);
  on_fabric = next.on_fabric;
  door = std::move(next.door);
  doors = std::move(next.doors);
  std::swap(span, next.span);  // the old one closes after the nudge that explains it
  backend->use_network(on_fabric ? nullptr : span.get(), runs_across_nodes());

  for (const int member : members) {
    Board& each = board(member);
    if (member != self.rank && each.is_copy == 0) continue;
    put_text(each.exchange, ticket.name);
    for (int rank = 0; rank < self.ranks; ++rank) each.members[rank] = is_member(rank) ? 1 : 0;
    if (member == self.rank) continue;
    raise_to(each.finished, next.origin);
    store_release(each.regrouping, 0);
    store_release(each.heartbeat, nanoseconds_now());
    raise_to(each.generation, next.number);
  }
  Board& own = own_board();
  store_release(own.finished, next.origin);
  store_release(own.waiting_in, 0);
  store_release(own.gated, 0);
  store_release(own.abort_from, kNever);
  for (Exclusion& exclusion : own.exclusions) store_release(exclusion, Exclusion::kNone);
  store_release(own.failure, Outcome::kFine);
  store_release(own.regrouping, 0);
  store_release(own.heartbeat, nanoseconds_now());
  store_release(own.generation, next.number);
  if (span || next.span) nudge();
}

void Membership::take_proposed_seats() {
  const auto table = std::make_unique<PlacementTable>();
  fill_table(seats.proposed(), members, *table);
  backend->copy(&self.window().head().tables.placement, table.get(), sizeof(PlacementTable));
  seats.advance_to(seats.changes() + 1);
}

Boards Membership::boards() const {
  Boards result(self.ranks);
  for (const int rank : members) result[rank] = &board(rank);
  return result;
}

void Membership::nudge() const {
  const std::string bulletin = span ? Bulletin::of(boards(), own_board()).bytes() : "";
  for (const Peer& peer : peers) {
    if (peer.link) peer.link.offer(peer.link.is_tcp() ? bulletin : "");
  }
}

void Membership::send_reason(i32 number) const {
  if (!span) return;
  const std::string_view reason = &own_board().reasons[number][0];
  for (const int peer : span->remote) {
    Parcel parcel;
    std::memcpy(parcel.add_bytes(Record::kReason, u64{Board::kReasonBytes} * number, reason.size() + 1),
                reason.data(), reason.size() + 1);
    span->port->send_at_once(peer, parcel);
  }
  // The step would overtake it. A peer that is stopped reads it on waking.
  if (on_fabric) span->port->get_receipts_briefly();
}

void Membership::await_delivery(const InterruptCheck& interrupt_check) const {
  if (!span) return;
  if (on_fabric) return nudge();  // the rows are there, and only a bulletin can say so
  const u64 generation = own_board().generation;
  const auto goes_on = [&](int rank) {
    return is_present(board(rank)) && !has_halted(board(rank), generation);
  };
  // It finds the rows in its socket when it continues.
  const auto is_stopped = [&](int rank) { return silent_seconds(board(rank)) > kSilentSeconds; };
  if (span->porter) span->porter->catch_up();
  span->port->ask_for_receipts();
  SetupWait wait(self.rank, "take in this rank's last rows", patience, interrupt_check);
  while (goes_on(self.rank)) {
    std::vector<int> owing = span->port->await_receipts();
    std::erase_if(owing, [&](int rank) { return !goes_on(rank) || is_stopped(rank); });
    if (owing.empty()) return;
    wait.tick({owing, describe(boards(), owing)});
  }
}

}  // namespace ferry
