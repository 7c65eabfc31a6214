#include "group/ticket.h"

#include <charconv>
#include <map>
#include <memory>
#include <random>

#include "ferry/error.h"
#include "group/star.h"
#include "group/tcp.h"

namespace ferry {
namespace {

constexpr int kVersion = 2;  // 1 has no doors
constexpr const char* kToReplace = "replace";
constexpr int kNameDigits = 12;
constexpr int kTokenDigits = 32;

std::string waiting_room_of(const Ticket& ticket, int rank) { return ticket.address(text("door-", rank)); }
std::string answer_of(const Ticket& ticket, int rank) { return text(rank, " answers ", ticket.token); }

// The group of a process that replaces a masked rank. Its first all-gather waits until the exchange admits
// it.
class Replacement {
 public:
  Replacement(Ticket ticket, int rank, InterruptCheck interrupt_check)
      : ticket_(std::move(ticket)), rank_(rank), interrupt_check_(std::move(interrupt_check)) {}

  std::vector<std::string> all_gather(const std::string& blob) {
    const Creation::Round round = Creation::next_round();
    if (round.is_first) star_.reset();  // the members have dropped that of an earlier try
    if (!star_) await_call(round.patience);
    SetupWait wait(rank_, "admit it", once_all_have_come(round.patience), interrupt_check_);
    try {
      return star_.value().all_gather(blob, wait);
    } catch (...) {
      star_.reset();
      throw;
    }
  }

 private:
  struct Call {
    std::optional<Dialler> dialler;
    Clock::time_point dialled_at;
    Socket socket;
  };

  [[nodiscard]] Lobby open_waiting_room() const {
    if (Socket::connect(waiting_room_of(ticket_, rank_))) {
      throw ResourceError(
          text("rank ", rank_,
               ", Exchange: another process is waiting to replace this rank; start only one for each"),
          {rank_});
    }
    return {waiting_room_of(ticket_, rank_), ticket_.token};
  }

  // A member on this host calls at its Unix socket. Any other cannot know where it is, so it calls them.
  void await_call(const Patience& patience) {
    SetupWait wait(rank_, "mask it and call admit(), unless they have ended", patience, interrupt_check_);
    const Late members{{}, "the ranks of exchange " + ticket_.name};
    std::map<std::string, Call> calls;  // by door
    i64 addresses = 0;
    for (const std::string& door : ticket_.doors) {
      calls[door];
      addresses += std::ssize(TcpAddress::parse(door).value().hosts);
    }
    make_room_for_descriptors(addresses);
    Lobby room = open_waiting_room();
    for (; !star_; wait.tick(members)) {
      for (auto& [door, call] : calls) {
        if (const std::string other = pursue(door, call); !other.empty()) calls[other];
      }
      for (Lobby::Caller& caller : room.callers()) answer(caller.rank, caller.socket);
    }
  }

  // Never waits, since a member gives up on a replacement that is slow to answer. A member says its rank to
  // admit this process, or else the door of the member that would, which this returns.
  std::string pursue(const std::string& door, Call& call) {
    constexpr double kSecondsBetweenCalls = 4;
    if (!call.socket && (!call.dialler || seconds_since(call.dialled_at) > kSecondsBetweenCalls))
      call = {Dialler(TcpAddress::parse(door).value()), Clock::now()};
    if (!call.socket)
      call.socket = Lobby::greet(Socket(call.dialler.value().wait({})), ticket_.token, rank_, kToReplace);
    std::string said;
    const Socket::Mail mail = call.socket ? call.socket.take(said) : Socket::Mail::kNone;
    if (mail == Socket::Mail::kNone || TcpAddress::parse(said)) return said;
    int caller = -1;
    std::from_chars(said.data(), said.data() + said.size(), caller);
    answer(caller, call.socket);
    call.socket = {};
    return {};
  }

  void answer(int caller, Socket& socket) {
    if (!star_ && caller >= 0 && caller < ticket_.size && socket.send(answer_of(ticket_, rank_)))
      star_.emplace(rank_, ticket_.size, caller, std::move(socket));
  }

  Ticket ticket_;
  int rank_;
  InterruptCheck interrupt_check_;
  std::optional<Star> star_;
};

}  // namespace

std::string random_digits(int count) {
  std::random_device random;
  std::string digits;
  while (std::ssize(digits) < count) digits += text(std::hex, random() % 16);
  return digits;
}

Ticket Ticket::random(int size) { return {size, random_digits(kNameDigits), random_digits(kTokenDigits)}; }

std::string Ticket::written() const {
  std::string result = text("ferry ", doors.empty() ? 1 : kVersion, " ", size, " ", name, " ", token);
  for (const std::string& door : doors) result += " " + door;
  return result;
}

Ticket Ticket::abridged() const {
  if (doors.empty()) return *this;
  const auto outer = std::ranges::find_if_not(doors, is_on_loopback);
  return {size, name, token, {outer == doors.end() ? doors[0] : *outer}};
}

Ticket Ticket::parse(const std::string& written) {
  std::istringstream words(written);
  std::string brand;
  int version = 0;
  Ticket ticket;
  words >> brand >> version >> ticket.size >> ticket.name >> ticket.token;
  for (std::string door; version == kVersion && words >> door;) ticket.doors.push_back(door);
  const bool has_doors =
      !ticket.doors.empty() && std::ranges::all_of(ticket.doors, [](const std::string& door) {
        return TcpAddress::parse(door).has_value();
      });
  if (brand == "ferry" && version > kVersion)
    throw InvalidValue("ticket is from a later Ferry; run the same version as the exchange's other ranks");
  if (brand != "ferry" || (version != 1 && !has_doors) || ticket.size < 1 || ticket.size > kMaxRanks ||
      ticket.name.size() != kNameDigits || ticket.token.size() != kTokenDigits) {
    throw InvalidValue(
        "ticket is not one; pass the whole text of Exchange.ticket, from any rank of the exchange");
  }
  return ticket;
}

// A replacement that has stopped, or a stranger at its address, must not hold up the ranks that are serving.
Socket Ticket::call_replacement(int rank, int caller, Lobby* door) const {
  constexpr double kSecondsToAnswer = 1;
  Socket socket = Lobby::call(waiting_room_of(*this, rank), token, caller);
  if (!socket && door != nullptr) {
    for (Lobby::Caller* waiting : door->look_at_callers(kToReplace)) {
      if (!socket && waiting->rank == rank && waiting->socket.send(text(caller)))
        socket = std::move(waiting->socket);
    }
  }
  if (!socket) return {};
  for (const auto start = Clock::now(); !socket.readable();) {
    if (seconds_since(start) > kSecondsToAnswer)
      throw PeerTimeout(
          text("the replacement for rank ", rank, " (", socket.peer_text(), ") does not answer"), {rank});
  }
  const std::optional<Message> answer = socket.receive(Socket::Descriptors::kRefuse);
  return answer && answer->bytes == answer_of(*this, rank) ? std::move(socket) : Socket();
}

void Ticket::redirect_replacements(Lobby& door, const std::string& to) {
  for (const Lobby::Caller* waiting : door.look_at_callers(kToReplace)) waiting->socket.offer(to);
}

Group Group::from_ticket(const std::string& ticket, int rank, const InterruptCheck& interrupt_check) {
  const Ticket parsed = Ticket::parse(ticket);
  return {rank, parsed.size,
          [replacement = std::make_shared<Replacement>(parsed, rank, interrupt_check)](
              const std::string& blob) { return replacement->all_gather(blob); }};
}

}  // namespace ferry
