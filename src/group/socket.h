#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/function_ref.h"
#include "group/setup_wait.h"

// Unix sockets in the abstract namespace, which leave no file behind.
namespace ferry {

struct Message {
  std::string bytes;
  std::vector<Descriptor> descriptors;
};

class Socket {
 public:
  enum class Descriptors { kTake, kRefuse };

  Socket() = default;

  static Socket listen(const std::string& name);

  // Empty if no process of this user listens under `name`.
  static Socket connect(const std::string& name);

  // Empty if no process of this user is waiting to connect.
  [[nodiscard]] Socket accept() const;

  // False if the peer is gone.
  [[nodiscard]] bool send(const std::string& bytes, const std::vector<int>& descriptors = {}) const;

  // True once a message, or the peer's departure, can be read. Waits for one slice at most.
  [[nodiscard]] bool readable() const;

  // Empty if the peer is gone.
  [[nodiscard]] std::optional<Message> receive(Descriptors descriptors = Descriptors::kTake) const;

  // Throws `PeerLost` if `peer` is gone.
  [[nodiscard]] Message receive_from(int peer, SetupWait& wait) const;

  // Asks the peer's watchdog to look at this rank's board. Never waits.
  void nudge() const;

  // Takes what has been sent without waiting. False if the peer is gone.
  [[nodiscard]] bool take_nudges() const;

  void hang_up() const;

  [[nodiscard]] int peer_pid() const;
  [[nodiscard]] int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  explicit Socket(int fd);
  [[nodiscard]] bool peer_is_this_user() const;

  Descriptor descriptor_;
};

// The positions of the descriptors that can be read. Waits for one slice at most.
std::vector<std::size_t> readable_among(const std::vector<int>& descriptors);

}  // namespace ferry
