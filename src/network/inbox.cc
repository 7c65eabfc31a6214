#include "network/inbox.h"

#include <algorithm>

#include "core/atomic.h"

namespace ferry {

class Inbox::Reader {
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

Inbox::Inbox(Places places, Key key)
    : places_(std::move(places)),
      key_(key),
      senders_(places_.boards.size()),
      rights_(senders_.size()),
      early_(senders_.size()) {
  for (const int source : places_.topology.remote_from(places_.rank)) rights_[source] = rights_of(source);
}

Inbox::Rights Inbox::rights_of(int source) const {
  const Window own = window();
  const SlotLayout& slots = places_.layout.slots;
  const auto range = [&](const void* first, i64 bytes) {
    return Range{own.offset_of(first), static_cast<u64>(bytes)};
  };
  const auto words = [&](const u64& first, i64 count) { return range(&first, count * i64{sizeof(u64)}); };
  Rights rights{{range(own.ring(), places_.layout.ring_bytes)}, {words(own.reply(source, 0), kMaxSlots)}};
  for (i32 turn = 0; turn < kBanks; ++turn) {
    const Bank bank = own.bank(turn);
    const RowSlot first = bank.term(0, 0);
    rights.puts.insert(rights.puts.end(), {range(first.data, slots.row_bytes),
                                           range(&own.header(turn, source), offsetof(Header, step)),
                                           range(own.tally(turn, source), kMaxTallyColumns * sizeof(i32)),
                                           range(bank.manifest(source).tally, slots.manifest_bytes)});
    rights.signals.insert(rights.signals.end(), {words(*first.flags, slots.flags_in_bank()),
                                                 words(own.header(turn, source).step, 1),
                                                 words(own.head().credits[turn][source], 1)});
  }
  return rights;
}

void Inbox::take(std::span<const std::byte> parcel) {
  Envelope envelope;
  if (parcel.size() < sizeof(envelope)) return;
  std::memcpy(&envelope, parcel.data(), sizeof(envelope));
  if (envelope.key != key_ || envelope.source >= senders_.size()) return;
  const int source = static_cast<int>(envelope.source);
  Sender& sender = senders_[source];
  if (sender.garbled || !places_.topology.are_apart(places_.rank, source)) return;

  const std::span records = parcel.subspan(sizeof(envelope));
  sender.garbled = !(envelope.sequence == sender.parcels ? apply(source, records)
                                                         : keep(source, envelope.sequence, records));
  while (!sender.garbled && early_[source].contains(sender.parcels))
    sender.garbled = !apply(source, early_[source].extract(sender.parcels).mapped());
}

bool Inbox::keep(int source, u32 sequence, std::span<const std::byte> records) {
  constexpr u32 kMostAhead = 1 << 16;
  return sequence - senders_[source].parcels < kMostAhead &&
         early_[source].try_emplace(sequence, records.begin(), records.end()).second;
}

bool Inbox::apply(int source, std::span<const std::byte> records) {
  ++senders_[source].parcels;
  for (Reader reader(records); !reader.at_end();) {
    if (!apply_one(source, reader)) return false;
  }
  return true;
}

bool Inbox::apply_one(int source, Reader& reader) {
  u64 word = 0;
  if (!reader.read(word)) return false;
  const u64 value = word >> kRecordKindBits;
  const Mirror& mirror = places_.mirrors[source];
  Board& board = *places_.boards[source];
  switch (static_cast<Record>(word)) {
    case Record::kPut:
      return reader.copy(places_.window, value, rights_[source].puts);
    case Record::kSignal: {
      const auto holds = [&](const Range& range) { return range.holds(value, sizeof(u64)); };
      if (!reader.read(word) || value % sizeof(u64) != 0 ||
          std::ranges::none_of(rights_[source].signals, holds))
        return false;
      store_release(*reinterpret_cast<u64*>(places_.window + value), word);
      return true;
    }
    case Record::kRelay:
      return mirror.base != nullptr &&
             reader.copy(mirror.ring(), value,
                         std::array{Range{0, static_cast<u64>(mirror.layout.ring_bytes)}});
    case Record::kErrand:
      return mirror.base != nullptr && add_errand(source, unpacked(value), reader);
    case Record::kServed:
      store_release(window().head().served[source], value);
      return true;
    case Record::kReason:
      return reader.copy(reinterpret_cast<std::byte*>(&board.reasons), value,
                         std::array{Range{0, sizeof(board.reasons)}});
    case Record::kAsk:
      senders_[source].asked = value;
      return true;
    case Record::kAnswer:
      senders_[source].answered = value;
      return true;
  }
  return false;
}

bool Inbox::add_errand(int source, Errand errand, Reader& reader) const {
  u64 columns = 0;
  if (errand.copies_side && !reader.read(columns)) return false;
  errand.side_columns = static_cast<u32>(columns);

  const Topology& topology = places_.topology;
  const bool names_neighbour = errand.rank >= 0 && errand.rank < std::ssize(senders_) &&
                               topology.node_of(errand.rank) == topology.node_of(places_.rank);
  const Mirror& mirror = places_.mirrors[source];
  const u64 come = mirror.head().errands_come;
  if (errand.item < 0 || !(names_neighbour || errand.rank == Errand::kEnd) ||
      come - load_acquire(mirror.head().errands_done) >= static_cast<u64>(mirror.layout.errands))
    return false;
  mirror.errand(come) = errand;
  store_release(mirror.head().errands_come, come + 1);
  return true;
}

}  // namespace ferry
