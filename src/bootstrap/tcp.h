#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/timeouts.h"

// TCP connections between hosts. They carry set-up and signs of life, and never rows.
namespace ferry {

// Written as "PORT@HOST,HOST". Any one of the hosts will do.
struct TcpAddress {
  int port = 0;
  std::vector<std::string> hosts;

  // Empty for any other text, such as the name of a Unix socket.
  static std::optional<TcpAddress> parse(const std::string& written);

  // This host with any port: by the interface that FERRY_INTERFACE names, or by all that are up and that
  // NCCL_SOCKET_IFNAME allows.
  static TcpAddress of_this_host();
  static TcpAddress loopback() { return {0, {"127.0.0.1"}}; }

  [[nodiscard]] std::string written() const;
};

bool is_loopback(const std::string& host);

// Takes a written `TcpAddress`.
bool is_on_loopback(const std::string& address);

// The same text for processes that reach one another over loopback.
std::string network_identity();

// How many connections the kernel keeps for a listener that has not accepted them yet.
int longest_backlog();

// Listens at the address if that is on loopback, and otherwise on every interface. Throws `ResourceError`.
Descriptor listen_tcp(const TcpAddress& address);

// Calls the hosts of an address in turn, and takes the first that answers. Each has a short head start, so a
// host with many interfaces usually gets one connection, and a silent one delays the next only briefly.
class Dialler {
 public:
  explicit Dialler(const TcpAddress& address);

  // Empty if none has answered yet.
  Descriptor wait(std::chrono::milliseconds timeout);

  // True once all have refused, or have been silent for a few seconds.
  [[nodiscard]] bool has_failed() const;

 private:
  struct Target {
    sockaddr_storage address;
    socklen_t length;
  };

  struct Attempt {
    Descriptor socket;
    std::size_t target = 0;
  };

  void dial_next();

  std::vector<Target> targets_;
  std::vector<std::size_t> order_;  // of the targets that are still to be called
  std::vector<Attempt> attempts_;
  Clock::time_point dialled_at_;
};

// About this end of a socket.
int port_of(int fd);
std::string interface_of(int fd);

std::string peer_host_of(int fd);

}  // namespace ferry
