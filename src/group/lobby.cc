#include "group/lobby.h"

#include <charconv>

namespace ferry {

Socket Lobby::call(const std::string& address, const std::string& token, int rank) {
  Socket socket = Socket::connect(address);
  return socket && socket.send(text(token, " ", rank)) ? std::move(socket) : Socket();
}

std::vector<Lobby::Caller> Lobby::callers() {
  constexpr std::size_t kMostUnnamed = 64;  // silent strays must not use up the descriptors
  std::vector<int> watched;
  watched.reserve(unnamed_.size() + 1);
  for (const Socket& socket : unnamed_) watched.push_back(socket.fd());
  watched.push_back(listener_.fd());

  std::vector<Caller> named;
  for (const std::size_t at : readable_among(watched)) {
    if (at + 1 == watched.size()) {
      unnamed_.push_back(listener_.accept());
      continue;
    }
    Socket socket = std::move(unnamed_[at]);
    if (const std::optional<int> rank = rank_of(socket)) named.push_back({*rank, std::move(socket)});
  }
  std::erase_if(unnamed_, [](const Socket& socket) { return !socket; });
  if (unnamed_.size() > kMostUnnamed) unnamed_.erase(unnamed_.begin());
  return named;
}

void Lobby::fill(std::vector<Socket>& sockets, std::vector<int> missing,
                 FunctionRef<void(const std::vector<int>&)> tick) {
  while (!missing.empty()) {
    for (Caller& caller : callers()) {
      if (std::erase(missing, caller.rank) != 0) sockets[caller.rank] = std::move(caller.socket);
    }
    if (!missing.empty()) tick(missing);
  }
}

std::optional<int> Lobby::rank_of(const Socket& socket) const {
  const std::optional<Message> greeting = socket.receive(Socket::Descriptors::kRefuse);
  if (!greeting || !greeting->bytes.starts_with(token_ + " ")) return std::nullopt;
  int rank = 0;
  const char* end = greeting->bytes.data() + greeting->bytes.size();
  const auto [stop, problem] = std::from_chars(greeting->bytes.data() + token_.size() + 1, end, rank);
  return problem == std::errc() && stop == end ? std::optional(rank) : std::nullopt;
}

}  // namespace ferry
