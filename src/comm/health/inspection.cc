// Finds control blocks through the descriptors that processes hold, which only their own user may open.
// That needs no help from a stuck process, and there is no socket or file to guard or to leave behind.

#include "ferry/inspection.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <tuple>

#include "comm/health/control_blocks.h"
#include "core/descriptor.h"
#include "core/folders.h"
#include "core/timeouts.h"
#include "ferry/tensor.h"
#include "protocol/sequence.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

// By exchange, its size, and rank. Ranks that have not joined one yet are told apart by their control blocks'
// files.
using Copies = std::map<std::tuple<std::string, int, int, ino_t>, std::unique_ptr<ControlBlock>>;

// A rank that was replaced may have left a control block too, and every rank on another node holds a copy.
bool says_more(const ControlBlock& control_block, const ControlBlock& other) {
  return std::tuple(control_block.generation, other.is_copy, control_block.heartbeat) >
         std::tuple(other.generation, control_block.is_copy, other.heartbeat);
}

void copy_control_blocks(const fs::path& process, Copies& copies) {
  auto control_block = std::make_unique<ControlBlock>();
  for (const std::string& name : names_in(process / "fd")) {
    const fs::path entry = process / "fd" / name;
    std::error_code error;
    if (!fs::read_symlink(entry, error).string().starts_with(str_cat("/memfd:", kControlBlockName, " ")))
      continue;
    const Descriptor file(::open(entry.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat facts{};
    if (::fstat(file.get(), &facts) != 0 || facts.st_uid != ::geteuid()) continue;
    const auto read_first = [&](ssize_t bytes) {
      return ::pread(file.get(), control_block.get(), bytes, 0) == bytes &&
             control_block->format == ControlBlock::kFormat && control_block->rank >= 0 &&
             control_block->rank < control_block->ranks && control_block->ranks <= kMaxRanks;
    };
    const auto place = [&] {
      const std::string exchange = text_in(control_block->exchange);
      return std::tuple(exchange, control_block->ranks, control_block->rank,
                        exchange.empty() && control_block->is_copy == 0 ? facts.st_ino : 0);
    };
    if (!read_first(offsetof(ControlBlock, abort_from))) continue;
    const auto kept = copies.find(place());
    if ((kept == copies.end() || says_more(*control_block, *kept->second)) &&
        read_first(sizeof(ControlBlock)))
      copies[place()] = std::make_unique<ControlBlock>(*control_block);
  }
}

const char* one_of(std::initializer_list<const char*> names, std::size_t index) {
  return index < names.size() ? std::data(names)[index] : "unknown";
}

std::vector<CallEvent> calls_on(const ControlBlock& control_block) {
  std::vector<CallEvent> events;
  for (const CallRecord& call : control_block.calls) {
    if (call.serial == 0) continue;
    events.push_back({call.serial, text_in(call.name), {}, text_in(call.error), call.begin, call.end});
    if (call.hidden == 0 || call.dtype > static_cast<u8>(DType::kUInt8)) continue;
    events.back().details = str_cat(call.tokens, " tokens of ", call.hidden, " ", name_of(DType{call.dtype}),
                                    ", ", one_of({"expert", "rank", "padded", "source"}, call.layout),
                                    " layout", call.hooked != 0 ? ", with a hook" : "");
  }
  std::ranges::sort(events, {}, &CallEvent::number);
  return events;
}

std::vector<StepEvent> steps_on(const ControlBlock& control_block) {
  std::vector<StepEvent> events;
  if (control_block.clock_offset == kUnknownOffset) return events;
  for (const StepRecord& step : control_block.steps) {
    // The rest are left from earlier laps, or were being written.
    if (step.number == 0 || step.number + StepRecord::kKept / 2 <= control_block.finished ||
        step.end < step.begin)
      continue;
    events.push_back(
        {step.number,
         str_cat(names_of(Opcode{step.kind}).in_trace,
                 one_of({"", " (send)", " (settle)", " (receive)", " (discard)"}, step.phase)),
         one_of({"fine", "retried", "disagreed", "overflowed", "aborted", "misordered"}, step.outcome),
         static_cast<i64>(step.begin + control_block.clock_offset),
         static_cast<i64>(step.end + control_block.clock_offset)});
  }
  std::ranges::sort(events, {}, &StepEvent::begin);
  return events;
}

const char* state_of(const ControlBlock& control_block) {
  if (!is_present(control_block))
    return one_of({"", "closed", "dead", "gave up", "masked", "cut off"},
                  static_cast<std::size_t>(control_block.peer_state));
  if (control_block.generation == 0) return "creating";
  if (silent_seconds(control_block) > kSilentSeconds) return "silent";
  if (control_block.regrouping != 0) return "regrouping";
  if (has_halted(control_block, control_block.generation)) return "halted";
  return control_block.waiting_in != 0 ? "waiting" : "running";
}

RankReport report_on(const ControlBlock& control_block, const ControlBlocks& members) {
  RankReport report{.rank = control_block.rank,
                    .pid = control_block.pid,
                    .host = text_in(control_block.host),
                    .device = Device{control_block.cuda_index}.name(),
                    .state = state_of(control_block),
                    .finished = control_block.finished,
                    .calls = calls_on(control_block),
                    .steps = steps_on(control_block)};
  if (report.state == "waiting") {
    report.waiting_in = control_block.waiting_in;
    report.waiting_step = names_of(control_block.waiting_opcode).in_trace;
    report.gated = control_block.gated != 0;
    report.waits_for = ranks_holding_up(members, control_block.waiting_in, kSilentSeconds);
  } else if (report.state == "halted") {
    report.waits_for = blamed_by(control_block);
  } else if (report.state == "regrouping") {
    report.waits_for = ranks_not_regrouping(members);
  }
  return report;
}

ExchangeReport report_on(const std::string& name, int size, const std::vector<const ControlBlock*>& found) {
  const ControlBlock& latest = **std::ranges::max_element(found, {}, &ControlBlock::generation);
  ControlBlocks members(size);
  for (const ControlBlock* control_block : found) {
    if (latest.members[control_block->rank] != 0) members[control_block->rank] = control_block;
  }
  ExchangeReport report{name, size, {}};
  for (const ControlBlock* control_block : found) {
    report.ranks.push_back(report_on(*control_block, members));
    if (!name.empty() && members[control_block->rank] == nullptr) report.ranks.back().state = "masked";
  }
  return report;
}

}  // namespace

std::vector<ExchangeReport> inspect_exchanges(int pid) {
  Copies copies;
  for (const std::string& process : pid == 0 ? names_in("/proc") : std::set{str_cat(pid)})
    copy_control_blocks(fs::path("/proc") / process, copies);
  std::map<std::pair<std::string, int>, std::vector<const ControlBlock*>> exchanges;
  for (const auto& [place, control_block] : copies)
    exchanges[{text_in(control_block->exchange), control_block->ranks}].push_back(control_block.get());

  std::vector<ExchangeReport> reports;
  reports.reserve(exchanges.size());
  for (const auto& [key, control_blocks] : exchanges)
    reports.push_back(report_on(key.first, key.second, control_blocks));
  return reports;
}

}  // namespace ferry
