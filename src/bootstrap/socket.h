#pragma once

#include <string>
#include <vector>

#include "bootstrap/setup_wait.h"
#include "core/descriptor.h"

// Stream sockets that carry whole messages, each as a frame: its length, and then its bytes. An address is a
// `TcpAddress`, or else the name of a Unix socket in the abstract namespace, which leaves no file behind.
namespace ferry {

class Socket {
 public:
  enum class Mail { kNone, kMessage, kHungUp, kCutOff };

  Socket() = default;
  explicit Socket(Descriptor tcp) : descriptor_(std::move(tcp)), is_tcp_(true) {}

  static Socket listen(const std::string& address);

  // These are empty if there is no peer. On a Unix socket, another user's process is none.
  static Socket connect(const std::string& address);
  [[nodiscard]] Socket accept() const;

  // False if the peer is gone. Only a Unix socket carries descriptors.
  [[nodiscard]] bool send(const std::string& bytes, const std::vector<int>& descriptors = {}) const;

  // These never wait: what does not fit leaves with a later `flush`. Several share packets. They do
  // nothing if there is no peer.
  void post(const std::string& bytes) { post_each({bytes}); }
  void post_each(const std::vector<std::string>& messages);

  // True once nothing that was posted is left.
  bool flush(std::chrono::milliseconds timeout = {});

  // Sends a short message, unless that would mean waiting.
  void offer(const std::string& bytes) const;

  // Never waits. Refuses descriptors, unless it has a place for them.
  Mail take(std::string& bytes, std::vector<Descriptor>* descriptors = nullptr) const;

  // True once some of a message, or the peer's departure, can be read. Waits for one slice at most.
  [[nodiscard]] bool readable() const;

  // Those of the next message. Throws `PeerLost` if `peer` is gone.
  [[nodiscard]] std::vector<Descriptor> receive_descriptors(int peer, SetupWait& wait) const;

  [[nodiscard]] bool is_hung_up() const;

  // "pid 71 on host", or over TCP "at 10.0.0.2".
  [[nodiscard]] std::string peer_text() const;
  [[nodiscard]] bool is_tcp() const { return is_tcp_; }
  [[nodiscard]] int fd() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  explicit Socket(int fd);
  [[nodiscard]] bool peer_is_this_user() const;

  Descriptor descriptor_;
  bool is_tcp_ = false;
  mutable std::string frame_;  // as much of the next one as has come
  std::string unsent_;
};

// The positions of the descriptors that can be read.
std::vector<std::size_t> readable_among(const std::vector<int>& descriptors,
                                        std::chrono::milliseconds timeout = kWaitSlice);

}  // namespace ferry
