#include "bootstrap/tcp.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <memory>
#include <numeric>

#include "core/folders.h"
#include "core/name_filter.h"
#include "ferry/error.h"

namespace ferry {
namespace {

struct Interface {
  std::string name;
  std::string host;
  bool is_loopback;
  bool is_ipv4;
};

// The host and the port, as numbers. An IPv4 address reads the same on a socket of either family.
std::pair<std::string, int> numbers_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const socklen_t length = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (::getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return {};
  const std::string_view mapped = "::ffff:";
  const std::string written = host.data();
  return {written.starts_with(mapped) ? written.substr(mapped.size()) : written, std::stoi(port.data())};
}

std::pair<std::string, int> end_of(int fd, decltype(&::getsockname) ask) {
  sockaddr_storage address{};
  socklen_t length = sizeof(address);
  auto* general = reinterpret_cast<sockaddr*>(&address);
  return ask(fd, general, &length) == 0 ? numbers_of(general) : std::pair<std::string, int>{};
}

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_to("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    const int family = each->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    const std::string host = numbers_of(each->ifa_addr).first;
    if (host.find('%') != std::string::npos) continue;  // link-local, which means nothing to another host
    found.push_back({each->ifa_name, host, (each->ifa_flags & IFF_LOOPBACK) != 0, family == AF_INET});
  }
  return found;
}

// Every host may have the same address on a bridge for containers, which then leads back here.
std::vector<std::string> hosts_to_try(std::vector<std::string> hosts) {
  if (hosts.size() == 1) return hosts;
  const std::vector<Interface> own = interfaces();
  const auto is_own = [&](const std::string& host) {
    return std::ranges::find(own, host, &Interface::host) != own.end();
  };
  if (!std::ranges::all_of(hosts, is_own)) std::erase_if(hosts, is_own);
  return hosts;
}

void set_option(int fd, int level, int name, int value) {
  ::setsockopt(fd, level, name, &value, sizeof(value));
}

// Sends at once, and has the kernel notice a silent host. A stopped process is not silent: its kernel
// answers.
void tune_connection(int fd) {
  constexpr double kMostSeconds = 1e5;
  const double seconds = min(link_timeout_seconds(), kMostSeconds);
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, max(1, static_cast<int>(seconds / 4)));
  // A lost probe is repeated every second, since a large group has thousands of links that could lose a few.
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(1000 * seconds));
}

// Empty if the host lacks the family.
Descriptor open_socket(int family) {
  Descriptor socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket && (errno == EMFILE || errno == ENFILE)) fail_to("open a socket");
  return socket;
}

using Resolved = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Resolved resolve(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  errno = 0;
  const bool is_known = ::getaddrinfo(host.c_str(), str_cat(port).c_str(), &wanted, &first) == 0;
  if (!is_known && errno == EMFILE) fail_to("look up a host");
  return {is_known ? first : nullptr, ::freeaddrinfo};
}

// A cluster's hosts list their interfaces alike, so the place that answered last is tried first.
std::atomic<std::size_t> last_to_answer = 0;

}  // namespace

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

bool is_on_loopback(const std::string& address) {
  return TcpAddress::parse(address).value().hosts == TcpAddress::loopback().hosts;
}

std::optional<TcpAddress> TcpAddress::parse(const std::string& written) {
  constexpr int kLastPort = 65535;
  const std::size_t at = written.find('@');
  TcpAddress address{parse_int(written.substr(0, at)).value_or(-1)};
  if (at == std::string::npos || address.port < 0 || address.port > kLastPort) return std::nullopt;
  address.hosts = split(written.substr(at + 1), ',');
  return address.hosts.empty() ? std::nullopt : std::optional(address);
}

TcpAddress TcpAddress::of_this_host() {
  const std::optional<std::string> named = env_text("FERRY_INTERFACE");
  const std::optional<std::string> listed = env_text("NCCL_SOCKET_IFNAME");
  const NameFilter filter(listed.value_or("^"));
  std::vector<Interface> usable = interfaces();
  std::erase_if(usable, [&](const Interface& each) {
    return named ? each.name != *named : each.is_loopback || !filter.passes(each.name);
  });
  if (usable.empty()) {
    const std::string setting = named ? str_cat("FERRY_INTERFACE is \"", *named, "\"")
                                      : str_cat("NCCL_SOCKET_IFNAME is \"", listed.value_or(""), "\"");
    throw ResourceError(named || listed
                            ? str_cat(setting, ", but ", host_name(),
                                      " has no such interface with an address; name one from `ip address` in "
                                      "FERRY_INTERFACE")
                            : str_cat("the ranks span hosts, but ", host_name(),
                                      " has no interface with an address; see `ip address`"));
  }
  TcpAddress address;
  for (const bool is_ipv4 : {true, false}) {
    for (const Interface& each : usable) {
      if (each.is_ipv4 == is_ipv4) address.hosts.push_back(each.host);
    }
  }
  return address;
}

std::string TcpAddress::written() const { return str_cat(port, "@", joined(hosts, ",")); }

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat space{};
  ::stat("/proc/self/ns/net", &space);
  return str_cat(boot.empty() ? host_name() : boot, " ", space.st_ino);
}

int longest_backlog() {
  return min(number_in<int>("/proc/sys/net/core/somaxconn").value_or(SOMAXCONN), SOMAXCONN);
}

Descriptor listen_tcp(const TcpAddress& address) {
  const std::string& named = address.hosts.front();
  const std::vector<std::string> hosts =
      is_loopback(named) ? std::vector<std::string>{named == "localhost" ? "127.0.0.1" : named}
                         : std::vector<std::string>{"::", "0.0.0.0"};
  for (const std::string& host : hosts) {
    const Resolved found = resolve(host, address.port);
    Descriptor socket = found ? open_socket(found->ai_family) : Descriptor();
    if (!socket) continue;
    set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    // Connections inherit this. Tuned only when accepted, they would count their time in the queue as
    // silence.
    tune_connection(socket.get());
    if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
  }
  throw ResourceError(
      str_cat("cannot listen on TCP port ", address.port, ": ", errno_text(),
              errno == EADDRINUSE ? "; give a free one, as in FERRY_RENDEZVOUS=host:29511" : ""));
}

Dialler::Dialler(const TcpAddress& address) {
  for (const std::string& host : hosts_to_try(address.hosts)) {
    const Resolved found = resolve(host, address.port);
    for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
      Target& target = targets_.emplace_back(Target{{}, each->ai_addrlen});
      std::memcpy(&target.address, each->ai_addr, each->ai_addrlen);
    }
  }
  order_.resize(targets_.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::rotate(order_, std::ranges::find(order_, last_to_answer.load()));
  dial_next();
}

void Dialler::dial_next() {
  while (!order_.empty()) {
    const std::size_t number = order_.front();
    order_.erase(order_.begin());
    const auto* address = reinterpret_cast<const sockaddr*>(&targets_[number].address);
    Descriptor socket = open_socket(address->sa_family);
    if (!socket || (::connect(socket.get(), address, targets_[number].length) != 0 && errno != EINPROGRESS))
      continue;
    attempts_.push_back({std::move(socket), number});
    dialled_at_ = Clock::now();
    return;
  }
}

Descriptor Dialler::wait(std::chrono::milliseconds timeout) {
  constexpr double kSecondsOfHeadStart = 0.2;
  std::vector<pollfd> watched;
  watched.reserve(attempts_.size());
  for (const Attempt& each : attempts_) watched.push_back({each.socket.get(), POLLOUT, 0});
  ::poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  Attempt connected;
  for (std::size_t at = 0; at < watched.size(); ++at) {
    if (watched[at].revents == 0) continue;
    Attempt ended = std::move(attempts_[at]);
    if (watched[at].revents == POLLOUT && !connected.socket) connected = std::move(ended);
  }
  const bool any_ended = std::erase_if(attempts_, [](const Attempt& each) { return !each.socket; }) != 0;
  if (!connected.socket) {
    if (any_ended || seconds_since(dialled_at_) > kSecondsOfHeadStart) dial_next();
    return {};
  }
  attempts_.clear();
  order_.clear();
  if (targets_.size() > 1) last_to_answer = connected.target;
  ::fcntl(connected.socket.get(), F_SETFL, 0);
  tune_connection(connected.socket.get());
  return std::move(connected.socket);
}

bool Dialler::has_failed() const {
  constexpr double kSecondsToAnswer = 3.5;  // a lost first packet is sent again after 1 and 3
  return order_.empty() && (attempts_.empty() || seconds_since(dialled_at_) > kSecondsToAnswer);
}

int port_of(int fd) { return end_of(fd, ::getsockname).second; }

std::string interface_of(int fd) {
  const std::vector<Interface> own = interfaces();
  const auto found = std::ranges::find(own, end_of(fd, ::getsockname).first, &Interface::host);
  return found == own.end() ? "lo" : found->name;
}

std::string peer_host_of(int fd) { return end_of(fd, ::getpeername).first; }

}  // namespace ferry
