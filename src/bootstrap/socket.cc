#include "bootstrap/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "bootstrap/tcp.h"

namespace ferry {
namespace {

constexpr std::size_t kMaxDescriptors = 4;
constexpr std::size_t kMaxMessageBytes = 1 << 17;
constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC;

struct Address {
  sockaddr_un address{};
  socklen_t length = 0;

  explicit Address(const std::string& name) {
    address.sun_family = AF_UNIX;
    const std::size_t copied = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
    length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }
};

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes{};
};

template <class Call>
auto retry_if_interrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

std::string frame_of(const std::string& bytes) {
  const auto length = static_cast<u32>(bytes.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + bytes;
}

// As `recv` does, without waiting. The kernel closes any descriptors that there is no place for.
ssize_t receive_some(int fd, iovec part, std::vector<Descriptor>* descriptors) {
  Control control;
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = descriptors == nullptr ? 0 : control.bytes.size()};
  const ssize_t got = ::recvmsg(fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0 || descriptors == nullptr) return got;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; at < rights->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int received = -1;
      std::memcpy(&received, CMSG_DATA(rights) + at, sizeof(int));
      descriptors->emplace_back(received);
    }
  }
  if ((header.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    fail_to("receive a peer's window");
  }
  return got;
}

// What has happened to `fd`, of `events` and the errors that are always reported.
int poll_one(int fd, short events, std::chrono::milliseconds timeout = {}) {
  pollfd watched{fd, events, 0};
  ::poll(&watched, 1, static_cast<int>(timeout.count()));
  return watched.revents;
}

std::optional<ucred> peer_of(int fd) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return ::getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 ? std::optional(peer) : std::nullopt;
}

}  // namespace

Socket::Socket(int fd) : descriptor_(fd) {
  if (fd < 0) fail_to("open a socket");
}

Socket Socket::listen(const std::string& address) {
  if (const auto tcp = TcpAddress::parse(address)) return Socket(listen_tcp(*tcp));
  Socket socket(::socket(AF_UNIX, kSocketType | SOCK_NONBLOCK, 0));
  const Address name(address);
  if (::bind(socket.fd(), name.get(), name.length) != 0 || ::listen(socket.fd(), SOMAXCONN) != 0) {
    fail_to("listen on a Unix socket (is another process starting as the same rank of the same job?)");
  }
  return socket;
}

Socket Socket::connect(const std::string& address) {
  if (const auto tcp = TcpAddress::parse(address)) {
    for (Dialler dialler(*tcp); !dialler.has_failed();) {
      if (Descriptor connected = dialler.wait(kWaitSlice)) return Socket(std::move(connected));
    }
    return {};
  }
  Socket socket(::socket(AF_UNIX, kSocketType, 0));
  const Address name(address);
  const int result = retry_if_interrupted([&] { return ::connect(socket.fd(), name.get(), name.length); });
  return result == 0 && socket.peer_is_this_user() ? std::move(socket) : Socket();
}

Socket Socket::accept() const {
  const int accepted = ::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC);
  if (accepted < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  Socket socket(accepted);
  socket.is_tcp_ = is_tcp_;
  return is_tcp_ || socket.peer_is_this_user() ? std::move(socket) : Socket();
}

bool Socket::peer_is_this_user() const {
  const std::optional<ucred> peer = peer_of(fd());
  return peer && peer->uid == ::geteuid();
}

std::string Socket::peer_text() const {
  return is_tcp_ ? "at " + peer_host_of(fd())
                 : str_cat("pid ", peer_of(fd()).value_or(ucred{}).pid, " on ", host_name());
}

bool Socket::send(const std::string& bytes, const std::vector<int>& descriptors) const {
  std::string rest = frame_of(bytes);
  iovec payload{};
  msghdr message{.msg_iov = &payload, .msg_iovlen = 1};
  Control control;
  if (!descriptors.empty()) {
    const std::size_t length = descriptors.size() * sizeof(int);
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(length);
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(length);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), descriptors.data(), length);
  }
  while (!rest.empty()) {
    payload = {rest.data(), rest.size()};
    const ssize_t sent = retry_if_interrupted([&] { return ::sendmsg(fd(), &message, MSG_NOSIGNAL); });
    if (sent < 0 && (is_tcp_ || errno == EPIPE || errno == ECONNRESET)) return false;
    if (sent < 0) fail_to("send to a peer");
    rest.erase(0, sent);
    message.msg_controllen = 0;  // the descriptors have left with the first byte
  }
  return true;
}

void Socket::post_each(const std::vector<std::string>& messages) {
  if (!descriptor_) return;
  for (const std::string& bytes : messages) unsent_ += frame_of(bytes);
  flush();
}

bool Socket::flush(std::chrono::milliseconds timeout) {
  while (!unsent_.empty()) {
    const ssize_t sent = retry_if_interrupted(
        [&] { return ::send(fd(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL); });
    if (sent >= 0) {
      unsent_.erase(0, sent);
    } else if (errno != EAGAIN && errno != ENOBUFS && errno != ENOMEM) {
      unsent_.clear();  // reading will show that the peer has gone
    } else if (errno != EAGAIN || poll_one(fd(), POLLOUT, timeout) == 0) {
      return false;
    }
  }
  return true;
}

// A socket counts as writable only while at least a third of its buffer is free, so the frame goes whole.
void Socket::offer(const std::string& bytes) const {
  const std::string frame = frame_of(bytes);
  if (poll_one(fd(), POLLOUT) == POLLOUT)
    (void)::send(fd(), frame.data(), frame.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

// Reads no further than the frame's end, so that a poll still shows the next.
Socket::Mail Socket::take(std::string& bytes, std::vector<Descriptor>* descriptors) const {
  while (true) {
    u32 length = 0;
    if (frame_.size() >= sizeof(length)) std::memcpy(&length, frame_.data(), sizeof(length));
    if (length > kMaxMessageBytes) return Mail::kHungUp;
    const std::size_t held = frame_.size();
    if (held == sizeof(length) + length) {
      bytes = std::exchange(frame_, {}).substr(sizeof(length));
      return Mail::kMessage;
    }
    frame_.resize(sizeof(length) + length);
    const ssize_t got = retry_if_interrupted(
        [&] { return receive_some(fd(), {&frame_[held], frame_.size() - held}, descriptors); });
    frame_.resize(held + max<ssize_t>(got, 0));
    if (got > 0) continue;
    if (got < 0 && errno == EAGAIN) return Mail::kNone;
    return got < 0 && errno != ECONNRESET && is_tcp_ ? Mail::kCutOff : Mail::kHungUp;
  }
}

bool Socket::readable() const { return poll_one(fd(), POLLIN, kWaitSlice) != 0; }

std::vector<Descriptor> Socket::receive_descriptors(int peer, SetupWait& wait) const {
  std::vector<Descriptor> descriptors;
  for (std::string bytes;;) {
    while (!readable()) wait.tick(Late::of({peer}));
    const Mail mail = take(bytes, &descriptors);
    if (mail == Mail::kMessage) return descriptors;
    if (mail != Mail::kNone) wait.lost(peer, "hung up");
  }
}

bool Socket::is_hung_up() const { return poll_one(fd(), POLLRDHUP) != 0; }

std::vector<std::size_t> readable_among(const std::vector<int>& descriptors,
                                        std::chrono::milliseconds timeout) {
  std::vector<pollfd> watched;
  watched.reserve(descriptors.size());
  for (const int descriptor : descriptors) watched.push_back({descriptor, POLLIN, 0});
  ::poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  std::vector<std::size_t> ready;
  for (std::size_t at = 0; at < watched.size(); ++at) {
    if (watched[at].revents != 0) ready.push_back(at);
  }
  return ready;
}

}  // namespace ferry
