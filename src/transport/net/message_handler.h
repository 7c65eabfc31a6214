#pragma once

#include <map>
#include <string>
#include <vector>

#include "protocol/control_block.h"
#include "transport/net/active_message.h"
#include "transport/net/topology.h"

namespace ferry {

// Opens active messages. Whatever they hold, it writes only to the places that the protocol gives their
// sender.
class MessageHandler {
 public:
  // Where a rank's active messages go. The lists are by sender.
  struct Places {
    int rank = 0;
    Topology topology;
    std::byte* window = nullptr;
    WindowLayout layout;
    std::vector<ForwardBuffer> forward_buffers;  // with no memory, unless this rank is the sender's gateway
    std::vector<ControlBlock*> control_blocks;   // this rank's copies
  };

  // What has come from one sender.
  struct Sender {
    u32 messages = 0;
    u64 asked = 0;
    u64 answered = 0;
    bool garbled = false;  // nothing more is taken from it
  };

  MessageHandler(Places places, Key key);

  // Drops an active message that lacks the key, and keeps one that is early until its turn.
  void take(std::span<const std::byte> message);

  void shut_out(int rank) { senders_[rank].garbled = true; }

  [[nodiscard]] const Sender& sender(int rank) const { return senders_[rank]; }
  [[nodiscard]] u32& doorbell() const { return window().head().doorbell; }

 private:
  struct Range {
    u64 begin;
    u64 bytes;

    [[nodiscard]] bool holds(u64 offset, u64 length) const {
      return offset >= begin && length <= bytes && offset - begin <= bytes - length;
    }
  };

  struct Rights {
    std::vector<Range> puts;
    std::vector<Range> signals;
  };

  class Reader;

  [[nodiscard]] Window window() const { return {places_.window, places_.layout}; }
  [[nodiscard]] Rights rights_of(int source) const;

  // These are false if what came is garbled.
  bool keep(int source, u32 sequence, std::span<const std::byte> records);
  bool apply(int source, std::span<const std::byte> records);
  bool apply_one(int source, Reader& reader);
  bool add_forward_request(int source, ForwardRequest forward_request, Reader& reader) const;

  Places places_;
  Key key_;
  std::vector<Sender> senders_;
  std::vector<Rights> rights_;
  std::vector<std::map<u32, std::vector<std::byte>>> early_;
};

}  // namespace ferry
