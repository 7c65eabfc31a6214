#pragma once

#include <cstdint>
#include <optional>

#include "ferry/tensor.h"

// Options that reproduce other libraries' calls and results. The Python package `deep_ep` is built on them,
// and most programs need none. The kernels of dispatch and combine write these results themselves, because
// one more launch would add a tenth to a decoding call. All tensors are on the exchange's device.
namespace ferry {

// Rank layout: sends each token to these ranks, whatever its ids say. The ids may then have no columns.
struct RankChoice {
  Tensor chosen;  // uint8 [tokens, ranks]; a token may go to at most 32
  Tensor counts;  // int32 [experts]: what this rank adds to each expert's count
};

// What a dispatch with ids also says about the rows. It fills the tensors that are given.
struct Provenance {
  bool row_tokens = false;                    // asks for `Dispatched::row_tokens`
  std::optional<std::int64_t> source_stride;  // asks for `Dispatched::arrivals`

  std::optional<Tensor> source_ends;  // int32 [ranks]: the tokens that came from each rank and all below it
  std::optional<Tensor> source_runs;  // padded: int64 [local experts, ranks], (first row << 32) + rows
  std::optional<Tensor> token_rows;   // with `ranks`: int32 [tokens, ranks], the token's row there, or -1
  std::optional<Tensor> load;         // int32 [local experts]; gains the counts
  std::optional<Tensor> ids_copy;     // like the ids, if the experts lie in consecutive blocks; -1 for none

  // int32 [local experts]. Expert layout: where each group's rows in use end. Rank layout: the running total
  // of the counts, each rounded up to `count_align`.
  std::optional<Tensor> expert_ends;
  std::int64_t count_align = 1;

  [[nodiscard]] bool asks_for_any() const {
    return row_tokens || source_stride || source_ends || source_runs || token_rows || load || ids_copy ||
           expert_ends;
  }
};

// Further options of a dispatch with ids.
struct RoutingExtras {
  std::optional<RankChoice> ranks;
  bool any_negative_id = false;  // means no expert; with `ranks`, so does any id that is too large
  bool by_last_slot = false;     // sums take a token's ranks in the order of their last top-k slots
  bool all_weights = false;      // rank layout: keeps the weights of experts elsewhere
  bool portable = false;         // see `Route::portable`
  bool in_blocks = false;        // ignores the placement. Unless `num_experts` is given, an id is a rank
  Provenance provenance;
  // With `ranks`: int32 [kChecksums]. Receives the checksums of the route's tables and of what `RouteChecks`
  // lists.
  std::optional<Tensor> checksums;
};

inline constexpr std::int64_t kChecksums = 384;

// For a route whose tensors a caller could have changed. A call along it looks at these first, on the device,
// and fails on all ranks if it cannot follow them.
struct RouteChecks {
  // A route by ranks. Its tables, and those of the others that are given, must be as its dispatch left them.
  std::optional<Tensor> checksums;
  std::optional<Tensor> chosen;
  std::optional<Tensor> row_tokens;
  std::optional<Tensor> source_ends;
  std::optional<Tensor> token_rows;

  // A route that was made in the expert layout: `Dispatched::arrivals`, or as many rows of it as are in use.
  // A combine takes each slot's row from here, and has `Route::rows` of them. Nothing else may have changed.
  std::optional<Tensor> arrivals;
  std::int64_t source_stride = 0;
};

// A few FP32 values for each token that go home beside the rows. Not for padded or hooked calls.
struct SideValues {
  Tensor values;  // rank layout: [rows, width], of up to 32 that touch; expert layout: [rows], one for each
                  // top-k slot
  Tensor out;     // [tokens, width], or [tokens, topk]
  bool from_owners = false;  // column k is copied from the rank of slot k's expert, or is 0; else summed
};

// Further options of a combine.
struct CombineExtras {
  // Padded layout: both [tokens, topk]. A slot whose id is negative here is left out, and these weights
  // replace the dispatch's. A hooked call reads them in its hook.
  std::optional<Tensor> topk_ids;
  std::optional<Tensor> topk_weights;

  // Padded layout: bfloat16 rows travel in 10 bits where their values allow. The same on all ranks.
  bool log_format = false;

  // Expert layout, unweighted: every row comes home by itself, and is added in slot order. The same on all.
  bool by_slot = false;

  // If not 0, the terms of each so many consecutive ranks are summed and rounded first. The same on all.
  std::int64_t node_ranks = 0;

  // If any rank has side values, each of the others has them too, or leaves room for those of one top-k slot
  // each. It then sends zeros and takes none, at no cost.
  std::optional<SideValues> side;
  bool room_for_side = false;

  // Where the ranks are on several nodes, each node's terms are summed and rounded first, so that one row
  // crosses the network. False gives the bits of a single node. It means nothing with `by_slot` or
  // `node_ranks`.
  bool node_sums = true;
};

// What `Exchange::survey` finds in one rank's ids. All but `chosen` are int32.
struct Survey {
  Tensor chosen;                          // uint8 [tokens, ranks]: 1 if the token has an expert there
  Tensor tokens_per_rank;                 // [ranks]
  Tensor slots_per_expert;                // [experts], which are dealt in consecutive blocks
  std::optional<Tensor> tokens_per_node;  // [nodes], each of ranks / nodes consecutive ranks
};

// A routing in two forms, for `Exchange::list_experts`.
struct ExpertLists {
  Tensor map;                     // uint8 [tokens, experts]: not 0 if the token chose the expert
  std::optional<Tensor> probs;    // float32, like `map`
  Tensor ids;                     // receives int32 [tokens, topk]: each token's experts, rising, then -1
  std::optional<Tensor> weights;  // receives float32, like `ids`
};

// Stands in `ExpertLists::ids` for a token with too many experts. A dispatch of it throws `Overflow`.
inline constexpr std::int32_t kTooManyChoices = -0x7FFF'FFF3;

}  // namespace ferry
