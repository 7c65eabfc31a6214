#include "group/star.h"

#include <algorithm>
#include <thread>

#include "ferry/error.h"
#include "group/tcp.h"

namespace ferry {
namespace {

constexpr std::size_t kMaxBlobBytes = 1 << 16;

// A message's first byte. All but a blob go on with ranks, and then their description.
constexpr char kBlob = 'b';
constexpr char kLate = 'w';
constexpr char kTimedOut = 't';
constexpr char kLost = 'x';

std::string notice(char kind, const Late& late) {
  std::string message(1, kind);
  for (const int rank : late.ranks) message += text(rank, " ");
  return message + ":" + late.description;
}

Late late_in(const std::string& message) {
  Late late{{}, message.substr(message.find(':') + 1)};
  std::istringstream numbers(message.substr(1));
  for (int rank = 0; numbers >> rank;) late.ranks.push_back(rank);
  return late;
}

}  // namespace

Star::Star(int rank, int size, const std::vector<int>& ranks, const Venue& venue, SetupWait& wait)
    : rank_(rank), centre_(ranks.at(0)), sockets_(size) {
  if (is_centre()) {
    make_room_for_descriptors(std::ssize(ranks));
    std::optional<Lobby> own;
    Lobby& lobby = venue.standing != nullptr ? *venue.standing : own.emplace(venue.address, venue.token);
    run([&] {
      lobby.fill(
          sockets_, {ranks.begin() + 1, ranks.end()},
          [&](const std::vector<int>& missing) { tick(missing, wait); }, venue.purpose);
    });
    return;
  }
  const auto between_tries = TcpAddress::parse(venue.address) ? kWaitSlice : std::chrono::milliseconds(2);
  while (!(sockets_[centre_] = Lobby::call(venue.address, venue.token, rank, venue.purpose))) {
    std::this_thread::sleep_for(between_tries);
    wait.tick(Late::of({centre_}));
  }
}

Star::Star(int rank, int size, int centre, Socket to_centre) : rank_(rank), centre_(centre), sockets_(size) {
  sockets_.at(centre) = std::move(to_centre);
}

std::vector<std::string> Star::all_gather(const std::string& blob, SetupWait& wait) {
  if (blob.size() > kMaxBlobBytes) throw InvalidValue(text("a blob holds at most ", kMaxBlobBytes, " bytes"));
  std::vector<std::string> blobs;
  run([&] { blobs = is_centre() ? gather_and_relay(blob, wait) : send_and_collect(blob, wait); });
  return blobs;
}

// A rank that fails passes the blame on, so that the others do not blame it for leaving.
void Star::run(FunctionRef<void()> work) {
  try {
    try {
      work();
    } catch (const PeerLost& lost) {
      tell_all(notice(kLost, Late::of(lost.ranks())));
      throw;
    } catch (const PeerTimeout& timeout) {
      tell_all(notice(kTimedOut, late_.ranks == timeout.ranks() ? late_ : describe(timeout.ranks())));
      throw;
    }
  } catch (...) {
    for (const Socket& socket : sockets_) socket.hang_up();  // half a round would garble the next
    throw;
  }
}

std::vector<std::string> Star::gather_and_relay(const std::string& blob, SetupWait& wait) {
  std::vector<std::string> blobs(sockets_.size());
  blobs[rank_] = blob;
  std::vector<int> watched;
  std::vector<int> missing;
  for (const Socket& socket : sockets_) {
    if (socket) missing.push_back(static_cast<int>(watched.size()));
    watched.push_back(socket.fd());
  }
  late_ = {};
  last_told_ = Clock::now();
  while (!missing.empty()) {
    for (const std::size_t peer : readable_among(watched)) {
      blobs[peer] = receive(static_cast<int>(peer), wait).substr(1);
      std::erase(missing, static_cast<int>(peer));
    }
    if (!missing.empty()) tick(missing, wait);
  }
  std::vector<std::string> messages = blobs;
  for (std::string& each : messages) each.insert(each.begin(), kBlob);
  for (const Socket& socket : sockets_) {
    if (socket) (void)socket.send_each(messages);  // one that has gone is found in the next round
  }
  return blobs;
}

std::vector<std::string> Star::send_and_collect(const std::string& blob, SetupWait& wait) {
  // If the centre has gone, its last word may still name the cause.
  (void)sockets_[centre_].send(kBlob + blob);
  late_ = describe({centre_});
  std::vector<std::string> blobs;
  while (blobs.size() < sockets_.size()) {
    while (!sockets_[centre_].readable()) wait.tick(late_);
    const std::string message = receive(centre_, wait);
    if (message.starts_with(kLate)) {
      late_ = late_in(message);
    } else {
      blobs.push_back(message.substr(1));
    }
  }
  return blobs;
}

void Star::tick(const std::vector<int>& missing, SetupWait& wait) {
  const Late late = describe(missing);
  if (late_.ranks != missing && Clock::now() - last_told_ > kWaitSlice) {
    late_ = late;
    last_told_ = Clock::now();
    tell_all(notice(kLate, late), missing);
  }
  wait.tick(late);
}

void Star::tell_all(const std::string& message, const std::vector<int>& except) const {
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (sockets_[peer] && std::ranges::find(except, peer) == except.end()) (void)sockets_[peer].send(message);
  }
}

Late Star::describe(const std::vector<int>& ranks) const {
  if (!std::ranges::all_of(ranks, [&](int rank) { return static_cast<bool>(sockets_.at(rank)); }))
    return Late::of(ranks);
  return {ranks, describe_each(ranks, ", ", [&](int rank) {
            return text("rank ", rank, " (", sockets_[rank].peer_text(), ")");
          })};
}

std::string Star::receive(int peer, const SetupWait& wait) const {
  const std::optional<Message> message = sockets_[peer].receive();
  if (!message || message->bytes.empty()) wait.lost(peer);
  if (message->bytes.starts_with(kTimedOut)) wait.timed_out(late_in(message->bytes));
  if (message->bytes.starts_with(kLost)) wait.lost(late_in(message->bytes).ranks.at(0));
  return message->bytes;
}

}  // namespace ferry
