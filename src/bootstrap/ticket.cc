#include "bootstrap/ticket.h"

#include <map>
#include <memory>
#include <random>

#include "bootstrap/bootstrap.h"
#include "bootstrap/tcp.h"
#include "ferry/error.h"

namespace ferry {
namespace {

constexpr int kVersion = 2;  // 1 has no rejoin listeners
constexpr const char* kToReplace = "replace";
constexpr int kNameDigits = 12;
constexpr int kTokenDigits = 32;

std::string waiting_room_of(const Ticket& ticket, int rank) {
  return ticket.address(str_cat("rejoin-", rank));
}
std::string answer_of(const Ticket& ticket, int rank) { return str_cat(rank, " answers ", ticket.token); }

// The group of a process that replaces a masked rank. Its first all-gather waits until the exchange admits
// it.
class Replacement {
 public:
  Replacement(Ticket ticket, int rank, InterruptCheck interrupt_check)
      : ticket_(std::move(ticket)), rank_(rank), interrupt_check_(std::move(interrupt_check)) {}

  std::vector<std::string> all_gather(const std::string& blob) {
    const Creation::Round round = Creation::next_round();
    if (round.is_first) bootstrap_.reset();  // the members have dropped that of an earlier try
    if (!bootstrap_) await_call(round.timeouts);
    SetupWait wait(rank_, "admit it", once_all_have_come(round.timeouts), interrupt_check_);
    try {
      return bootstrap_.value().all_gather(blob, wait);
    } catch (...) {
      bootstrap_.reset();
      throw;
    }
  }

 private:
  struct Call {
    std::optional<Dialler> dialler;
    Clock::time_point dialled_at;
    Socket socket;
  };

  [[nodiscard]] Listener open_waiting_room() const {
    if (Socket::connect(waiting_room_of(ticket_, rank_))) {
      throw ResourceError(
          str_cat("rank ", rank_,
                  ", Exchange: another process is waiting to replace this rank; start only one for each"),
          {rank_});
    }
    return {waiting_room_of(ticket_, rank_), ticket_.token};
  }

  // A member on this host calls at its Unix socket. Any other cannot know where it is, so it calls them.
  void await_call(const Timeouts& timeouts) {
    SetupWait wait(rank_, "mask it and call admit(), unless they have ended", timeouts, interrupt_check_);
    const Late members{{}, "the ranks of exchange " + ticket_.name};
    std::map<std::string, Call> calls;  // by rejoin listener
    i64 addresses = 0;
    for (const std::string& rejoin_listener : ticket_.rejoin_addresses) {
      calls[rejoin_listener];
      addresses += std::ssize(TcpAddress::parse(rejoin_listener).value().hosts);
    }
    make_room_for_descriptors(addresses);
    Listener room = open_waiting_room();
    for (; !bootstrap_; wait.tick(members)) {
      for (auto& [rejoin_listener, call] : calls) {
        if (const std::string other = pursue(rejoin_listener, call); !other.empty()) calls[other];
      }
      for (Listener::Caller& caller : room.callers()) answer(caller.rank, caller.socket);
    }
  }

  // Never waits, since a member gives up on a replacement that is slow to answer. A member says its rank to
  // admit this process, or else the rejoin listener of the member that would, which this returns.
  std::string pursue(const std::string& rejoin_listener, Call& call) {
    constexpr double kSecondsBetweenCalls = 4;
    const bool is_due = seconds_since(call.dialled_at) > kSecondsBetweenCalls;
    if (!call.socket && (!call.dialler || (call.dialler->has_failed() && is_due)))
      call = {Dialler(TcpAddress::parse(rejoin_listener).value()), Clock::now()};
    if (!call.socket)
      call.socket = Listener::greet(Socket(call.dialler.value().wait({})), ticket_.token, rank_, kToReplace);
    std::string said;
    const Socket::Mail mail = call.socket ? call.socket.take(said) : Socket::Mail::kNone;
    if (mail == Socket::Mail::kNone || TcpAddress::parse(said)) return said;
    answer(parse_int(said).value_or(-1), call.socket);
    call.socket = {};
    return {};
  }

  void answer(int caller, Socket& socket) {
    if (!bootstrap_ && caller >= 0 && caller < ticket_.size && socket.send(answer_of(ticket_, rank_)))
      bootstrap_.emplace(rank_, ticket_.size, caller, std::move(socket));
  }

  Ticket ticket_;
  int rank_;
  InterruptCheck interrupt_check_;
  std::optional<Bootstrap> bootstrap_;
};

}  // namespace

std::string random_digits(int count) {
  std::random_device random;
  std::string digits;
  while (std::ssize(digits) < count) digits += str_cat(std::hex, random() % 16);
  return digits;
}

Ticket Ticket::random(int size) { return {size, random_digits(kNameDigits), random_digits(kTokenDigits)}; }

std::string Ticket::written() const {
  std::string result =
      str_cat("ferry ", rejoin_addresses.empty() ? 1 : kVersion, " ", size, " ", name, " ", token);
  for (const std::string& rejoin_listener : rejoin_addresses) result += " " + rejoin_listener;
  return result;
}

Ticket Ticket::abridged() const {
  if (rejoin_addresses.empty()) return *this;
  const auto outer = std::ranges::find_if_not(rejoin_addresses, is_on_loopback);
  return {size, name, token, {outer == rejoin_addresses.end() ? rejoin_addresses[0] : *outer}};
}

Ticket Ticket::parse(const std::string& written) {
  std::istringstream words(written);
  std::string brand;
  int version = 0;
  Ticket ticket;
  words >> brand >> version >> ticket.size >> ticket.name >> ticket.token;
  for (std::string rejoin_listener; version == kVersion && words >> rejoin_listener;)
    ticket.rejoin_addresses.push_back(rejoin_listener);
  const auto is_tcp = [](const std::string& address) { return TcpAddress::parse(address).has_value(); };
  const bool has_listeners =
      !ticket.rejoin_addresses.empty() && std::ranges::all_of(ticket.rejoin_addresses, is_tcp);
  if (brand == "ferry" && version > kVersion)
    throw InvalidValue("ticket is from a later Ferry; run the same version as the exchange's other ranks");
  if (brand != "ferry" || (version != 1 && !has_listeners) || ticket.size < 1 || ticket.size > kMaxRanks ||
      ticket.name.size() != kNameDigits || ticket.token.size() != kTokenDigits) {
    throw InvalidValue(
        "ticket is not one; pass the whole text of Exchange.ticket, from any rank of the exchange");
  }
  return ticket;
}

// A replacement that has stopped, or a stranger at its address, must not hold up the ranks that are serving.
Socket Ticket::call_replacement(int rank, int caller, Listener* rejoin_listener) const {
  constexpr double kSecondsToAnswer = 1;
  Socket socket = Listener::call(waiting_room_of(*this, rank), token, caller);
  if (!socket && rejoin_listener != nullptr) {
    for (Listener::Caller* waiting : rejoin_listener->look_at_callers(kToReplace)) {
      if (!socket && waiting->rank == rank && waiting->socket.send(str_cat(caller)))
        socket = std::move(waiting->socket);
    }
  }
  if (!socket) return {};
  std::string answer;
  for (const auto start = Clock::now(); !socket.readable() || socket.take(answer) == Socket::Mail::kNone;) {
    if (seconds_since(start) > kSecondsToAnswer)
      throw PeerTimeout(
          str_cat("the replacement for rank ", rank, " (", socket.peer_text(), ") does not answer"), {rank});
  }
  return answer == answer_of(*this, rank) ? std::move(socket) : Socket();
}

void Ticket::redirect_replacements(Listener& rejoin_listener, const std::string& to) {
  for (const Listener::Caller* waiting : rejoin_listener.look_at_callers(kToReplace))
    waiting->socket.offer(to);
}

Group Group::from_ticket(const std::string& ticket, int rank, const InterruptCheck& interrupt_check) {
  const Ticket parsed = Ticket::parse(ticket);
  return {rank, parsed.size,
          [replacement = std::make_shared<Replacement>(parsed, rank, interrupt_check)](
              const std::string& blob) { return replacement->all_gather(blob); }};
}

}  // namespace ferry
