// What the errors of failed MoE steps say.

#include <iomanip>
#include <limits>

#include "ops/moe/moe.h"

namespace ferry {
namespace {

const char* layout_text(Layout layout) {
  constexpr std::array kNames{R"("expert")", R"("rank")", R"("padded")", R"("source")"};
  return kNames.at(static_cast<std::size_t>(layout));
}

const char* gradients_text(Gradients gradients) {
  return gradients == Gradients::kNone ? "none" : gradients == Gradients::kRows ? "only x" : "topk_weights";
}

// All ranks raise the same, so that they can all try again with more room.
void throw_if_too_many_choices(const Membership& member, const ControlBlock& control_block,
                               const std::string& call) {
  std::vector<int> crowded;
  for (int peer = 0; peer < member.comm.ranks; ++peer) {
    const Header& header = control_block.headers[peer];
    if (header.fault == Fault::kBadInput && header.fault_value == kTooManyChoices) {
      crowded.push_back(peer);
    } else if (header.fault != Fault::kNone) {
      return;
    }
  }
  if (crowded.empty()) return;
  const Header& first = control_block.headers[crowded[0]];
  const bool by_ranks = moe_signature(first).layout == Layout::kRank;
  throw Overflow(
      str_cat("rank ", member.comm.rank, ", ", call, ": token ", first.fault_place, " of rank ", crowded[0],
              " chose more than ", by_ranks ? kMaxTopk : moe_signature(first).topk,
              by_ranks ? " ranks" : " experts", ", which is the limit. No rows moved. Choose fewer"),
      crowded);
}

[[noreturn]] void throw_overflow(const Membership& member, const ControlBlock& control_block,
                                 const std::string& call) {
  std::vector<int> full;
  bool past_limit = false;
  const bool padded = moe_signature(control_block.headers[member.comm.rank]).layout == Layout::kPadded;
  for (int peer = 0; peer < member.comm.ranks; ++peer) {
    const i32 needed = moe_results(member.own_control_block()).needed[peer];
    if (needed <= control_block.headers[peer].capacity) continue;
    past_limit |= needed > kMaxRows;
    full.push_back(peer);
  }
  const std::string details = describe_each(full, "; ", [&](int peer) {
    const i32 needed = moe_results(member.own_control_block()).needed[peer];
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

std::string Moe::describe_fault(const Header& header) const {
  if (header.fault == Fault::kBadInput) {
    const i32 seats = moe_signature(header).experts;
    const i64 ids = seats == num_seats_ ? options_.num_experts : seats;
    return str_cat("topk_ids holds ", header.fault_value, " for token ", header.fault_place,
                   "; ids run from 0 to ", ids - 1, ", and -1 means no expert");
  }
  if (header.fault == Fault::kFailedPlan && moe_signature(header).layout == Layout::kSource) {
    return "route is in the source layout, and its dispatch failed, or it has been combined already, or a "
           "mask or "
           "another call that takes the slots has come since; dispatch again, and give each batch in flight "
           "an "
           "Exchange of its own";
  }
  if (header.fault == Fault::kFailedPlan) {
    return "route comes from a dispatch that failed, whose hook has not run, or that came before a rank was "
           "masked or admitted, or before a sleep; call the hook, or dispatch again";
  }
  if (header.fault == Fault::kEditedPlan) {
    return "a tensor of the route has been changed since its dispatch, in a way that this call cannot "
           "follow; "
           "pass it as dispatch returned it";
  }
  return "rows has too few rows, since the route's table of rows names one beyond them; pass all the rows "
         "that it names, or put -1 there";
}

Fields Moe::fields_of(const Signature& opaque) const {
  const auto& signature = opaque.as<MoeSignature>();
  const bool leaves_out = signature.leaves_out != 0;
  const bool combines = signature.opcode == Opcode::kCombine;
  const bool places = signature.opcode == Opcode::kPlacement;
  const bool awaits_combine = signature.opcode == Opcode::kBarrier && signature.flags != 0;
  return {
      {"the call", awaits_combine ? "a combine with gradients" : names_of(signature.opcode).in_mismatch},
      {"the exchange that made the route", str_cat("one with the tag ", std::hex, signature.route_exchange)},
      {places ? "placement" : "route",
       places ? describe_seats(signature.route) : str_cat("the route of step ", signature.route)},
      {"layout", layout_text(signature.layout)},
      {"the hook", (signature.flags & kHooked) != 0 ? "a hook" : "none"},
      {"which inputs require gradients",
       gradients_text(static_cast<Gradients>(signature.flags >> kGradientsShift))},
      {"the rows' dtype", name_of(signature.dtype)},
      {"hidden", str_cat(signature.hidden)},
      {combines ? "cast, topk_weights or the log format" : "the scales",
       str_cat(signature.scale_words, " of ", name_of(signature.scale_dtype), " a row")},
      {"cast", signature.scale_group != 0 ? R"("fp8_ue8m0")" : "another"},
      {"global_scale",
       str_cat(std::setprecision(std::numeric_limits<float>::max_digits10), signature.global_scale)},
      {"topk", str_cat(+signature.topk)},
      {"num_experts", str_cat(signature.experts)},
      {"num_experts", (signature.flags & kPlaced) != 0 ? "the Exchange's" : "another"},
      {"align", str_cat(signature.align)},
      {"capacity", str_cat(signature.group_rows)},
      {"overflow", leaves_out && !combines ? R"("drop")" : R"("error")"},
      {"the sums on each rank", signature.leaves_out == kLeavesOutRankSums ? "none" : "one a token"},
      {"weighted", leaves_out && combines ? "False" : "True"},
      {"the stage of the dispatch", str_cat(static_cast<int>(signature.opcode))}};
}

void Moe::throw_if_overflowed(const Membership& member, const std::string& call) const {
  const ControlBlock& control_block = member.own_control_block();
  if (control_block.failure == Outcome::kOverflowed) throw_overflow(member, control_block, call);
  throw_if_too_many_choices(member, control_block, call);
}

}  // namespace ferry
