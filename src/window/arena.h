#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/base.h"

namespace ferry {

// Hands out blocks of a window, first fit. A block keeps the window mapped for as long as it lives.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr i64 kAlignment = 256;

  Arena(std::shared_ptr<std::byte> window, i64 offset, i64 bytes);

  // Throws `ResourceError` if there is no room.
  std::shared_ptr<void> take(i64 bytes);

  [[nodiscard]] bool holds(const std::byte* begin, const std::byte* end) const;

 private:
  std::shared_ptr<std::byte> window_;
  std::byte* base_;
  i64 bytes_;
  std::mutex mutex_;
  std::map<i64, i64> taken_;  // offset to size
};

}  // namespace ferry
