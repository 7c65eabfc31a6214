#include "memory/arena.h"

#include <functional>

#include "core/text.h"
#include "ferry/error.h"

namespace ferry {

std::shared_ptr<void> Arena::take(i64 bytes, const std::shared_ptr<std::byte>& window) {
  if (bytes == 0) return {window, base_};
  i64 start = 0;
  {
    const std::lock_guard lock(mutex_);
    i64 in_use = 0;
    for (const auto& [offset, size] : taken_) {
      if (offset - start >= bytes) break;
      start = round_up(offset + size, kAlignment);
      in_use += size;
    }
    if (start + bytes > bytes_) {
      throw ResourceError(str_cat("no room for ", bytes_text(bytes), " in the arena, which holds ",
                                  bytes_text(bytes_), " with ", bytes_text(in_use),
                                  " in use; create the Exchange with arena_bytes=", start + bytes,
                                  " or more, or drop some arena tensors"));
    }
    taken_.emplace(start, bytes);
  }
  return {base_ + start, [arena = shared_from_this(), window, start](void*) {
            const std::lock_guard lock(arena->mutex_);
            arena->taken_.erase(start);
          }};
}

bool Arena::holds(const std::byte* begin, const std::byte* end) const {
  return bytes_ > 0 && std::less_equal<>()(base_, begin) && std::less_equal<>()(end, base_ + bytes_);
}

i64 Arena::room() const {
  const std::lock_guard lock(mutex_);
  i64 most = 0;
  i64 start = 0;
  for (const auto& [offset, size] : taken_) {
    most = max(most, offset - start);
    start = round_up(offset + size, kAlignment);
  }
  return max(most, bytes_ - start);
}

i64 Arena::used_bytes() {
  const std::lock_guard lock(mutex_);
  return taken_.empty() ? 0 : taken_.rbegin()->first + taken_.rbegin()->second;
}

}  // namespace ferry
