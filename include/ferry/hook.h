#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

namespace ferry {

// Stands for a call that has sent and not yet received. The call's outputs, route and biases must live as
// long as it does. Destroying it unreceived gives up those outputs and holds up no rank.
class Hook {
 public:
  Hook() = default;
  Hook(const Hook&) = delete;
  Hook(Hook&& other) noexcept : holder_(std::move(other.holder_)), serial_(other.serial_) {}

  Hook& operator=(Hook other) noexcept {
    std::swap(holder_, other.holder_);
    std::swap(serial_, other.serial_);
    return *this;
  }

  ~Hook() {
    if (holder_) holder_->compare_exchange_strong(serial_, 0);
  }

 private:
  friend class OpenHooks;

  std::shared_ptr<std::atomic<std::uint64_t>> holder_;  // holds `serial_` while the call is open and wanted
  std::uint64_t serial_ = 0;
};

}  // namespace ferry
