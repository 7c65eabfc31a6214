#include "bootstrap/listener.h"

namespace ferry {

Socket Listener::call(const std::string& address, const std::string& token, int rank,
                      const std::string& purpose) {
  return greet(Socket::connect(address), token, rank, purpose);
}

Socket Listener::greet(Socket socket, const std::string& token, int rank, const std::string& purpose) {
  return socket && socket.send(str_cat(token, " ", rank, purpose.empty() ? "" : " ", purpose))
             ? std::move(socket)
             : Socket();
}

std::vector<Listener::Caller> Listener::callers(const std::string& purpose) {
  if (look_at_callers(purpose).empty()) let_in(kWaitSlice);
  std::vector<Caller> found;
  for (Caller* caller : look_at_callers(purpose)) found.push_back(std::move(*caller));
  return found;
}

std::vector<Listener::Caller*> Listener::look_at_callers(const std::string& purpose) {
  constexpr int kMostTurns = 1024;  // strays that never stop calling must not hold this up
  // One that has left came for an earlier rendezvous of the same name.
  std::erase_if(named_, [](const Caller& caller) { return !caller.socket || caller.has_left(); });
  for (int turn = 0; turn < kMostTurns && let_in({});) ++turn;
  std::vector<Caller*> found;
  for (Caller& caller : named_) {
    if (caller.purpose == purpose && !caller.has_left()) found.push_back(&caller);
  }
  return found;
}

void Listener::fill(std::vector<Socket>& sockets, std::vector<int> missing,
                    FunctionRef<void(const std::vector<int>&)> tick, const std::string& purpose) {
  most_unnamed_ = max(most_unnamed_, missing.size());  // all may have connected before any has spoken
  while (!missing.empty()) {
    for (Caller& caller : callers(purpose)) {
      if (std::erase(missing, caller.rank) != 0) sockets[caller.rank] = std::move(caller.socket);
    }
    if (!missing.empty()) tick(missing);
  }
}

bool Listener::let_in(std::chrono::milliseconds timeout) {
  std::vector<int> watched;
  watched.reserve(unnamed_.size() + 1);
  for (const Socket& socket : unnamed_) watched.push_back(socket.fd());
  watched.push_back(listener_.fd());

  const std::vector<std::size_t> ready = readable_among(watched, timeout);
  for (const std::size_t at : ready) {
    if (at + 1 == watched.size()) {
      unnamed_.push_back(listener_.accept());
    } else {
      read_greeting(unnamed_[at]);
    }
  }
  std::erase_if(unnamed_, [](const Socket& socket) { return !socket; });
  if (unnamed_.size() > most_unnamed_) unnamed_.erase(unnamed_.begin());
  return !ready.empty();
}

// Leaves `socket` empty, unless more of the greeting is to come.
void Listener::read_greeting(Socket& socket) {
  std::string greeting;
  const Socket::Mail mail = socket.take(greeting);
  if (mail == Socket::Mail::kNone) return;
  Socket caller = std::move(socket);
  if (mail != Socket::Mail::kMessage || !greeting.starts_with(token_ + " ")) return;
  const std::string rest = greeting.substr(token_.size() + 1);
  const std::size_t space = rest.find(' ');
  if (const std::optional<int> rank = parse_int(rest.substr(0, space)))
    named_.push_back({*rank, std::move(caller), space == std::string::npos ? "" : rest.substr(space + 1)});
}

}  // namespace ferry
