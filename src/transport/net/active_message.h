#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <span>

#include "transport/net/forward_buffer.h"

// What crosses the network. An active message is a message header and then records, which take effect in
// their order.
namespace ferry {

// A secret of the receiver's, new in each generation.
using Key = std::array<u64, 2>;

struct MessageHeader {
  Key key{};
  u32 source = 0;
  u32 sequence = 0;  // UCX does not promise the order of active messages
};

// A record opens with a word: its kind in the low byte, and above that the value described here.
enum class WireOp : u8 {
  kPut = 1,         // an offset in the window; then a word with a length, and that many bytes
  kSignal,          // an offset in the window; then the word to release there
  kForward,         // as a put, in the ring of the sender's forwarding buffer
  kForwardRequest,  // see `packed`; then, if it copies side values, a word with their columns
  kEndOfStep,       // a step for which the sender has sent all that it will
  kReason,          // as a put, in the reasons on the sender's control block
  kFlush,           // a number that the receiver is to send back
  kAck,
};

inline constexpr int kWireOpBits = 8;

FERRY_HD u64 packed(const ForwardRequest& forward_request) {
  return static_cast<u32>(forward_request.item) | u64{static_cast<u16>(forward_request.rank)} << 32 |
         (forward_request.ends_run ? u64{1} << 48 : 0) | (forward_request.copies_side ? u64{1} << 49 : 0);
}

inline ForwardRequest unpacked(u64 value, u32 side_columns = 0) {
  return {static_cast<i32>(value), static_cast<std::int16_t>(value >> 32), (value >> 48 & 1) != 0,
          (value >> 49 & 1) != 0, side_columns};
}

class ActiveMessage {
 public:
  // What UCX's TCP transport sends in one piece, with room for its own headers.
  static constexpr std::size_t kUsualBytes = 63 << 10;

  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return {memory_.get(), size_}; }
  void clear() { size_ = 0; }

  void add(WireOp kind, u64 value) { add_word(value << kWireOpBits | static_cast<u8>(kind)); }

  void add(WireOp kind, u64 value, u64 word) {
    add(kind, value);
    add_word(word);
  }

  void add(const ForwardRequest& forward_request) {
    add(WireOp::kForwardRequest, packed(forward_request));
    if (forward_request.copies_side) add_word(forward_request.side_columns);
  }

  // The caller fills the bytes before it adds anything else.
  std::byte* add_bytes(WireOp kind, u64 offset, std::size_t bytes) {
    add(kind, offset, bytes);
    std::byte* place = grow(round_up(bytes, sizeof(u64)));
    std::memset(place + bytes, 0, round_up(bytes, sizeof(u64)) - bytes);
    return place;
  }

  void seal(const MessageHeader& message_header) {
    std::memcpy(memory_.get(), &message_header, sizeof(message_header));
  }

 private:
  void add_word(u64 word) { std::memcpy(grow(sizeof(word)), &word, sizeof(word)); }

  std::byte* grow(std::size_t bytes) {
    const std::size_t start = max(size_, sizeof(MessageHeader));
    if (start + bytes > room_) {
      room_ = max(start + bytes, 2 * room_);
      auto larger = std::make_unique_for_overwrite<std::byte[]>(room_);
      if (size_ != 0) std::memcpy(larger.get(), memory_.get(), size_);
      memory_ = std::move(larger);
    }
    size_ = start + bytes;
    return memory_.get() + start;
  }

  std::unique_ptr<std::byte[]> memory_;
  std::size_t size_ = 0;
  std::size_t room_ = 0;
};

}  // namespace ferry
