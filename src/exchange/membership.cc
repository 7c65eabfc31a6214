#include "exchange/membership.h"

#include <unistd.h>

#include <map>
#include <random>

#include "exchange/arguments.h"
#include "exchange/diagnosis.h"
#include "ferry/system.h"

namespace ferry {
namespace {

// What a rank tells its peers about itself, as lines of "name=value".
class Card {
 public:
  Card() = default;

  explicit Card(const std::string& lines) {
    std::istringstream stream(lines);
    for (std::string name, value; std::getline(stream, name, '=') && std::getline(stream, value);) {
      fields_[name] = value;
    }
  }

  template <class Value>
  void set(const std::string& name, const Value& value) {
    fields_[name] = text(value);
  }

  [[nodiscard]] std::string get(const std::string& name) const {
    const auto field = fields_.find(name);
    return field == fields_.end() ? "" : field->second;
  }

  [[nodiscard]] std::string lines() const {
    std::string result;
    for (const auto& [name, value] : fields_) result += text(name, "=", value, "\n");
    return result;
  }

 private:
  std::map<std::string, std::string> fields_;
};

std::string random_name() {
  std::random_device random;
  return text("ferry-", std::hex, random(), random(), random(), random());
}

std::vector<i64> expert_ranks_of(const ExchangeOptions& options, int ranks) {
  if (!options.expert_ranks.empty()) return options.expert_ranks;
  const Placement blocks{nullptr, static_cast<i32>(options.num_experts), ranks};
  std::vector<i64> expert_ranks(blocks.experts);
  for (i32 expert = 0; expert < blocks.experts; ++expert) expert_ranks[expert] = blocks.seat_of(expert).rank;
  return expert_ranks;
}

std::shared_ptr<Board> as_board(const std::shared_ptr<std::byte>& memory) {
  return {memory, reinterpret_cast<Board*>(memory.get())};
}

class Joining {
 public:
  Joining(const Group& group, const ExchangeOptions& options)
      : group_(group), options_(options), rank_(group.rank()), ranks_(group.size()) {}

  Membership run(const InterruptCheck& while_waiting) {
    for (const std::string& lines : on_every_rank([&] { return prepare().lines(); }))
      cards_.emplace_back(lines);
    require_same_settings();
    on_every_rank([&] { return connect_to_lower_ranks(), std::string(); });
    on_every_rank([&] { return map_peers_and_start(while_waiting), std::string(); });
    return std::move(member_);
  }

 private:
  static constexpr i64 kBoardBytes = round_up<i64>(sizeof(Board), 1 << 16);

  // Runs `stage` here and returns what it gave on each rank. If it threw on any, this throws on all.
  std::vector<std::string> on_every_rank(const std::function<std::string()>& stage) {
    constexpr char kFine = '+';
    constexpr char kFailed = '-';
    constexpr char kCutOff = '~';
    std::string blob;
    std::exception_ptr failure;
    try {
      blob = kFine + stage();
    } catch (const std::exception& error) {
      failure = std::current_exception();
      blob =
          (dynamic_cast<const PeerLost*>(&error) != nullptr ? kCutOff : kFailed) + std::string(error.what());
      member_.links.clear();  // ends the waits of peers that are in the same stage
      listener_ = {};
    }
    std::vector<std::string> blobs = group_.all_gather(blob);
    if (blob[0] != kFailed) {
      for (const char kind : {kFailed, kCutOff}) {
        for (int peer = 0; peer < ranks_; ++peer) {
          if (peer == rank_ || !blobs[peer].starts_with(kind)) continue;
          throw PeerRefused(
              text("rank ", rank_, ", Exchange: rank ", peer, " could not join: ", blobs[peer].substr(1)),
              {peer});
        }
      }
    }
    if (failure) rethrow_naming(failure, rank_, "Exchange");
    for (std::string& each : blobs) each.erase(0, 1);
    return blobs;
  }

  Card prepare() {
    check_options(options_, ranks_);
    member_.patience = Patience::from_env();
    if (options_.timeout_seconds) member_.patience.limit_seconds = *options_.timeout_seconds;
    member_.backend = options_.device.is_cuda()
                          ? make_cuda_backend(options_.device.cuda_index, options_.num_sms)
                          : make_cpu_backend();
    const std::vector<i64> expert_ranks = expert_ranks_of(options_, ranks_);
    member_.placement = std::make_unique<PlacementTable>(PlacementTable::from_ranks(expert_ranks, ranks_));

    const i64 ring_bytes = options_.ring_bytes.value_or(
        greater(member_.backend->default_ring_bytes(), 2 * least_ring_bytes(ranks_)));
    const WindowLayout layout = WindowLayout::of(
        ranks_, ring_bytes, SlotLayout::of(ranks_, options_.max_tokens, options_.hidden, options_.topk));
    window_ = member_.backend->create_window(layout.arena + options_.arena_bytes);
    member_.window_bytes = window_.bytes - options_.arena_bytes;
    board_ = create_host_memory(kBoardBytes);
    Board& board = *as_board(board_.memory);
    board.abort_from = kNever;
    board.pid = ::getpid();
    ::gethostname(&board.host[0], sizeof(board.host) - 1);
    member_.self = {rank_, ranks_, window_.memory.get(), layout, &board};

    const std::string address = random_name();
    listener_ = Socket::listen(address);
    Card card;
    card.set("the version of Ferry", version());
    card.set("device", options_.device.is_cuda() ? "cuda" : "cpu");
    card.set("num_experts", options_.num_experts);
    card.set("hidden", options_.hidden);
    card.set("topk", options_.topk);
    card.set("max_tokens", options_.max_tokens);
    card.set("ring_bytes", ring_bytes);
    const std::string_view placement(reinterpret_cast<const char*>(expert_ranks.data()),
                                     8 * expert_ranks.size());
    card.set("expert_ranks",
             text("a list with checksum ", std::hex, std::hash<std::string_view>{}(placement)));
    card.set("address", address);
    card.set("token", random_name());
    card.set("host", &board.host[0]);
    card.set("card", member_.backend->card());
    card.set("window", window_.bytes);
    return card;
  }

  void require_same_settings() const {
    for (const char* name : {"the version of Ferry", "device", "num_experts", "hidden", "topk", "max_tokens",
                             "ring_bytes", "expert_ranks"}) {
      std::vector<std::string> values;
      values.reserve(cards_.size());
      for (const Card& card : cards_) values.push_back(card.get(name));
      if (const auto mismatch = find_mismatch(rank_, "Exchange", name, values)) throw Mismatch(*mismatch);
    }
  }

  // A connection is queued even before it is accepted, so no rank waits in this stage.
  void connect_to_lower_ranks() {
    member_.links.resize(ranks_);
    for (int peer = 0; peer < rank_; ++peer) {
      Socket& link = member_.links[peer] = Socket::connect(cards_[peer].get("address"));
      if (link && link.send(greeting(cards_[peer].get("token"), rank_))) continue;
      throw ResourceError(
          text("cannot reach rank ", peer, " (on ", cards_[peer].get("host"),
               ") through a Unix socket; all ranks of an exchange must be alive, and run as one "
               "user on one host, in one network namespace"),
          {peer});
    }
  }

  void map_peers_and_start(const InterruptCheck& while_waiting) {
    SetupWait wait(rank_, "share its window", member_.patience, options_.interrupt_check);
    accept_ranks(listener_, cards_[rank_].get("token"), rank_ + 1, member_.links, wait);
    member_.windows.assign(ranks_, window_.memory);
    member_.boards.assign(ranks_, as_board(board_.memory));
    // One peer at a time, because the kernel limits how many descriptors a user has in flight.
    for (int distance = 1; distance < ranks_; ++distance) {
      const int to = (rank_ + distance) % ranks_;
      const int from = (rank_ + ranks_ - distance) % ranks_;
      if (!member_.links[to].send({}, {window_.handle.get(), board_.handle.get()})) wait.lost(to);
      const Message message = member_.links[from].receive_from(from, wait);
      member_.windows[from] =
          member_.backend->map_window(message.descriptors.at(0), std::stoll(cards_[from].get("window")));
      member_.boards[from] = as_board(map_host_memory(message.descriptors.at(1), kBoardBytes));
    }

    Tables tables{.placement = *member_.placement};
    int ranks_on_card = 0;
    for (int peer = 0; peer < ranks_; ++peer) {
      tables.windows[peer] = member_.windows[peer].get();
      ranks_on_card += cards_[peer].get("card") == cards_[rank_].get("card") ? 1 : 0;
    }
    member_.backend->start(member_.self, tables, ranks_on_card, while_waiting);
  }

  const Group& group_;
  const ExchangeOptions& options_;
  int rank_;
  int ranks_;
  std::vector<Card> cards_;
  Socket listener_;
  Mapping window_;
  Mapping board_;
  Membership member_;
};

}  // namespace

Membership join(const Group& group, const ExchangeOptions& options, const InterruptCheck& while_waiting) {
  return Joining(group, options).run(while_waiting);
}

}  // namespace ferry
