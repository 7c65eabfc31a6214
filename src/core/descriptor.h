#pragma once

#include <string>
#include <utility>

#include "core/base.h"

namespace ferry {

// Owns one file descriptor. In a forked child it leads nowhere: a child that held a rank's links open would
// hide that rank's death.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Call before opening any. Keeps them off the numbers of the standard streams. Raises the process's soft
// limit, if need be and as far as the hard one lets it, so that `wanted` more can be opened. Returns how many
// of them can.
i64 make_room_for_descriptors(i64 wanted);

// The same, but throws `ResourceError` unless all can. `need` begins the message.
void require_descriptors(i64 needed, const std::string& need);

// Throws `ResourceError` for `errno`, with the cure for a lack of descriptors.
[[noreturn]] void fail_to(const char* action);

}  // namespace ferry
