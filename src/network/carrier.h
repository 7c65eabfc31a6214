#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/function_ref.h"
#include "network/dock.h"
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

  // These are for a carrier with `DirectMemory`, whose peers have some too. A put is from the dock, lands
  // before any later parcel to that peer arrives, and returns how many have been begun.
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

// Loads UCX. Throws `ResourceError`, also if there is `direct` memory and a trial put between its regions
// fails.
std::unique_ptr<Carrier> make_ucx_carrier(const Nic& nic, int ranks, Carrier::Deliver deliver,
                                          const DirectMemory* direct);

}  // namespace ferry
