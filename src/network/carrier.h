#pragma once

#include <functional>
#include <memory>
#include <string>

#include "network/nic.h"
#include "network/parcel.h"

namespace ferry {

// Takes parcels to other nodes, in any order. Only one thread at a time may use it.
class Carrier {
 public:
  using Deliver = std::function<void(std::span<const std::byte>)>;

  Carrier() = default;
  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;

  // Drops what has not been sent, and waits for no peer.
  virtual ~Carrier() = default;

  [[nodiscard]] virtual std::string address() const = 0;  // any bytes
  virtual void connect(int peer, const std::string& address) = 0;

  // Never waits. Leaves `parcel` empty.
  virtual void send(int peer, Parcel& parcel) = 0;

  // Sends and delivers what it can, and is true if there was anything.
  virtual bool progress() = 0;

  // True if nothing is left to do until `fd` can be read.
  virtual bool may_sleep() = 0;
  [[nodiscard]] virtual int fd() const = 0;

  [[nodiscard]] virtual bool has_failed(int peer) const = 0;
};

// Loads UCX. Throws `ResourceError`.
std::unique_ptr<Carrier> make_ucx_carrier(const Nic& nic, int ranks, Carrier::Deliver deliver);

}  // namespace ferry
