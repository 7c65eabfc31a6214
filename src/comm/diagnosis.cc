#include "comm/diagnosis.h"

#include <algorithm>
#include <iomanip>
#include <limits>

#include "ferry/exchange.h"

namespace ferry {
namespace {

const char* call_of(StepKind kind) {
  if (kind == StepKind::kAdmission) return "admit";
  if (kind == StepKind::kPlacement) return "place";
  return kind == StepKind::kCombine ? "combine" : kind == StepKind::kBarrier ? "barrier" : "dispatch";
}

const char* layout_text(Layout layout) {
  return layout == Layout::kExpert ? R"("expert")" : layout == Layout::kRank ? R"("rank")" : R"("padded")";
}

const char* gradients_text(Gradients gradients) {
  return gradients == Gradients::kNone ? "none" : gradients == Gradients::kRows ? "only x" : "topk_weights";
}

const char* step_text(StepKind kind) {
  switch (kind) {
    case StepKind::kCount:
    case StepKind::kIndex:
      return "a dispatch with topk_ids";
    case StepKind::kDispatch:
      return "a dispatch along a route";
    case StepKind::kBarrier:
      return "a barrier";
    case StepKind::kAdmission:
      return "an admit";
    case StepKind::kPlacement:
      return "a place";
    default:
      return "a combine";
  }
}

std::string fault_text(const Membership& member, const Header& header, const ControlBlock& control_block) {
  if (header.fault == Fault::kBadId) {
    const bool own_experts = header.signature.experts == count_of(*member.seats.current());
    const i64 ids =
        own_experts ? static_cast<i64>(member.settings.number("num_experts")) : header.signature.experts;
    return str_cat("topk_ids holds ", header.fault_value, " for token ", header.fault_place,
                   "; ids run from 0 to ", ids - 1, ", and -1 means no expert");
  }
  if (header.fault == Fault::kFailedRoute) {
    return "route comes from a dispatch that failed, whose hook has not run, or that came before a rank was "
           "masked or admitted; call the hook, or dispatch again";
  }
  if (header.fault == Fault::kEditedRoute) {
    return "a tensor of the route has been changed since its dispatch, in a way that this call cannot "
           "follow; "
           "pass it as dispatch returned it";
  }
  if (header.fault == Fault::kBadRow) {
    return "rows has too few rows, since the route's table of rows names one beyond them; pass all the rows "
           "that it "
           "names, or put -1 there";
  }
  return text_in(control_block.reasons[header.fault_place % ControlBlock::kReasons]);
}

std::vector<std::pair<const char*, std::string>> fields_of(const Signature& signature) {
  const bool leaves_out = signature.leaves_out != 0;
  const bool combines = signature.kind == StepKind::kCombine;
  const bool places = signature.kind == StepKind::kPlacement;
  const bool awaits_combine = signature.kind == StepKind::kBarrier && signature.flags != 0;
  return {
      {"the call", awaits_combine ? "a combine with gradients" : step_text(signature.kind)},
      {"the exchange that made the route", str_cat("one with the tag ", std::hex, signature.route_exchange)},
      {places ? "placement" : "route",
       places ? describe_seats(signature.route) : str_cat("the route of step ", signature.route)},
      {"layout", layout_text(signature.layout)},
      {"the hook", (signature.flags & kHooked) != 0 ? "a hook" : "none"},
      {"which inputs require gradients",
       gradients_text(static_cast<Gradients>(signature.flags >> kGradientsShift))},
      {"the rows' dtype", name_of(signature.dtype)},
      {"hidden", str_cat(signature.hidden)},
      {combines ? "topk_weights or the log format" : "the scales",
       str_cat(signature.scale_words, " of ", name_of(signature.scale_dtype), " a row")},
      {"cast", signature.scale_group != 0 ? R"("fp8_ue8m0")" : "another"},
      {"global_scale",
       str_cat(std::setprecision(std::numeric_limits<float>::max_digits10), signature.global_scale)},
      {"topk", str_cat(+signature.topk)},
      {"num_experts", str_cat(signature.experts)},
      {"align", str_cat(signature.align)},
      {"capacity", str_cat(signature.group_rows)},
      {"overflow", leaves_out && !combines ? R"("drop")" : R"("error")"},
      {"the sums on each rank", signature.leaves_out == kLeavesOutRankSums ? "none" : "one a token"},
      {"weighted", leaves_out && combines ? "False" : "True"},
      {"the stage of the dispatch", str_cat(static_cast<int>(signature.kind))}};
}

// All ranks raise the same, so that they can all try again with more room.
void throw_if_too_many_choices(const Membership& member, const ControlBlock& control_block,
                               const std::string& call) {
  std::vector<int> crowded;
  for (int peer = 0; peer < member.comm.ranks; ++peer) {
    const Header& header = control_block.headers[peer];
    if (header.fault == Fault::kBadId && header.fault_value == kTooManyChoices) {
      crowded.push_back(peer);
    } else if (header.fault != Fault::kNone) {
      return;
    }
  }
  if (crowded.empty()) return;
  const Header& first = control_block.headers[crowded[0]];
  const bool by_ranks = first.signature.layout == Layout::kRank;
  throw Overflow(
      str_cat("rank ", member.comm.rank, ", ", call, ": token ", first.fault_place, " of rank ", crowded[0],
              " chose more than ", by_ranks ? kMaxTopk : first.signature.topk,
              by_ranks ? " ranks" : " experts", ", which is the limit. No rows moved. Choose fewer"),
      crowded);
}

[[noreturn]] void throw_disagreement(const Membership& member, const ControlBlock& control_block,
                                     const std::string& call) {
  const int rank = member.comm.rank;
  throw_if_too_many_choices(member, control_block, call);
  if (control_block.headers[rank].fault != Fault::kNone) {
    throw InvalidValue(str_cat("rank ", rank, ", ", call, ": ",
                               fault_text(member, control_block.headers[rank], control_block)),
                       {rank});
  }
  std::vector<int> faulty;
  for (int peer = 0; peer < member.comm.ranks; ++peer) {
    if (control_block.headers[peer].fault != Fault::kNone) faulty.push_back(peer);
  }
  if (!faulty.empty()) {
    throw PeerRefused(
        str_cat("rank ", rank, ", ", call, ": ", ranks_text(faulty),
                " could not make the call, so no rank did. On rank ", faulty[0], ": ",
                fault_text(member, control_block.headers[faulty[0]], member.control_block(faulty[0]))),
        faulty);
  }
  const auto own = fields_of(control_block.headers[rank].signature);
  for (std::size_t field = 0; field < own.size(); ++field) {
    std::map<int, std::string> values;
    for (const int peer : member.members)
      values[peer] = fields_of(control_block.headers[peer].signature)[field].second;
    if (const auto mismatch = find_mismatch(rank, call, own[field].first, values)) throw Mismatch(*mismatch);
  }
  throw Mismatch(str_cat("rank ", rank, ", ", call, ": the ranks' headers differ in no known field"));
}

[[noreturn]] void throw_overflow(const Membership& member, const ControlBlock& control_block,
                                 const std::string& call) {
  std::vector<int> full;
  bool past_limit = false;
  const bool padded = control_block.headers[member.comm.rank].signature.layout == Layout::kPadded;
  for (int peer = 0; peer < member.comm.ranks; ++peer) {
    const i32 needed = control_block.needed[peer];
    if (needed <= control_block.headers[peer].capacity) continue;
    past_limit |= needed > kMaxRows;
    full.push_back(peer);
  }
  const std::string details = describe_each(full, "; ", [&](int peer) {
    const i32 needed = control_block.needed[peer];
    return str_cat("rank ", peer, " needs ", needed > kMaxRows ? "at least " : "", needed,
                   padded ? " rows for one expert" : " rows", " and has room for ",
                   control_block.headers[peer].capacity);
  });
  throw Overflow(str_cat("rank ", member.comm.rank, ", ", call, ": ", details, ". No rows moved. ",
                         past_limit ? "That is the most that a rank can receive; send fewer tokens at a time"
                                    : "Give a larger capacity or out, or pass overflow=\"drop\""),
                 full);
}

}  // namespace

void rethrow_naming(const std::exception_ptr& error, int rank, const char* call) {
  const auto named = [&]<class Kind>(const Kind& original) {
    return Kind(str_cat("rank ", rank, ", ", call, ": ", original.what()),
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

std::optional<Mismatch> find_mismatch(int rank, const std::string& call, const std::string& name,
                                      const std::map<int, std::string>& values,
                                      std::optional<int> authority) {
  std::map<std::string, std::vector<int>> holders;
  for (const auto& [peer, value] : values) holders[value].push_back(peer);
  if (holders.size() == 1) return std::nullopt;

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
  return Mismatch(str_cat("rank ", rank, ", ", call, ": the ranks disagree on ", name, ": ", details,
                          ". Make it the same on all ranks"),
                  odd);
}

std::exception_ptr diagnose(const Membership& member) {
  const ControlBlock& control_block = member.own_control_block();
  const Header& own = control_block.headers[member.comm.rank];
  const std::string call = str_cat(call_of(own.signature.kind), " (step ", own.step, ")");
  try {
    if (control_block.failure == Outcome::kOverflowed) throw_overflow(member, control_block, call);
    throw_disagreement(member, control_block, call);
  } catch (const Error&) {
    return std::current_exception();
  }
}

}  // namespace ferry
