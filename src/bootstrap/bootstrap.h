#pragma once

#include "bootstrap/listener.h"

namespace ferry {

// Some of a group's ranks, each linked to one of them, which relays their blobs and tells them who is late.
class Bootstrap {
 public:
  // The root opens a listener at the address, unless it has a lasting `listener` there.
  struct RootAddress {
    std::string address;
    std::string token;
    std::string purpose;
    Listener* listener = nullptr;
    std::function<std::optional<int>()> first_to_exit;  // if the launcher tells
  };

  // `ranks` are rising, and the first is the root.
  Bootstrap(int rank, int size, std::vector<int> ranks);

  // For a rank that the root has called. It needs no `meet`.
  Bootstrap(int rank, int size, int root, Socket to_root);

  // Returns once all the ranks have come. If it throws, it may be called again.
  void meet(const RootAddress& root_address, SetupWait& wait);

  // By the root, for a rank that it has called.
  void add(int rank, Socket socket) { sockets_.at(rank) = std::move(socket); }

  // Has an empty blob for each rank that is not in the star. A round that one rank gives up fails on all, and
  // the next one works. A rank that `starts_anew` takes no part in a round that was given up before it came.
  std::vector<std::string> all_gather(const std::string& blob, SetupWait& wait, bool starts_anew = false);

  [[nodiscard]] bool is_root() const { return rank_ == root_; }

 private:
  void fail_if_one_exited(const RootAddress& root_address, const SetupWait& wait);
  void receive_callers(const RootAddress& root_address, SetupWait& wait);
  void call_root(const RootAddress& root_address, SetupWait& wait);
  std::vector<std::string> gather(const std::string& blob, SetupWait& wait, bool starts_anew);
  void forward(const std::vector<std::string>& blobs, SetupWait& wait);
  std::vector<std::string> send_and_collect(const std::string& blob, SetupWait& wait, bool starts_anew);
  std::optional<std::string> next_from(int peer, const SetupWait& wait, bool skips_failure = false);
  void tick(const std::vector<int>& missing, SetupWait& wait);
  void pass_on_failure();
  [[noreturn]] void fail(std::string notice, const SetupWait& wait);
  [[nodiscard]] std::string notice_of_own_error() const;
  [[nodiscard]] Late describe(const std::vector<int>& ranks) const;

  int rank_;
  int root_;
  std::vector<int> ranks_;
  std::vector<Socket> sockets_;
  // Both ends of a link close a failed round with a notice, so that no part of it is taken for the next.
  std::vector<bool> owes_notice_;  // by peer: this end has sent its own
  bool has_met_ = false;
  const char* hang_up_means_ = SetupWait::kHasExited;
  std::string failure_;  // the notice that ends this round; that of a loss ends all later ones too
  int told_by_ = -1;
  Late late_;
  Clock::time_point last_told_ = Clock::now();
};

}  // namespace ferry
