#pragma once

#include <optional>
#include <vector>

#include "core/function_ref.h"
#include "transport/net/send_region.h"
#include "transport/net/ucx_library.h"

namespace ferry {

// One-sided writes between registered regions. UCX orders them with nothing, so a peer's active messages are
// held here until the puts before them have landed.
class UcxPuts {
 public:
  // Throws `ResourceError` if UCX cannot register the memory.
  UcxPuts(ucp_context* context, DirectMemory memory, int peers);
  UcxPuts(const UcxPuts&) = delete;
  UcxPuts& operator=(const UcxPuts&) = delete;
  ~UcxPuts();

  // A secret with which peers can write to the regions.
  [[nodiscard]] std::string keys() const;
  void connect(int peer, ucp_ep* endpoint, std::string_view keys);

  // Before a peer's endpoint is closed. Keys that are in use must wait until that has cancelled their puts.
  void drop_idle_keys(int peer);

  [[nodiscard]] const std::byte* spare() const { return memory_.regions[0].memory.get(); }

  // `from` is in the send region.
  void put(int rank, Region region, u64 offset, const std::byte* from, std::size_t bytes);

  // Takes the active message, unless all of the peer's puts have landed.
  bool hold(int rank, ActiveMessage& message);

  // Hands each active message whose turn has come to `release`. True if anything happened.
  bool progress(FunctionRef<void(int, ActiveMessage&)> release);

  // Waits no longer for the peer's puts. Whatever follows them is dropped, since their rows may change.
  void abandon(int peer);

  [[nodiscard]] u64 begun() const { return begun_; }
  [[nodiscard]] u64 landed() const;  // all puts with lower numbers have, or were abandoned
  [[nodiscard]] bool is_busy(int peer) const { return peers_[peer].filling || peers_[peer].flying; }
  [[nodiscard]] bool has_failed(int peer) const { return peers_[peer].failed; }

 private:
  using Registration = std::unique_ptr<ucp_mem, std::function<void(ucp_mem*)>>;

  struct Target {
    u64 address = 0;
    u64 bytes = 0;
    std::unique_ptr<ucp_rkey, std::function<void(ucp_rkey*)>> key;
  };

  struct Batch {
    u64 first_put = 0;
    std::vector<void*> requests;
    std::vector<ActiveMessage> messages;
    bool is_read_back = false;
  };

  struct Peer {
    ucp_ep* endpoint = nullptr;
    std::array<Target, kRegions> targets;
    std::optional<Batch> filling;
    std::optional<Batch> flying;
    bool failed = false;
    bool abandoned = false;
  };

  [[nodiscard]] ucp_request_param_t about_send_region() const;
  static void track(Peer& peer, Batch& batch, void* request);
  bool has_completed(Peer& peer, Batch& batch) const;
  bool advance(int rank, FunctionRef<void(int, ActiveMessage&)> release);

  const Ucx& ucx_ = Ucx::load();
  ucp_context* context_;
  DirectMemory memory_;
  std::array<Registration, kRegions> registrations_;
  std::vector<Peer> peers_;
  u64 begun_ = 0;
};

}  // namespace ferry
