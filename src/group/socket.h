#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/patience.h"
#include "ferry/group.h"

// Unix sockets in the abstract namespace, which leave no file behind.
namespace ferry {

// One wait for peers during set-up.
class SetupWait {
 public:
  SetupWait(int rank, std::string purpose, Patience patience, InterruptCheck interrupt_check);

  // Call between polls. Looks for interrupts, warns once about `late`, and throws `PeerTimeout` at the limit.
  void tick(const std::vector<int>& late);

  // Throws `PeerLost`.
  [[noreturn]] void lost(int peer) const;

 private:
  int rank_;
  std::string purpose_;
  Patience patience_;
  InterruptCheck interrupt_check_;
  Clock::time_point start_ = Clock::now();
  bool warned_ = false;
};

struct Message {
  std::string bytes;
  std::vector<Descriptor> descriptors;
};

class Socket {
 public:
  Socket() = default;

  static Socket listen(const std::string& name);

  // Empty if no process of this user listens under `name`.
  static Socket connect(const std::string& name);

  // Empty if no process of this user connects within one wait slice.
  [[nodiscard]] Socket accept() const;

  // False if the peer is gone.
  [[nodiscard]] bool send(const std::string& bytes, const std::vector<int>& descriptors = {}) const;

  // True once a message, or the peer's departure, can be read. Waits for one slice at most.
  [[nodiscard]] bool readable() const;

  // Empty if the peer is gone.
  [[nodiscard]] std::optional<Message> receive() const;

  // Throws `PeerLost` if `peer` is gone.
  [[nodiscard]] Message receive_from(int peer, SetupWait& wait) const;

  // The peer sees the end of the stream, even if a forked child holds a copy of this socket.
  void hang_up() const;

  [[nodiscard]] int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  explicit Socket(int fd);
  [[nodiscard]] bool peer_is_this_user() const;

  Descriptor descriptor_;
};

// Accepts connections until each of the ranks from `first` on has said "`token` rank". Others are dropped.
void accept_ranks(const Socket& listener, const std::string& token, int first, std::vector<Socket>& sockets,
                  SetupWait& wait);

// The greeting that `accept_ranks` expects.
std::string greeting(const std::string& token, int rank);

}  // namespace ferry
