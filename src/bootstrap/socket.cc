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
constexpr int kSocketType = SOCK_SEQPACKET | SOCK_CLOEXEC;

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

// An empty packet would read as the end of the stream.
std::string packet_of(const std::string& bytes) { return "." + bytes; }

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
  if (is_tcp_) return send_frames(frame_of(bytes), 0);
  std::string framed = packet_of(bytes);
  iovec payload{framed.data(), framed.size()};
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
  if (retry_if_interrupted([&] { return ::sendmsg(fd(), &message, MSG_NOSIGNAL); }) >= 0) return true;
  if (errno != EPIPE && errno != ECONNRESET) fail_to("send to a peer");
  return false;
}

void Socket::post_each(const std::vector<std::string>& messages) {
  if (!descriptor_) return;
  for (const std::string& bytes : messages) {
    if (!is_tcp_ || unsent_.empty()) unsent_.emplace_back();
    unsent_.back() += is_tcp_ ? frame_of(bytes) : packet_of(bytes);
  }
  flush();
}

bool Socket::flush(std::chrono::milliseconds timeouts) {
  while (!unsent_.empty()) {
    std::string& next = unsent_.front();
    const ssize_t sent = retry_if_interrupted(
        [&] { return ::send(fd(), next.data(), next.size(), MSG_DONTWAIT | MSG_NOSIGNAL); });
    if (sent >= 0) {
      if (next.erase(0, sent).empty()) unsent_.pop_front();
    } else if (errno != EAGAIN && errno != ENOBUFS && errno != ENOMEM) {
      unsent_.clear();  // reading will show that the peer has gone
    } else if (pollfd watched{fd(), POLLOUT, 0};
               errno != EAGAIN || ::poll(&watched, 1, static_cast<int>(timeouts.count())) != 1) {
      return false;
    }
  }
  return true;
}

bool Socket::send_frames(std::string_view frames, int flags) const {
  for (std::string_view rest = frames; !rest.empty();) {
    const ssize_t sent =
        retry_if_interrupted([&] { return ::send(fd(), rest.data(), rest.size(), flags | MSG_NOSIGNAL); });
    if (sent < 0) return false;
    rest.remove_prefix(sent);
  }
  return true;
}

// A TCP socket counts as writable only while a third of its buffer is free, so the frame goes whole.
void Socket::offer(const std::string& bytes) const {
  if (!is_tcp_)
    return (void)::send(fd(), packet_of(bytes).data(), bytes.size() + 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  pollfd watched{fd(), POLLOUT, 0};
  if (::poll(&watched, 1, 0) == 1 && watched.revents == POLLOUT)
    (void)send_frames(frame_of(bytes), MSG_DONTWAIT);
}

Socket::Mail Socket::take(std::string& bytes) const {
  if (is_tcp_) return take_frame(bytes);
  if (readable_among({fd()}, {}).empty()) return Mail::kNone;
  std::optional<Message> message = receive(Descriptors::kRefuse);
  if (message) bytes = std::move(message->bytes);
  return message ? Mail::kMessage : Mail::kHungUp;
}

// Reads no further than the frame's end, so that a poll still shows the next.
Socket::Mail Socket::take_frame(std::string& bytes) const {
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
    const ssize_t got =
        retry_if_interrupted([&] { return ::recv(fd(), &frame_[held], frame_.size() - held, MSG_DONTWAIT); });
    frame_.resize(held + max<ssize_t>(got, 0));
    if (got == 0 || (got < 0 && errno == ECONNRESET)) return Mail::kHungUp;
    if (got < 0) return errno == EAGAIN ? Mail::kNone : Mail::kCutOff;
  }
}

bool Socket::readable() const { return !readable_among({fd()}).empty(); }

std::optional<Message> Socket::receive(Descriptors descriptors) const {
  if (is_tcp_) {
    Message message;
    Mail mail = Mail::kNone;
    while ((mail = take_frame(message.bytes)) == Mail::kNone) (void)readable();
    return mail == Mail::kMessage ? std::optional(std::move(message)) : std::nullopt;
  }
  const bool takes = descriptors == Descriptors::kTake;
  std::string framed(kMaxMessageBytes, '\0');
  iovec payload{framed.data(), framed.size()};
  Control control;
  msghdr header{.msg_iov = &payload,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = takes ? control.bytes.size() : 0};
  const auto read = [&] { return ::recvmsg(fd(), &header, MSG_CMSG_CLOEXEC); };
  ssize_t length = retry_if_interrupted(read);
  // A peer that closed with messages unread is reported before its own last words.
  if (length < 0 && errno == ECONNRESET) length = retry_if_interrupted(read);
  if (length <= 0) return std::nullopt;
  Message message{framed.substr(1, length - 1), {}};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; at < rights->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int received = -1;
      std::memcpy(&received, CMSG_DATA(rights) + at, sizeof(int));
      message.descriptors.emplace_back(received);
    }
  }
  if (takes && (header.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    fail_to("receive a peer's window");
  }
  return message;
}

Message Socket::receive_from(int peer, SetupWait& wait) const {
  while (!readable()) wait.tick(Late::of({peer}));
  auto message = receive();
  if (!message) wait.lost(peer, "hung up");
  return std::move(*message);
}

bool Socket::is_hung_up() const {
  pollfd watched{fd(), POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) == 1;
}

std::vector<std::size_t> readable_among(const std::vector<int>& descriptors,
                                        std::chrono::milliseconds timeouts) {
  std::vector<pollfd> watched;
  watched.reserve(descriptors.size());
  for (const int descriptor : descriptors) watched.push_back({descriptor, POLLIN, 0});
  ::poll(watched.data(), watched.size(), static_cast<int>(timeouts.count()));
  std::vector<std::size_t> ready;
  for (std::size_t at = 0; at < watched.size(); ++at) {
    if (watched[at].revents != 0) ready.push_back(at);
  }
  return ready;
}

}  // namespace ferry
