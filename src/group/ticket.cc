#include "group/ticket.h"

#include <memory>
#include <random>

#include "ferry/error.h"
#include "group/lobby.h"
#include "group/star.h"

namespace ferry {
namespace {

constexpr int kVersion = 1;
constexpr int kNameDigits = 12;
constexpr int kTokenDigits = 32;

std::string door_of(const Ticket& ticket, int rank) { return ticket.address(text("door-", rank)); }
std::string answer_of(const Ticket& ticket, int rank) { return text(rank, " answers ", ticket.token); }

// The group of a process that replaces a masked rank. Its first all-gather waits until the exchange admits
// it.
class Replacement {
 public:
  Replacement(Ticket ticket, int rank, InterruptCheck interrupt_check)
      : ticket_(std::move(ticket)), rank_(rank), interrupt_check_(std::move(interrupt_check)) {}

  std::vector<std::string> all_gather(const std::string& blob) {
    if (!star_) await_call();
    SetupWait wait(rank_, "admit it", Patience::from_env(), interrupt_check_);
    try {
      return star_.value().all_gather(blob, wait);
    } catch (...) {
      star_.reset();
      throw;
    }
  }

 private:
  [[nodiscard]] Lobby open_door() const {
    if (Socket::connect(door_of(ticket_, rank_))) {
      throw ResourceError(
          text("rank ", rank_,
               ", Exchange: another process is waiting to replace this rank; start only one for each"),
          {rank_});
    }
    return {door_of(ticket_, rank_), ticket_.token};
  }

  void await_call() {
    SetupWait wait(rank_, "mask it and call admit(), unless they have ended", Patience::from_env(),
                   interrupt_check_);
    Lobby door = open_door();
    while (true) {
      for (Lobby::Caller& caller : door.callers()) {
        if (caller.rank < 0 || caller.rank >= ticket_.size || !caller.socket.send(answer_of(ticket_, rank_)))
          continue;
        star_.emplace(rank_, ticket_.size, caller.rank, std::move(caller.socket));
        return;
      }
      wait.tick({{}, "the ranks of exchange " + ticket_.name});
    }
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

std::string Ticket::written() const { return text("ferry ", kVersion, " ", size, " ", name, " ", token); }

Ticket Ticket::parse(const std::string& written) {
  std::istringstream words(written);
  std::string brand;
  int version = 0;
  Ticket ticket;
  words >> brand >> version >> ticket.size >> ticket.name >> ticket.token;
  if (brand == "ferry" && version > kVersion)
    throw InvalidValue("ticket is from a later Ferry; run the same version as the exchange's other ranks");
  if (brand != "ferry" || version != kVersion || ticket.size < 1 || ticket.size > kMaxRanks ||
      ticket.name.size() != kNameDigits || ticket.token.size() != kTokenDigits) {
    throw InvalidValue(
        "ticket is not one; pass the whole text of Exchange.ticket, from any rank of the exchange");
  }
  return ticket;
}

// A replacement that has stopped, or a stranger at its address, must not hold up the ranks that are serving.
Socket Ticket::call_replacement(int rank, int caller) const {
  constexpr double kSecondsToAnswer = 1;
  Socket socket = Lobby::call(door_of(*this, rank), token, caller);
  if (!socket) return {};
  for (const auto start = Clock::now(); !socket.readable();) {
    if (seconds_since(start) > kSecondsToAnswer)
      throw PeerTimeout(
          text("the replacement for rank ", rank, " (pid ", socket.peer_pid(), ") does not answer"), {rank});
  }
  const std::optional<Message> answer = socket.receive(Socket::Descriptors::kRefuse);
  return answer && answer->bytes == answer_of(*this, rank) ? std::move(socket) : Socket();
}

Group Group::from_ticket(const std::string& ticket, int rank, const InterruptCheck& interrupt_check) {
  const Ticket parsed = Ticket::parse(ticket);
  return {rank, parsed.size,
          [replacement = std::make_shared<Replacement>(parsed, rank, interrupt_check)](
              const std::string& blob) { return replacement->all_gather(blob); }};
}

}  // namespace ferry
