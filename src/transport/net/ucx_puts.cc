#include "transport/net/ucx_puts.h"

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {
namespace {

// A NIC may hand a shorter read to the CPU, which cannot write it to a GPU.
constexpr std::size_t kReadBackBytes = 512;

struct KeyHead {
  u64 address;
  u64 bytes;
  u64 key_bytes;
};

ucs_memory_type_t type_of(const DirectMemory& memory) {
  return memory.on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace

UcxPuts::UcxPuts(ucp_context* context, DirectMemory memory, int peers)
    : context_(context), memory_(std::move(memory)), peers_(peers) {
  ucp_context_attr_t facts{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  ucx_.check(ucx_.context_query(context, &facts), "list its kinds of memory");
  if ((facts.memory_types >> type_of(memory_) & 1) == 0)
    throw ResourceError(str_cat(ucx_.path, " has no CUDA support, or UCX_TLS leaves out cuda_copy"));
  for (int region = 0; region < kRegions; ++region) {
    const ucp_mem_map_params_t wanted{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                    UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                      .address = memory_.regions.at(region).memory.get(),
                                      .length = static_cast<std::size_t>(memory_.regions.at(region).bytes),
                                      .memory_type = type_of(memory_)};
    ucp_mem* registered = nullptr;
    ucx_.check(ucx_.mem_map(context, &wanted, &registered), "register the GPU's memory");
    registrations_.at(region) = {registered, [this](ucp_mem* each) { ucx_.mem_unmap(context_, each); }};
  }
}

UcxPuts::~UcxPuts() {
  for (Peer& peer : peers_) {
    for (const std::optional<Batch>* batch : {&peer.filling, &peer.flying}) {
      if (*batch) std::ranges::for_each((*batch)->requests, ucx_.request_free);
    }
  }
}

std::string UcxPuts::keys() const {
  std::string keys;
  for (int region = 0; region < kRegions; ++region) {
    void* packed = nullptr;
    std::size_t length = 0;
    ucx_.check(ucx_.rkey_pack(context_, registrations_.at(region).get(), &packed, &length),
               "make a key to the GPU's memory");
    const DirectMemory::Part& part = memory_.regions.at(region);
    const KeyHead head{std::bit_cast<u64>(part.memory.get()), static_cast<u64>(part.bytes), length};
    keys.append(reinterpret_cast<const char*>(&head), sizeof(head));
    keys.append(static_cast<const char*>(packed), length);
    ucx_.rkey_buffer_release(packed);
  }
  return keys;
}

void UcxPuts::connect(int peer, ucp_ep* endpoint, std::string_view keys) {
  peers_[peer].endpoint = endpoint;
  for (Target& target : peers_[peer].targets) {
    KeyHead head{};
    keys.copy(reinterpret_cast<char*>(&head), sizeof(head));
    ucp_rkey* key = nullptr;
    ucx_.check(ucx_.ep_rkey_unpack(endpoint, keys.substr(sizeof(head)).data(), &key),
               "use the key to a peer's GPU");
    target = {head.address, head.bytes, {key, ucx_.rkey_destroy}};
    keys = keys.substr(sizeof(head) + head.key_bytes);
  }
}

void UcxPuts::drop_idle_keys(int peer) {
  abandon(peer);
  if (!is_busy(peer)) peers_[peer].targets = {};
}

// Without a datatype, UCX may copy a short put with the CPU whatever its memory is.
ucp_request_param_t UcxPuts::about_send_region() const {
  ucp_request_param_t facts{.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                            .datatype = ucp_dt_make_contig(1),
                            .memory_type = type_of(memory_)};
#if UCP_API_MINOR >= 13
  facts.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  facts.memh = registrations_[0].get();
#endif
  return facts;
}

void UcxPuts::put(int rank, Region region, u64 offset, const std::byte* from, std::size_t bytes) {
  Peer& peer = peers_[rank];
  const Target& target = peer.targets.at(static_cast<int>(region));
  peer.failed |= bytes > target.bytes || offset > target.bytes - bytes;
  if (peer.failed || peer.abandoned) return;
  if (!peer.filling) peer.filling.emplace(Batch{begun_});
  ++begun_;
  const ucp_request_param_t facts = about_send_region();
  track(peer, *peer.filling,
        ucx_.put_nbx(peer.endpoint, from, bytes, target.address + offset, target.key.get(), &facts));
}

bool UcxPuts::hold(int rank, ActiveMessage& message) {
  Peer& peer = peers_[rank];
  std::optional<Batch>& last = peer.filling ? peer.filling : peer.flying;
  if (peer.failed || peer.abandoned) {
    message.clear();
    return true;
  }
  if (last) last->messages.push_back(std::exchange(message, {}));
  return last.has_value();
}

void UcxPuts::abandon(int peer) { peers_[peer].abandoned = true; }

u64 UcxPuts::landed() const {
  u64 first_missing = begun_;
  for (const Peer& peer : peers_) {
    const std::optional<Batch>& oldest = peer.flying ? peer.flying : peer.filling;
    if (oldest && !peer.abandoned) first_missing = min(first_missing, oldest->first_put);
  }
  return first_missing;
}

void UcxPuts::track(Peer& peer, Batch& batch, void* request) {
  peer.failed |= UCS_PTR_IS_ERR(request);
  if (UCS_PTR_IS_PTR(request)) batch.requests.push_back(request);
}

// A flush succeeds even after a put that UCX has cancelled, so each request is looked at.
bool UcxPuts::has_completed(Peer& peer, Batch& batch) const {
  for (; !batch.requests.empty(); batch.requests.pop_back()) {
    const ucs_status_t status = ucx_.request_check_status(batch.requests.back());
    if (status == UCS_INPROGRESS) return false;
    peer.failed |= status != UCS_OK;
    ucx_.request_free(batch.requests.back());
  }
  return true;
}

bool UcxPuts::progress(FunctionRef<void(int, ActiveMessage&)> release) {
  bool any = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    while (advance(rank, release)) any = true;
  }
  return any;
}

// A flush ends when the peer's NIC has the bytes, which may still be crossing PCIe to its GPU. A read from
// that GPU cannot pass them.
bool UcxPuts::advance(int rank, FunctionRef<void(int, ActiveMessage&)> release) {
  Peer& peer = peers_[rank];
  const auto goes_on = [&] { return !peer.failed && !peer.abandoned; };
  if (!peer.flying) {
    if (!peer.filling) return false;
    Batch& batch = peer.flying.emplace(std::move(*peer.filling));
    peer.filling.reset();
    const ucp_request_param_t plain{};
    if (goes_on()) track(peer, batch, ucx_.ep_flush_nbx(peer.endpoint, &plain));
    return true;
  }
  Batch& batch = *peer.flying;
  if (!has_completed(peer, batch)) return false;
  if (goes_on() && !std::exchange(batch.is_read_back, true)) {
    const ucp_request_param_t facts = about_send_region();
    const Target& send_region = peer.targets[0];
    track(peer, batch,
          ucx_.get_nbx(peer.endpoint, memory_.regions[0].memory.get(), kReadBackBytes, send_region.address,
                       send_region.key.get(), &facts));
    return true;
  }
  for (ActiveMessage& message : batch.messages) {
    if (goes_on()) release(rank, message);
  }
  peer.flying.reset();
  return true;
}

}  // namespace ferry
