#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/base.h"

namespace ferry {

// Hands out blocks of a window, first fit.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr i64 kAlignment = 256;

  Arena(std::byte* base, i64 bytes) : base_(base), bytes_(bytes) {}

  // The block holds `window` for as long as it lives. Throws `ResourceError` if there is no room.
  std::shared_ptr<void> take(i64 bytes, const std::shared_ptr<std::byte>& window);

  [[nodiscard]] bool holds(const std::byte* begin, const std::byte* end) const;

  // The most that `take` could give now.
  [[nodiscard]] i64 room() const;

  // Up to the end of the last block that is in use.
  [[nodiscard]] i64 used_bytes();

 private:
  std::byte* base_;
  i64 bytes_;
  mutable std::mutex mutex_;
  std::map<i64, i64> taken_;  // offset to size
};

}  // namespace ferry
