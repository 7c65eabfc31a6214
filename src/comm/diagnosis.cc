#include "comm/diagnosis.h"

#include <algorithm>

#include "core/ranks.h"
#include "ferry/exchange.h"

namespace ferry {
namespace {

std::string fault_text(const Membership& member, const Header& header, const ControlBlock& control_block) {
  if (header.fault != Fault::kRefused) return member.operation->describe_fault(header);
  return text_in(control_block.reasons[header.fault_place % ControlBlock::kReasons]);
}

[[noreturn]] void throw_disagreement(const Membership& member, const ControlBlock& control_block,
                                     const std::string& call) {
  const int rank = member.comm.rank;
  if (control_block.headers[rank].fault != Fault::kNone) {
    throw InvalidValue(error_text(rank, call, fault_text(member, control_block.headers[rank], control_block)),
                       {rank});
  }
  const std::vector<int> faulty = ranks_where(
      member.comm.ranks, [&](int peer) { return control_block.headers[peer].fault != Fault::kNone; });
  if (!faulty.empty()) {
    throw PeerRefused(
        error_text(rank, call, ranks_text(faulty), " could not make the call, so no rank did. On rank ",
                   faulty[0], ": ",
                   fault_text(member, control_block.headers[faulty[0]], member.control_block(faulty[0]))),
        faulty);
  }
  const auto own = member.operation->fields_of(control_block.headers[rank].signature);
  for (std::size_t field = 0; field < own.size(); ++field) {
    std::map<int, std::string> values;
    for (const int peer : member.members)
      values[peer] = member.operation->fields_of(control_block.headers[peer].signature)[field].second;
    require_same(rank, call, own[field].first, values);
  }
  throw Mismatch(error_text(rank, call, "the ranks' headers differ in no known field"));
}

}  // namespace

void rethrow_naming(const std::exception_ptr& error, int rank, const char* call) {
  const auto named = [&]<class Kind>(const Kind& original) {
    return Kind(error_text(rank, call, original.what()),
                original.ranks().empty() ? std::vector{rank} : original.ranks());
  };
  try {
    std::rethrow_exception(error);
  } catch (const InvalidValue& original) {
    throw named(original);
  } catch (const InvalidType& original) {
    throw named(original);
  } catch (const ResourceError& original) {
    throw named(original);
  }
}

void require_same(int rank, const std::string& call, const std::string& name,
                  const std::map<int, std::string>& values, std::optional<int> authority) {
  std::map<std::string, std::vector<int>> holders;
  for (const auto& [peer, value] : values) holders[value].push_back(peer);
  if (holders.size() == 1) return;

  std::string usual = values.begin()->second;
  std::string details;
  for (const auto& [peer, value] : values) {
    const std::vector<int>& ranks = holders[value];
    if (ranks[0] != peer) continue;
    if (ranks.size() > holders[usual].size()) usual = value;
    details += str_cat(details.empty() ? "" : "; ", value, " on ", ranks_text(ranks));
  }
  if (authority) usual = values.at(*authority);
  std::vector<int> odd;
  for (const auto& [peer, value] : values) {
    if (value != usual) odd.push_back(peer);
  }
  throw Mismatch(error_text(rank, call, "the ranks disagree on ", name, ": ", details,
                            ". Make it the same on all ranks"),
                 odd);
}

std::exception_ptr diagnose(const Membership& member) {
  const ControlBlock& control_block = member.own_control_block();
  const Header& own = control_block.headers[member.comm.rank];
  const std::string call = str_cat(names_of(own.signature.opcode).call, " (step ", own.step, ")");
  try {
    member.operation->throw_if_overflowed(member, call);
    throw_disagreement(member, control_block, call);
  } catch (const Error&) {
    return std::current_exception();
  }
}

}  // namespace ferry
