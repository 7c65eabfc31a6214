#include "transport/net/message_handler.h"

#include <algorithm>

#include "core/atomic.h"

namespace ferry {

class MessageHandler::Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  bool read(u64& word) {
    if (rest_.size() < sizeof(word)) return false;
    std::memcpy(&word, rest_.data(), sizeof(word));
    rest_ = rest_.subspan(sizeof(word));
    return true;
  }

  // Reads a length and that many bytes, and copies them if they lie within one of the ranges from `base`.
  bool copy(std::byte* base, u64 offset, std::span<const Range> allowed) {
    u64 length = 0;
    if (!read(length) || length > rest_.size() || round_up(length, sizeof(u64)) > rest_.size()) return false;
    if (std::ranges::none_of(allowed, [&](const Range& range) { return range.holds(offset, length); }))
      return false;
    std::memcpy(base + offset, rest_.data(), length);
    rest_ = rest_.subspan(round_up(length, sizeof(u64)));
    return true;
  }

 private:
  std::span<const std::byte> rest_;
};

MessageHandler::MessageHandler(Places places, Key key)
    : places_(std::move(places)),
      key_(key),
      senders_(places_.control_blocks.size()),
      rights_(senders_.size()),
      early_(senders_.size()) {
  for (const int source : places_.topology.remote_from(places_.rank)) rights_[source] = rights_of(source);
}

MessageHandler::Rights MessageHandler::rights_of(int source) const {
  const Window own = window();
  const BankLayout& slots = places_.layout.slots;
  const auto range = [&](const void* first, i64 bytes) {
    return Range{own.offset_of(first), static_cast<u64>(bytes)};
  };
  const auto words = [&](const u64& first, i64 count) { return range(&first, count * i64{sizeof(u64)}); };
  Rights rights{{range(own.ring(), places_.layout.ring_bytes)}, {words(own.reply(source, 0), kMaxSlots)}};
  for (i32 turn = 0; turn < kBanks; ++turn) {
    const Bank bank = own.bank(turn);
    const RowSlot first = bank.row(0, 0);
    rights.puts.insert(rights.puts.end(), {range(first.data, slots.row_bytes),
                                           range(&own.header(turn, source), offsetof(Header, step)),
                                           range(own.header_payload(turn, source), kHeaderPayloadBytes),
                                           range(bank.metadata(source), slots.metadata_bytes)});
    rights.signals.insert(rights.signals.end(), {words(*first.flags, slots.flags_in_bank()),
                                                 words(own.header(turn, source).step, 1),
                                                 words(own.head().credits[turn][source], 1)});
  }
  return rights;
}

void MessageHandler::take(std::span<const std::byte> message) {
  MessageHeader message_header;
  if (message.size() < sizeof(message_header)) return;
  std::memcpy(&message_header, message.data(), sizeof(message_header));
  if (message_header.key != key_ || message_header.source >= senders_.size()) return;
  const int source = static_cast<int>(message_header.source);
  Sender& sender = senders_[source];
  if (sender.garbled || !places_.topology.are_apart(places_.rank, source)) return;

  const std::span records = message.subspan(sizeof(message_header));
  sender.garbled =
      !(message_header.sequence == sender.messages ? apply(source, records)
                                                   : keep(source, message_header.sequence, records));
  while (!sender.garbled && early_[source].contains(sender.messages))
    sender.garbled = !apply(source, early_[source].extract(sender.messages).mapped());
}

bool MessageHandler::keep(int source, u32 sequence, std::span<const std::byte> records) {
  constexpr u32 kMostAhead = 1 << 16;
  return sequence - senders_[source].messages < kMostAhead &&
         early_[source].try_emplace(sequence, records.begin(), records.end()).second;
}

bool MessageHandler::apply(int source, std::span<const std::byte> records) {
  ++senders_[source].messages;
  for (Reader reader(records); !reader.at_end();) {
    if (!apply_one(source, reader)) return false;
  }
  return true;
}

bool MessageHandler::apply_one(int source, Reader& reader) {
  u64 word = 0;
  if (!reader.read(word)) return false;
  const u64 value = word >> kWireOpBits;
  const ForwardBuffer& forward_buffer = places_.forward_buffers[source];
  ControlBlock& control_block = *places_.control_blocks[source];
  switch (static_cast<WireOp>(word)) {
    case WireOp::kPut:
      return reader.copy(places_.window, value, rights_[source].puts);
    case WireOp::kSignal: {
      const auto holds = [&](const Range& range) { return range.holds(value, sizeof(u64)); };
      if (!reader.read(word) || value % sizeof(u64) != 0 ||
          std::ranges::none_of(rights_[source].signals, holds))
        return false;
      store_release(*reinterpret_cast<u64*>(places_.window + value), word);
      return true;
    }
    case WireOp::kForward:
      return forward_buffer.base != nullptr &&
             reader.copy(forward_buffer.ring(), value,
                         std::array{Range{0, static_cast<u64>(forward_buffer.layout.ring_bytes)}});
    case WireOp::kForwardRequest:
      return forward_buffer.base != nullptr && add_forward_request(source, unpacked(value), reader);
    case WireOp::kEndOfStep:
      store_release(window().head().end_of_step[source], value);
      return true;
    case WireOp::kReason:
      return reader.copy(reinterpret_cast<std::byte*>(&control_block.reasons), value,
                         std::array{Range{0, sizeof(control_block.reasons)}});
    case WireOp::kFlush:
      senders_[source].asked = value;
      return true;
    case WireOp::kAck:
      senders_[source].answered = value;
      return true;
  }
  return false;
}

bool MessageHandler::add_forward_request(int source, ForwardRequest forward_request, Reader& reader) const {
  u64 columns = 0;
  if (forward_request.copies_side && !reader.read(columns)) return false;
  forward_request.side_columns = static_cast<u32>(columns);

  const Topology& topology = places_.topology;
  const bool names_neighbour = forward_request.rank >= 0 && forward_request.rank < std::ssize(senders_) &&
                               topology.node_of(forward_request.rank) == topology.node_of(places_.rank);
  const ForwardBuffer& forward_buffer = places_.forward_buffers[source];
  const u64 come = forward_buffer.head().forward_requests_come;
  if (forward_request.item < 0 || !(names_neighbour || forward_request.rank == ForwardRequest::kEnd) ||
      come - load_acquire(forward_buffer.head().forward_requests_done) >=
          static_cast<u64>(forward_buffer.layout.forward_requests))
    return false;
  forward_buffer.forward_request(come) = forward_request;
  store_release(forward_buffer.head().forward_requests_come, come + 1);
  return true;
}

}  // namespace ferry
