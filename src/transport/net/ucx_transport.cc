// Active messages use UCX's eager protocol. Only GPUDirect uses puts: over TCP, one would write to an
// address that nobody has checked.

#include <list>

#include "core/text.h"
#include "core/timeouts.h"
#include "ferry/error.h"
#include "transport/net/locked_memory.h"
#include "transport/net/transport.h"
#include "transport/net/ucx_puts.h"

namespace ferry {
namespace {

constexpr unsigned kMessageId = 1;

class UcxTransport final : public NetTransport {
 public:
  UcxTransport(const Nic& nic, int ranks, Deliver deliver, const DirectMemory* direct)
      : context_(ucx_.open(nic, direct)), deliver_(std::move(deliver)), peers_(ranks + 1) {
    // UCX would print an error for each try at a buffer, and never give up.
    if (const std::string lack = nic.is_rdma() ? lack_of_locked_memory() : ""; !lack.empty())
      throw ResourceError(lack);
    const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker* worker = nullptr;
    ucx_.check_use_of(nic, ucx_.worker_create(context_.get(), &wanted, &worker));
    worker_.reset(worker);
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kMessageId,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
        .arg = this};
    ucx_.check(ucx_.worker_set_am_recv_handler(worker, &handler), "receive active messages");
    ucx_.check(ucx_.worker_get_efd(worker, &fd_), "wait for events");
    if (direct != nullptr) puts_.emplace(context_.get(), *direct, ranks + 1);
  }

  // A forced close needs nothing from the peer, and cancels the sends that are left.
  ~UcxTransport() override {
    constexpr double kMostSeconds = 1;
    const ucp_request_param_t forced{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      if (peer.endpoint == nullptr) continue;
      if (puts_) puts_->drop_idle_keys(rank);
      void* request = ucx_.ep_close_nbx(peer.endpoint, &forced);
      if (UCS_PTR_IS_PTR(request)) peer.in_flight.push_back({request, {}});
    }
    const auto start = Clock::now();
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      while (is_busy(rank) && seconds_since(start) < kMostSeconds) progress();
    }
    for (const Peer& peer : peers_) {
      for (const Sending& sending : peer.in_flight) ucx_.request_free(sending.request);
    }
  }

  // Only a put shows whether the NIC reaches the memory, so the last peer is this transport itself.
  void try_puts(const Nic& nic) {
    constexpr double kMostSeconds = 10;
    const int self = static_cast<int>(peers_.size()) - 1;
    connect(self, address());
    for (const Region region : {Region::kSend, Region::kRecv})
      put(self, region, SendRegionLayout::kSpareBytes / 2, puts_.value().spare(), sizeof(u32));
    for (const auto start = Clock::now(); is_busy(self) && seconds_since(start) < kMostSeconds;) progress();
    if (!is_busy(self) && !has_failed(self)) return;
    throw ResourceError(str_cat("UCX cannot write to the GPU's memory through ", nic.name,
                                " (it needs nvidia_peermem or dma-buf)"));
  }

  // The length of the worker's own, that, and any keys.
  [[nodiscard]] std::string address() const override {
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    ucx_.check(ucx_.worker_get_address(worker_.get(), &address, &length), "give its address");
    std::string copy(reinterpret_cast<const char*>(&length), sizeof(length));
    copy.append(reinterpret_cast<const char*>(address), length);
    ucx_.worker_release_address(worker_.get(), address);
    return puts_ ? copy + puts_->keys() : copy;
  }

  void connect(int peer, const std::string& address) override {
    std::size_t length = 0;
    address.copy(reinterpret_cast<char*>(&length), sizeof(length));
    const ucp_ep_params_t wanted{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(&address.at(sizeof(length))),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {[](void* failed, ucp_ep*, ucs_status_t) { *static_cast<bool*>(failed) = true; },
                        &peers_[peer].failed}};
    ucx_.check(ucx_.ep_create(worker_.get(), &wanted, &peers_[peer].endpoint),
               "connect them (give both the same kind of NIC with FERRY_NIC)");
    if (const std::string keys = address.substr(sizeof(length) + length); puts_ && !keys.empty())
      puts_->connect(peer, peers_[peer].endpoint, keys);
  }

  void send(int peer, ActiveMessage& message) override {
    if (!puts_ || !puts_->hold(peer, message)) transmit(peer, message);
  }

  u64 put(int peer, Region region, u64 offset, const std::byte* from, std::size_t bytes) override {
    UcxPuts& puts = puts_.value();
    puts.put(peer, region, offset, from, bytes);
    return puts.begun();
  }

  u64 puts_landed(FunctionRef<bool(int)> gives_up_on) override {
    UcxPuts& puts = puts_.value();
    for (int peer = 0; peer + 1 < std::ssize(peers_); ++peer) {
      if (puts.is_busy(peer) && (peers_[peer].failed || gives_up_on(peer))) puts.abandon(peer);
    }
    return puts.landed();
  }

  bool progress() override {
    bool any = ucx_.worker_progress(worker_.get()) != 0;
    if (puts_) any |= puts_->progress([this](int peer, ActiveMessage& message) { transmit(peer, message); });
    for (Peer& peer : peers_) {
      while (!peer.in_flight.empty()) {
        const ucs_status_t status = ucx_.request_check_status(peer.in_flight.front().request);
        if (status == UCS_INPROGRESS) break;
        peer.failed |= status != UCS_OK;
        ucx_.request_free(peer.in_flight.front().request);
        spare_.splice(spare_.begin(), peer.in_flight, peer.in_flight.begin());
      }
    }
    return any;
  }

  bool may_sleep() override { return ucx_.worker_arm(worker_.get()) != UCS_ERR_BUSY; }
  [[nodiscard]] int fd() const override { return fd_; }
  [[nodiscard]] bool has_failed(int peer) const override {
    return peers_[peer].failed || (puts_ && puts_->has_failed(peer));
  }

 private:
  struct Sending {
    void* request = nullptr;
    ActiveMessage message;
  };

  struct Peer {
    ucp_ep* endpoint = nullptr;
    bool failed = false;
    std::list<Sending> in_flight;
  };

  [[nodiscard]] bool is_busy(int peer) const {
    return !peers_[peer].in_flight.empty() || (puts_ && puts_->is_busy(peer));
  }

  void transmit(int rank, ActiveMessage& message) {
    Peer& peer = peers_[rank];
    const ucp_request_param_t eager{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                    .flags = UCP_AM_SEND_FLAG_EAGER,
                                    .memory_type = UCS_MEMORY_TYPE_HOST};
    void* request = peer.failed ? nullptr
                                : ucx_.am_send_nbx(peer.endpoint, kMessageId, nullptr, 0,
                                                   message.bytes().data(), message.size(), &eager);
    peer.failed |= UCS_PTR_IS_ERR(request);
    if (UCS_PTR_IS_PTR(request)) {
      if (peer.in_flight.empty())
        (void)ucx_.worker_signal(worker_.get());  // the progress thread may be asleep
      if (spare_.empty()) spare_.emplace_back();
      peer.in_flight.splice(peer.in_flight.end(), spare_, spare_.begin());
      peer.in_flight.back().request = request;
      std::swap(peer.in_flight.back().message, message);
    }
    message.clear();
  }

  static ucs_status_t on_message(void* self, const void* /*header*/, std::size_t /*header_length*/,
                                 void* data, std::size_t length, const ucp_am_recv_param_t* facts) {
    if ((facts->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0)
      static_cast<UcxTransport*>(self)->deliver_({static_cast<const std::byte*>(data), length});
    return UCS_OK;
  }

  const Ucx& ucx_ = Ucx::load();
  std::shared_ptr<ucp_context> context_;
  Deliver deliver_;
  std::vector<Peer> peers_;
  std::list<Sending> spare_;  // keeps the memory of active messages that have gone
  std::unique_ptr<ucp_worker, decltype(ucx_.worker_destroy)> worker_{nullptr, ucx_.worker_destroy};
  std::optional<UcxPuts> puts_;  // its keys and requests are the worker's
  int fd_ = -1;
};

}  // namespace

std::unique_ptr<NetTransport> make_ucx_transport(const Nic& nic, int ranks, NetTransport::Deliver deliver,
                                                 const DirectMemory* direct) {
  auto transport = std::make_unique<UcxTransport>(nic, ranks, std::move(deliver), direct);
  if (direct != nullptr) transport->try_puts(nic);
  return transport;
}

}  // namespace ferry
