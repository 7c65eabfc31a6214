#include "network/port.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <iomanip>
#include <map>
#include <random>

#include "core/atomic.h"
#include "core/doorbell.h"
#include "core/patience.h"
#include "core/threads.h"
#include "ferry/error.h"

namespace ferry {
namespace {

// Never destroyed, because ports are closed until the process ends.
struct OpenPorts {
  std::timed_mutex mutex;
  std::map<Port*, pid_t> owners;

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

std::string in_hexadecimal(std::string_view bytes) {
  std::ostringstream digits;
  for (const char byte : bytes)
    digits << std::hex << std::setw(2) << std::setfill('0') << +static_cast<u8>(byte);
  return digits.str();
}

std::string from_hexadecimal(const std::string& digits) {
  std::string bytes;
  for (std::size_t at = 0; at < digits.size(); at += 2)
    bytes += static_cast<char>(std::stoi(digits.substr(at, 2), nullptr, 16));
  return bytes;
}

}  // namespace

Port::Port(const Nic& nic, const Inbox::Places& places, std::vector<std::shared_ptr<void>> memory,
           const std::optional<DirectMemory>& direct)
    : rank_(places.rank),
      remote_(places.topology.remote_from(rank_)),
      memory_(std::move(memory)),
      boards_(places.boards),
      key_(random_key()),
      inbox_(places, key_),
      peers_(places.boards.size()),
      carrier_(make_ucx_carrier(
          nic, static_cast<int>(peers_.size()),
          [this](std::span<const std::byte> parcel) {
            inbox_.take(parcel);
            any_came_ = true;
          },
          direct ? &*direct : nullptr)),
      stop_(::eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw ResourceError("cannot start the network's proxy: " + errno_text());
  // Registered after UCX has loaded, so it runs before UCX takes itself apart.
  [[maybe_unused]] static const int kStopsAtExit = std::atexit(stop_all);
  proxy_ = std::thread([this] { run_proxy(); });
  const std::lock_guard lock(OpenPorts::get().mutex);
  OpenPorts::get().owners[this] = ::getpid();
}

Port::~Port() {
  const std::lock_guard lock(OpenPorts::get().mutex);
  OpenPorts::get().owners.erase(this);
  stop();
}

// A forked child has none of these threads, and perhaps a lock that nobody will release.
void Port::stop_all() {
  constexpr std::chrono::seconds kLongest{2};
  const auto deadline = Clock::now() + kLongest;
  OpenPorts& open = OpenPorts::get();
  const std::unique_lock lock(open.mutex, deadline);
  if (!lock) return;
  for (const auto& [port, owner] : open.owners) {
    if (owner != ::getpid()) continue;
    port->ask_for_receipts();
    while (!port->await_receipts().empty() && Clock::now() < deadline) {
    }
    port->stop();
  }
}

void Port::stop() {
  ::eventfd_write(stop_.get(), 1);
  if (proxy_.joinable()) proxy_.join();
  const std::lock_guard lock(mutex_);
  carrier_.reset();
}

std::string Port::address() {
  const std::lock_guard lock(mutex_);
  return in_hexadecimal(std::string(reinterpret_cast<const char*>(&key_), sizeof(key_)) +
                        carrier_->address());
}

void Port::connect(int peer, const std::string& address) {
  const std::string bytes = from_hexadecimal(address);
  const std::lock_guard lock(mutex_);
  bytes.copy(reinterpret_cast<char*>(&peers_[peer].key), sizeof(Key));
  carrier_->connect(peer, bytes.substr(sizeof(Key)));
  peers_[peer].has_news = true;  // UCX prints errors if a peer closes before the connection is made
}

Parcel& Port::parcel_for(int peer, std::size_t bytes) {
  Parcel& parcel = peers_[peer].open;
  if (!parcel.empty() && parcel.size() + bytes > Parcel::kUsualBytes && bytes != 0)
    send_at_once(peer, parcel);
  any_open_ = true;
  return parcel;
}

void Port::flush() {
  if (!std::exchange(any_open_, false)) return;
  // Each rank starts with another peer, so that they do not all aim at one.
  const std::size_t first = std::ranges::upper_bound(remote_, rank_) - remote_.begin();
  for (std::size_t turn = 0; turn < remote_.size(); ++turn) {
    const int peer = remote_[(first + turn) % remote_.size()];
    if (!peers_[peer].open.empty()) send_at_once(peer, peers_[peer].open);
  }
}

u64 Port::put(int peer, Region region, u64 offset, const std::byte* from, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes_sent_ += static_cast<i64>(bytes);
  return carrier_ ? carrier_->put(peer, region, offset, from, bytes) : 0;
}

u64 Port::puts_landed(Stuck stuck) {
  const std::lock_guard lock(mutex_);
  if (!carrier_) return kNever;
  take_in();  // the proxy may be asleep
  return carrier_->puts_landed([&](int peer) {
    peers_[peer].is_cut_off |= stuck == Stuck::kCutOff;
    return stuck != Stuck::kAwaited || has_gone(peer);
  });
}

bool Port::has_gone(int peer) const { return load_acquire(boards_[peer]->presence) != Presence::kPresent; }

void Port::send_at_once(int peer, Parcel& parcel) {
  const std::lock_guard lock(mutex_);
  peers_[peer].has_news = true;
  send(peer, parcel);
}

void Port::send(int peer, Parcel& parcel) {
  if (!carrier_) return parcel.clear();
  parcel.seal({peers_[peer].key, static_cast<u32>(rank_), peers_[peer].parcels++});
  bytes_sent_ += static_cast<i64>(parcel.size());
  carrier_->send(peer, parcel);
}

// UCX's own flush would not do: over TCP it ends when the bytes are in this host's kernel.
void Port::ask_for_receipts() {
  const std::lock_guard lock(mutex_);
  for (const int rank : remote_) {
    if (!std::exchange(peers_[rank].has_news, false)) continue;
    note_.add(Record::kAsk, ++peers_[rank].asked);
    send(rank, note_);
  }
}

std::vector<int> Port::await_receipts() {
  std::vector<int> owing = remote_;
  std::unique_lock lock(mutex_);
  turned_.wait_for(lock, kWaitSlice / 5, [&] {
    std::erase_if(owing, [&](int peer) {
      return !carrier_ || carrier_->has_failed(peer) || inbox_.sender(peer).answered == peers_[peer].asked ||
             has_gone(peer);
    });
    return owing.empty();
  });
  return owing;
}

void Port::get_receipts_briefly(FunctionRef<bool(int)> has_hung_up) {
  constexpr double kMostSeconds = 2;
  ask_for_receipts();
  for (const auto start = Clock::now();
       !std::ranges::all_of(await_receipts(), has_hung_up) && seconds_since(start) < kMostSeconds;) {
  }
}

void Port::shut_out(int peer) {
  const std::lock_guard lock(mutex_);
  inbox_.shut_out(peer);
}

std::vector<Port::Line> Port::lines() {
  std::vector<Line> lines(peers_.size());
  const std::lock_guard lock(mutex_);
  for (const int peer : remote_) {
    lines[peer] = {
        peers_[peer].heard_at, idle_at_,
        inbox_.sender(peer).garbled || peers_[peer].is_cut_off || (carrier_ && carrier_->has_failed(peer))};
  }
  return lines;
}

bool Port::take_in() {
  const bool busy = carrier_->progress();
  const auto now = Clock::now();
  if (!busy) idle_at_ = now;
  if (!std::exchange(any_came_, false)) return busy;
  ring_doorbell(inbox_.doorbell());
  for (const int rank : remote_) {
    const Inbox::Sender& sender = inbox_.sender(rank);
    Peer& peer = peers_[rank];
    if (std::exchange(peer.parcels_come, sender.parcels) != sender.parcels) peer.heard_at = now;
    if (std::exchange(peer.answered, sender.asked) == sender.asked) continue;
    note_.add(Record::kAnswer, sender.asked);
    send(rank, note_);
  }
  turned_.notify_all();
  return true;
}

void Port::run_proxy() {
  become_background_thread("ferry-proxy");
  std::array watched{pollfd{stop_.get(), POLLIN, 0}, pollfd{carrier_->fd(), POLLIN, 0}};
  while (watched[0].revents == 0) {
    std::unique_lock lock(mutex_);
    const bool sleeps = !take_in() && carrier_->may_sleep();
    lock.unlock();
    ::poll(watched.data(), watched.size(), sleeps ? static_cast<int>(kWaitSlice.count()) : 0);
  }
}

}  // namespace ferry
