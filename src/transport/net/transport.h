#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/function_ref.h"
#include "ferry/error.h"
#include "transport/net/active_message.h"
#include "transport/net/nic.h"
#include "transport/net/send_region.h"

namespace ferry {

// Takes active messages to other nodes, in any order. Only one thread at a time may use it.
class NetTransport {
 public:
  using Deliver = std::function<void(std::span<const std::byte>)>;

  NetTransport() = default;
  NetTransport(const NetTransport&) = delete;
  NetTransport& operator=(const NetTransport&) = delete;

  // Drops what has not been sent, and waits for no peer.
  virtual ~NetTransport() = default;

  [[nodiscard]] virtual std::string address() const = 0;  // any bytes
  virtual void connect(int peer, const std::string& address) = 0;

  // Never waits. Leaves `message` empty.
  virtual void send(int peer, ActiveMessage& message) = 0;

  // These are for a transport with `DirectMemory`, whose peers have some too. A put is from the send region,
  // lands before any later active message to that peer arrives, and returns how many have been begun.
  virtual u64 put(int peer, Region region, u64 offset, const std::byte* from, std::size_t bytes) = 0;

  // Of those begun, how many from the first are done with their bytes. A peer with puts under way is
  // abandoned if `gives_up_on` it.
  virtual u64 puts_landed(FunctionRef<bool(int)> gives_up_on) = 0;

  // Sends and delivers what it can, and is true if there was anything.
  virtual bool progress() = 0;

  // True if nothing is left to do until `fd` can be read.
  virtual bool may_sleep() = 0;
  [[nodiscard]] virtual int fd() const = 0;

  [[nodiscard]] virtual bool has_failed(int peer) const = 0;
};

// Another NIC might do.
class UnusableNic : public ResourceError {
 public:
  using ResourceError::ResourceError;
};

// Loads UCX. Throws `ResourceError`, also if there is `direct` memory and a trial put between its regions
// fails.
std::unique_ptr<NetTransport> make_ucx_transport(const Nic& nic, int ranks, NetTransport::Deliver deliver,
                                                 const DirectMemory* direct);

}  // namespace ferry
