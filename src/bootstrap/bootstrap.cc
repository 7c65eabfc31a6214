#include "bootstrap/bootstrap.h"

#include <algorithm>
#include <thread>

#include "bootstrap/tcp.h"
#include "ferry/error.h"

namespace ferry {
namespace {

constexpr std::size_t kMaxBlobBytes = 1 << 16;
constexpr std::size_t kTagBytes = 1;  // that the group of `from_env` puts before each

// A message's first byte.
constexpr char kBlob = 'b';
constexpr char kMet = 'm';

// These go on with ranks, and then their description or what became of them.
constexpr char kLate = 'w';
constexpr char kTimedOut = 't';
constexpr char kGaveUp = 'g';
constexpr char kLost = 'x';

std::string notice(char kind, const Late& late) {
  return kind + joined(late.ranks, " ") + ":" + late.description;
}

Late late_in(const std::string& message) {
  return {parse_ints(message.substr(1)), message.substr(message.find(':') + 1)};
}

// A wrong name looks like a rank that has not started, and may be one whose host is still coming up.
Late unreached(int root, const std::string& address) {
  const std::optional<TcpAddress> tcp = TcpAddress::parse(address);
  if (!tcp) return Late::of({root});
  return {{root},
          str_cat("rank ", root, " (nothing answers at port ", tcp->port, " of ", tcp->hosts[0],
                  "; is FERRY_JOB the same on all hosts?)")};
}

}  // namespace

Bootstrap::Bootstrap(int rank, int size, std::vector<int> ranks)
    : rank_(rank), root_(ranks.at(0)), ranks_(std::move(ranks)), sockets_(size), owes_notice_(size) {}

Bootstrap::Bootstrap(int rank, int size, int root, Socket to_root)
    : rank_(rank),
      root_(root),
      sockets_(size),
      owes_notice_(size),
      has_met_(true),
      hang_up_means_("has given up or exited") {
  add(root, std::move(to_root));
}

void Bootstrap::meet(const RootAddress& root_address, SetupWait& wait) {
  if (has_met_) return;
  make_room_for_descriptors(is_root() ? std::ssize(ranks_) : 1);
  try {
    is_root() ? receive_callers(root_address, wait) : call_root(root_address, wait);
  } catch (...) {
    // A rank that gives up by itself keeps its link, because the root may have counted it already.
    if (is_root()) pass_on_failure();
    if (is_root() || !failure_.empty()) *this = Bootstrap(rank_, static_cast<int>(sockets_.size()), ranks_);
    throw;
  }
  has_met_ = true;
}

void Bootstrap::fail_if_one_exited(const RootAddress& root_address, const SetupWait& wait) {
  const std::optional<int> exited = root_address.first_to_exit ? root_address.first_to_exit() : std::nullopt;
  if (exited) fail(notice(kLost, {{*exited}, SetupWait::kHasExited}), wait);
}

void Bootstrap::receive_callers(const RootAddress& root_address, SetupWait& wait) {
  std::optional<Listener> own;
  Listener& listener = root_address.listener != nullptr
                           ? *root_address.listener
                           : own.emplace(root_address.address, root_address.token);
  late_ = {};
  listener.fill(
      sockets_, {ranks_.begin() + 1, ranks_.end()},
      [&](const std::vector<int>& missing) {
        fail_if_one_exited(root_address, wait);
        tick(missing, wait);
      },
      root_address.purpose);
  for (Socket& socket : sockets_) socket.post({kMet});
}

void Bootstrap::call_root(const RootAddress& root_address, SetupWait& wait) {
  Socket& socket = sockets_[root_];
  if (socket && socket.is_hung_up()) {  // since this rank's last try
    for (std::string message; socket.take(message) == Socket::Mail::kMessage;) {
      if (message.starts_with(kMet)) return;
    }
    socket = {};
  }
  const auto between_tries =
      TcpAddress::parse(root_address.address) ? kWaitSlice : std::chrono::milliseconds(2);
  while (!socket &&
         !(socket = Listener::call(root_address.address, root_address.token, rank_, root_address.purpose))) {
    fail_if_one_exited(root_address, wait);
    std::this_thread::sleep_for(between_tries);
    wait.tick(unreached(root_, root_address.address));
  }
  for (late_ = describe({root_}); !socket.readable() || !next_from(root_, wait);) wait.tick(late_);
}

std::vector<std::string> Bootstrap::all_gather(const std::string& blob, SetupWait& wait, bool starts_anew) {
  if (blob.size() > kMaxBlobBytes + kTagBytes)
    throw InvalidValue(str_cat("a blob holds at most ", kMaxBlobBytes, " bytes"));
  if (!failure_.empty()) fail(failure_, wait);
  try {
    if (!is_root()) return send_and_collect(blob, wait, starts_anew);
    std::vector<std::string> blobs = gather(blob, wait, starts_anew);
    forward(blobs, wait);
    return blobs;
  } catch (...) {
    pass_on_failure();
    throw;
  }
}

std::vector<std::string> Bootstrap::gather(const std::string& blob, SetupWait& wait, bool starts_anew) {
  std::vector<std::string> blobs(sockets_.size());
  blobs[rank_] = blob;
  std::vector<int> watched;
  std::vector<int> missing;
  const auto has_blob_from = [&](int peer, bool skips_failure) {
    bool has_one = false;
    while (const std::optional<std::string> message = next_from(peer, wait, skips_failure)) {
      has_one = message->starts_with(kBlob);
      blobs[peer] = message->substr(1);
    }
    return has_one;
  };
  late_ = {};
  last_told_ = Clock::now();
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    watched.push_back(sockets_[peer].fd());
    if (sockets_[peer] && !has_blob_from(peer, starts_anew)) missing.push_back(peer);
  }
  while (!missing.empty()) {
    for (const int peer : missing) sockets_[peer].flush();
    for (const std::size_t peer : readable_among(watched)) {
      if (has_blob_from(static_cast<int>(peer), false)) std::erase(missing, static_cast<int>(peer));
    }
    if (!missing.empty()) tick(missing, wait);
  }
  return blobs;
}

// One that has gone is found in the next round.
void Bootstrap::forward(const std::vector<std::string>& blobs, SetupWait& wait) {
  std::vector<std::string> messages = blobs;
  for (std::string& each : messages) each.insert(each.begin(), kBlob);
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    Socket& socket = sockets_[peer];
    socket.post_each(messages);
    while (!socket.flush(kWaitSlice)) wait.tick(describe({peer}));
  }
}

std::vector<std::string> Bootstrap::send_and_collect(const std::string& blob, SetupWait& wait,
                                                     bool starts_anew) {
  Socket& socket = sockets_[root_];
  while (next_from(root_, wait, starts_anew)) {
  }
  late_ = describe({root_});
  std::vector<std::string> blobs;
  for (bool has_sent = false; blobs.size() < sockets_.size();) {
    if (!owes_notice_[root_] && !std::exchange(has_sent, true)) socket.post(kBlob + blob);
    if (!socket.flush(kWaitSlice) || !socket.readable()) {
      wait.tick(late_);
    } else if (const std::optional<std::string> message = next_from(root_, wait)) {
      blobs.push_back(message->substr(1));
    }
  }
  return blobs;
}

// Never waits, and throws for a notice of failure. One that it skips is returned, as it voids a blob.
std::optional<std::string> Bootstrap::next_from(int peer, const SetupWait& wait, bool skips_failure) {
  Socket& socket = sockets_[peer];
  std::string message;
  Socket::Mail mail = Socket::Mail::kNone;
  while ((mail = socket.take(message)) == Socket::Mail::kMessage && !message.empty()) {
    if (message.starts_with(kLost)) fail(message, wait);
    const bool ends_round = message.starts_with(kTimedOut) || message.starts_with(kGaveUp);
    if (owes_notice_[peer]) {
      owes_notice_[peer] = !ends_round;
    } else if (message.starts_with(kLate)) {
      late_ = late_in(message);
    } else if (!ends_round) {
      return message;
    } else if (skips_failure && !socket.is_hung_up()) {  // or it says why the peer has gone
      socket.post(message);
      return message;
    } else {
      told_by_ = peer;
      fail(message, wait);
    }
  }
  if (mail == Socket::Mail::kNone) return std::nullopt;
  const char* state = mail == Socket::Mail::kCutOff ? "cannot be reached over the network"
                      : has_met_                    ? hang_up_means_
                                 : "hung up; unless its own output says why, see that all ranks "
                                   "have the same FERRY_JOB and size, and no two the same rank";
  fail(notice(kLost, {{peer}, state}), wait);
}

void Bootstrap::tick(const std::vector<int>& missing, SetupWait& wait) {
  const Late late = describe(missing);
  if (late_.ranks != missing && Clock::now() - last_told_ > kWaitSlice) {
    late_ = late;
    last_told_ = Clock::now();
    for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
      if (std::ranges::count(missing, peer) == 0) sockets_[peer].post(notice(kLate, late));
    }
  }
  wait.tick(late);
}

void Bootstrap::fail(std::string notice, const SetupWait& wait) {
  failure_ = std::move(notice);
  const Late blamed = late_in(failure_);
  if (failure_.starts_with(kTimedOut)) wait.timed_out(blamed);
  wait.lost(blamed.ranks.at(0), blamed.description);
}

// In a handler. A rank that fails passes the blame on, so that the others do not blame it for leaving.
void Bootstrap::pass_on_failure() {
  if (failure_.empty()) failure_ = notice_of_own_error();
  const bool is_final = failure_.starts_with(kLost);
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (is_final || !owes_notice_[peer]) sockets_[peer].post(failure_);
    owes_notice_[peer] = peer != told_by_;
  }
  told_by_ = -1;
  if (!is_final) failure_.clear();
}

std::string Bootstrap::notice_of_own_error() const {
  try {
    throw;
  } catch (const PeerLost& lost) {
    return notice(kLost, {lost.ranks(), "has gone"});
  } catch (const PeerTimeout& timeout) {
    return notice(kTimedOut, late_.ranks == timeout.ranks() ? late_ : describe(timeout.ranks()));
  } catch (const Error& error) {
    return notice(kGaveUp, {{rank_}, str_cat("gave up: ", error.what())});
  } catch (...) {
    return notice(kGaveUp, {{rank_}, "was interrupted"});
  }
}

Late Bootstrap::describe(const std::vector<int>& ranks) const {
  if (!std::ranges::all_of(ranks, [&](int rank) { return static_cast<bool>(sockets_.at(rank)); }))
    return Late::of(ranks);
  return {ranks, describe_each(ranks, ", ", [&](int rank) {
            return str_cat("rank ", rank, " (", sockets_[rank].peer_text(), ")");
          })};
}

}  // namespace ferry
