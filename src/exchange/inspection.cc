// Finds boards through the descriptors that processes hold, which only their own user may open.

#include "ferry/inspection.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <tuple>

#include "core/descriptor.h"
#include "core/folders.h"
#include "core/patience.h"
#include "exchange/boards.h"
#include "protocol/sequence.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

// By exchange, its size, and rank. Ranks that have not joined one yet are told apart by their boards' files.
using Copies = std::map<std::tuple<std::string, int, int, ino_t>, std::unique_ptr<Board>>;

// A rank that was replaced may have left a board too, and every rank on another node holds a copy.
bool says_more(const Board& board, const Board& other) {
  return std::tuple(board.generation, other.is_copy, board.heartbeat) >
         std::tuple(other.generation, board.is_copy, other.heartbeat);
}

void copy_boards(const fs::path& process, Copies& copies) {
  auto board = std::make_unique<Board>();
  for (const std::string& name : names_in(process / "fd")) {
    const fs::path entry = process / "fd" / name;
    std::error_code error;
    if (!fs::read_symlink(entry, error).string().starts_with(text("/memfd:", kBoardName, " "))) continue;
    const Descriptor file(::open(entry.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat facts{};
    if (::fstat(file.get(), &facts) != 0 || facts.st_uid != ::geteuid()) continue;
    const auto read_first = [&](ssize_t bytes) {
      return ::pread(file.get(), board.get(), bytes, 0) == bytes && board->format == Board::kFormat &&
             board->rank >= 0 && board->rank < board->ranks && board->ranks <= kMaxRanks;
    };
    const auto place = [&] {
      const std::string exchange = text_in(board->exchange);
      return std::tuple(exchange, board->ranks, board->rank,
                        exchange.empty() && board->is_copy == 0 ? facts.st_ino : 0);
    };
    if (!read_first(offsetof(Board, abort_from))) continue;
    const auto kept = copies.find(place());
    if ((kept == copies.end() || says_more(*board, *kept->second)) && read_first(sizeof(Board)))
      copies[place()] = std::make_unique<Board>(*board);
  }
}

const char* one_of(std::initializer_list<const char*> names, std::size_t index) {
  return index < names.size() ? std::data(names)[index] : "unknown";
}

const char* step_name(std::size_t kind) {
  return one_of({"refusal", "dispatch", "dispatch index", "dispatch rows", "combine", "barrier", "admission",
                 "placement", "padded call"},
                kind);
}

std::vector<CallEvent> calls_on(const Board& board) {
  std::vector<CallEvent> events;
  for (const CallRecord& call : board.calls) {
    if (call.serial == 0) continue;
    events.push_back({call.serial, text_in(call.name), {}, text_in(call.error), call.begin, call.end});
    if (call.hidden == 0 || call.dtype > static_cast<u8>(DType::kUInt8)) continue;
    events.back().details = text(call.tokens, " tokens of ", call.hidden, " ", name_of(DType{call.dtype}),
                                 ", ", one_of({"expert", "rank", "padded"}, call.layout), " layout",
                                 call.hooked != 0 ? ", with a hook" : "");
  }
  std::ranges::sort(events, {}, &CallEvent::number);
  return events;
}

std::vector<StepEvent> steps_on(const Board& board) {
  std::vector<StepEvent> events;
  if (board.clock_offset == kUnknownOffset) return events;
  for (const StepRecord& step : board.steps) {
    // The rest are left from earlier laps, or were being written.
    if (step.number == 0 || step.number + StepRecord::kKept / 2 <= board.finished || step.end < step.begin)
      continue;
    events.push_back(
        {step.number,
         text(step_name(step.kind),
              one_of({"", " (send)", " (settle)", " (receive)", " (discard)"}, step.phase)),
         one_of({"fine", "retried", "disagreed", "overflowed", "aborted", "misordered"}, step.outcome),
         static_cast<i64>(step.begin + board.clock_offset), static_cast<i64>(step.end + board.clock_offset)});
  }
  std::ranges::sort(events, {}, &StepEvent::begin);
  return events;
}

const char* state_of(const Board& board) {
  if (!is_present(board))
    return one_of({"", "closed", "dead", "gave up", "masked", "cut off"},
                  static_cast<std::size_t>(board.presence));
  if (board.generation == 0) return "creating";
  if (silent_seconds(board) > kSilentSeconds) return "silent";
  if (board.regrouping != 0) return "regrouping";
  if (has_halted(board, board.generation)) return "halted";
  return board.waiting_in != 0 ? "waiting" : "running";
}

RankReport report_on(const Board& board, const Boards& members) {
  RankReport report{.rank = board.rank,
                    .pid = board.pid,
                    .host = text_in(board.host),
                    .device = Device{board.cuda_index}.name(),
                    .state = state_of(board),
                    .finished = board.finished,
                    .calls = calls_on(board),
                    .steps = steps_on(board)};
  if (report.state == "waiting") {
    report.waiting_in = board.waiting_in;
    report.waiting_step = step_name(static_cast<std::size_t>(board.waiting_kind));
    report.gated = board.gated != 0;
    report.waits_for = ranks_holding_up(members, board.waiting_in, kSilentSeconds);
  } else if (report.state == "halted") {
    report.waits_for = blamed_by(board);
  } else if (report.state == "regrouping") {
    report.waits_for = ranks_not_regrouping(members);
  }
  return report;
}

ExchangeReport report_on(const std::string& name, int size, const std::vector<const Board*>& found) {
  const Board& latest = **std::ranges::max_element(found, {}, &Board::generation);
  Boards members(size);
  for (const Board* board : found) {
    if (latest.members[board->rank] != 0) members[board->rank] = board;
  }
  ExchangeReport report{name, size, {}};
  for (const Board* board : found) {
    report.ranks.push_back(report_on(*board, members));
    if (!name.empty() && members[board->rank] == nullptr) report.ranks.back().state = "masked";
  }
  return report;
}

}  // namespace

std::vector<ExchangeReport> inspect_exchanges(int pid) {
  Copies copies;
  for (const std::string& process : pid == 0 ? names_in("/proc") : std::set{text(pid)})
    copy_boards(fs::path("/proc") / process, copies);
  std::map<std::pair<std::string, int>, std::vector<const Board*>> exchanges;
  for (const auto& [place, board] : copies)
    exchanges[{text_in(board->exchange), board->ranks}].push_back(board.get());

  std::vector<ExchangeReport> reports;
  reports.reserve(exchanges.size());
  for (const auto& [key, boards] : exchanges) reports.push_back(report_on(key.first, key.second, boards));
  return reports;
}

}  // namespace ferry
