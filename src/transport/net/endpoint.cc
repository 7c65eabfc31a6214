#include "transport/net/endpoint.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <map>
#include <random>

#include "core/atomic.h"
#include "core/polling.h"
#include "core/threads.h"
#include "core/timeouts.h"
#include "ferry/error.h"
#include "transport/peer/doorbell.h"

namespace ferry {
namespace {

// Never destroyed, because ports are closed until the process ends.
struct OpenPorts {
  std::timed_mutex mutex;
  std::map<NetEndpoint*, pid_t> owners;

  static OpenPorts& get() {
    static auto* const kOpen = new OpenPorts;
    return *kOpen;
  }
};

Key random_key() {
  std::random_device random;
  std::uniform_int_distribution<u64> words;
  return {words(random), words(random)};
}

}  // namespace

NetEndpoint::NetEndpoint(const Nic& nic, const MessageHandler::Places& places,
                         std::vector<std::shared_ptr<void>> memory, const std::optional<DirectMemory>& direct)
    : rank_(places.rank),
      remote_(places.topology.remote_from(rank_)),
      memory_(std::move(memory)),
      control_blocks_(places.control_blocks),
      key_(random_key()),
      handler_(places, key_),
      peers_(places.control_blocks.size()),
      transport_(make_ucx_transport(
          nic, static_cast<int>(peers_.size()),
          [this](std::span<const std::byte> message) {
            handler_.take(message);
            any_came_ = true;
          },
          direct ? &*direct : nullptr)),
      stop_(::eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw ResourceError("cannot start the network's progress thread: " + errno_text());
  // Registered after UCX has loaded, so it runs before UCX takes itself apart.
  [[maybe_unused]] static const int kStopsAtExit = std::atexit(stop_all);
  progress_thread_ = std::thread([this, has_events = nic.link_layer != kEfa] {
    become_background_thread("ferry-progress");
    has_events ? progress_on_events() : progress_by_polling();
  });
  const std::lock_guard lock(OpenPorts::get().mutex);
  OpenPorts::get().owners[this] = ::getpid();
}

NetEndpoint::~NetEndpoint() {
  const std::lock_guard lock(OpenPorts::get().mutex);
  OpenPorts::get().owners.erase(this);
  stop();
}

// A forked child has none of these threads, and perhaps a lock that nobody will release.
void NetEndpoint::stop_all() {
  constexpr std::chrono::seconds kLongest{2};
  const auto deadline = Clock::now() + kLongest;
  OpenPorts& open = OpenPorts::get();
  const std::unique_lock lock(open.mutex, deadline);
  if (!lock) return;
  for (const auto& [endpoint, owner] : open.owners) {
    if (owner != ::getpid()) continue;
    endpoint->ask_for_acks();
    while (!endpoint->await_acks().empty() && Clock::now() < deadline) {
    }
    endpoint->stop();
  }
}

void NetEndpoint::stop() {
  ::eventfd_write(stop_.get(), 1);
  if (progress_thread_.joinable()) progress_thread_.join();
  const std::lock_guard lock(mutex_);
  transport_.reset();
}

std::string NetEndpoint::address() {
  const std::lock_guard lock(mutex_);
  return to_hex(std::string(reinterpret_cast<const char*>(&key_), sizeof(key_)) + transport_->address());
}

void NetEndpoint::connect(int peer, const std::string& address) {
  const std::string bytes = from_hex(address);
  const std::lock_guard lock(mutex_);
  bytes.copy(reinterpret_cast<char*>(&peers_[peer].key), sizeof(Key));
  transport_->connect(peer, bytes.substr(sizeof(Key)));
  peers_[peer].is_connected = true;
  peers_[peer].has_news = true;  // so that an ack proves the path
  answer(peer);
}

ActiveMessage& NetEndpoint::message_for(int peer, std::size_t bytes) {
  ActiveMessage& message = peers_[peer].open;
  if (!message.empty() && message.size() + bytes > ActiveMessage::kUsualBytes && bytes != 0)
    send_at_once(peer, message);
  any_open_ = true;
  return message;
}

void NetEndpoint::flush() {
  if (!std::exchange(any_open_, false)) return;
  // Each rank starts with another peer, so that they do not all aim at one.
  const std::size_t first = std::ranges::upper_bound(remote_, rank_) - remote_.begin();
  for (std::size_t turn = 0; turn < remote_.size(); ++turn) {
    const int peer = remote_[(first + turn) % remote_.size()];
    if (!peers_[peer].open.empty()) send_at_once(peer, peers_[peer].open);
  }
}

u64 NetEndpoint::put(int peer, Region region, u64 offset, const std::byte* from, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes_sent_ += static_cast<i64>(bytes);
  return transport_ ? transport_->put(peer, region, offset, from, bytes) : 0;
}

u64 NetEndpoint::puts_landed(Stuck stuck) {
  const std::lock_guard lock(mutex_);
  if (!transport_) return kNever;
  take_in();  // the progress thread may be asleep
  return transport_->puts_landed([&](int peer) {
    peers_[peer].is_cut_off |= stuck == Stuck::kCutOff;
    return stuck != Stuck::kAwaited || has_gone(peer);
  });
}

bool NetEndpoint::has_gone(int peer) const {
  return load_acquire(control_blocks_[peer]->peer_state) != PeerState::kPresent;
}

void NetEndpoint::send_at_once(int peer, ActiveMessage& message) {
  const std::lock_guard lock(mutex_);
  peers_[peer].has_news = true;
  send(peer, message);
}

void NetEndpoint::send(int peer, ActiveMessage& message) {
  if (!transport_) return message.clear();
  message.seal({peers_[peer].key, static_cast<u32>(rank_), peers_[peer].messages++});
  bytes_sent_ += static_cast<i64>(message.size());
  transport_->send(peer, message);
}

// UCX's own flush would not do: over TCP it ends when the bytes are in this host's kernel.
void NetEndpoint::ask_for_acks() {
  const std::lock_guard lock(mutex_);
  for (const int rank : remote_) {
    if (std::exchange(peers_[rank].has_news, false)) ask(rank);
  }
}

void NetEndpoint::ask(int peer) {
  note_.add(WireOp::kFlush, ++peers_[peer].asked);
  send(peer, note_);
}

// A peer may ask before this rank has connected to it.
void NetEndpoint::answer(int peer) {
  const u64 asked = handler_.sender(peer).asked;
  if (!peers_[peer].is_connected || std::exchange(peers_[peer].answered, asked) == asked) return;
  note_.add(WireOp::kAck, asked);
  send(peer, note_);
}

std::optional<double> NetEndpoint::ping(int peer) {
  constexpr std::chrono::seconds kLongest{5};
  std::unique_lock lock(mutex_);
  const auto start = Clock::now();
  ask(peer);
  const u64 asked = peers_[peer].asked;
  if (!turned_.wait_for(lock, kLongest, [&] { return handler_.sender(peer).answered >= asked; })) return {};
  return seconds_since(start);
}

std::vector<int> NetEndpoint::await_acks() {
  std::vector<int> owing = remote_;
  std::unique_lock lock(mutex_);
  turned_.wait_for(lock, kWaitSlice / 5, [&] {
    std::erase_if(owing, [&](int peer) {
      return !transport_ || transport_->has_failed(peer) ||
             handler_.sender(peer).answered == peers_[peer].asked || has_gone(peer);
    });
    return owing.empty();
  });
  return owing;
}

void NetEndpoint::get_acks_briefly() {
  constexpr double kMostSeconds = 2;
  ask_for_acks();
  for (const auto start = Clock::now(); !await_acks().empty() && seconds_since(start) < kMostSeconds;) {
  }
}

void NetEndpoint::shut_out(int peer) {
  const std::lock_guard lock(mutex_);
  handler_.shut_out(peer);
}

std::vector<NetEndpoint::Connection> NetEndpoint::connections() {
  std::vector<Connection> connections(peers_.size());
  const std::lock_guard lock(mutex_);
  for (const int peer : remote_) {
    connections[peer] = {peers_[peer].heard_at, idle_at_,
                         handler_.sender(peer).garbled || peers_[peer].is_cut_off ||
                             (transport_ && transport_->has_failed(peer))};
  }
  return connections;
}

bool NetEndpoint::take_in() {
  const bool busy = transport_->progress();
  const auto now = Clock::now();
  if (!busy) idle_at_ = now;
  if (!std::exchange(any_came_, false)) return busy;
  ring_doorbell(handler_.doorbell());
  for (const int rank : remote_) {
    const MessageHandler::Sender& sender = handler_.sender(rank);
    Peer& peer = peers_[rank];
    if (std::exchange(peer.messages_come, sender.messages) != sender.messages) peer.heard_at = now;
    answer(rank);
  }
  turned_.notify_all();
  return true;
}

// UCX would let the thread sleep, and then never wake it. Nothing shows when a peer will send, so even an
// idle thread looks often.
void NetEndpoint::progress_by_polling() {
  Poller poller(std::chrono::microseconds{50});
  for (pollfd stop{stop_.get(), POLLIN, 0}; ::poll(&stop, 1, 0) <= 0;) {
    std::unique_lock lock(mutex_);
    const bool busy = take_in();
    lock.unlock();
    poller.pause(busy);
  }
}

void NetEndpoint::progress_on_events() {
  std::array watched{pollfd{stop_.get(), POLLIN, 0}, pollfd{transport_->fd(), POLLIN, 0}};
  while (watched[0].revents == 0) {
    std::unique_lock lock(mutex_);
    const bool sleeps = !take_in() && transport_->may_sleep();
    lock.unlock();
    ::poll(watched.data(), watched.size(), sleeps ? static_cast<int>(kWaitSlice.count()) : 0);
  }
}

}  // namespace ferry
