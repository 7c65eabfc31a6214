#pragma once

#include "core/thread_group.h"
#include "ferry/extras.h"
#include "ops/moe/plan/route_tables.h"

// Work on one rank's routing that needs no peer.
namespace ferry {

struct SurveyJob {
  Matrix ids;
  bool wide_ids = false;
  i32 tokens = 0;
  i32 topk = 0;
  i32 node_ranks = 0;  // 0 if nodes are not counted
  Placement placement;
  u8* chosen = nullptr;
  i32* tokens_per_rank = nullptr;
  i32* tokens_per_node = nullptr;
  i32* slots_per_expert = nullptr;
};

// Fast memory, shared by the thread group.
struct SurveyCounts {
  i32 experts[kMaxExperts];
  i32 ranks[kMaxRanks];
  i32 nodes[kMaxRanks];
  u8 rank_of[kMaxExperts];
};
static_assert(kMaxRanks <= 256, "`rank_of` holds ranks in bytes");

namespace detail {

inline constexpr i32 kWordRanks = 64;

// A bit for each of the ranks from `first_rank` on that the token goes to. Also counts its slots there.
FERRY_HD u64 survey_slots(const SurveyJob& job, i32 token, i32 first_rank, SurveyCounts& counts) {
  constexpr i32 kBatch = 8;  // loads in flight
  u64 ranks = 0;
  for_range(0, job.topk, kBatch, [&](i32 first) {
    i64 batch[kBatch];
    for (i32 i = 0; i < kBatch; ++i)
      batch[i] = id_at(job.ids, job.wide_ids, token, min(first + i, job.topk - 1));
    for (i32 i = 0; i < kBatch; ++i) {
      if (first + i >= job.topk || batch[i] < 0 || batch[i] >= job.placement.experts) continue;
      const i32 bit = counts.rank_of[batch[i]] - first_rank;
      if (bit < 0 || bit >= kWordRanks) continue;
      ThreadGroup::add(counts.experts[batch[i]], 1);
      ranks |= u64{1} << bit;
    }
  });
  return ranks;
}

FERRY_HD void survey_token(const SurveyJob& job, i32 token, SurveyCounts& counts) {
  u64 ranks = 0;
  i32 counted_node = -1;
  for_range(0, job.placement.ranks, 1, [&](i32 rank) {
    if (rank % kWordRanks == 0) ranks = survey_slots(job, token, rank, counts);
    const u8 chosen = (ranks >> (rank % kWordRanks)) & 1U;
    job.chosen[i64{token} * job.placement.ranks + rank] = chosen;
    if (chosen == 0) return;
    ThreadGroup::add(counts.ranks[rank], 1);
    if (job.node_ranks == 0 || rank / job.node_ranks == counted_node) return;
    counted_node = rank / job.node_ranks;
    ThreadGroup::add(counts.nodes[counted_node], 1);
  });
}

}  // namespace detail

// Takes the tokens from `first` to `end`. One thread group that takes them all writes the totals. Several add
// to them, so they must have been cleared.
FERRY_HD void survey(const ThreadGroup& threads, const SurveyJob& job, SurveyCounts& counts, i32 first,
                     i32 end) {
  const auto put = [&](i32& total, i32 count) {
    if (end - first == job.tokens) {
      total = count;
    } else if (count != 0) {
      ThreadGroup::add(total, count);
    }
  };
  const Placement& placement = job.placement;
  threads.for_each(placement.experts, [&](i32 expert) {
    counts.experts[expert] = 0;
    counts.rank_of[expert] = static_cast<u8>(placement.seat_of(expert).rank);
  });
  threads.for_each(placement.ranks, [&](i32 rank) { counts.ranks[rank] = counts.nodes[rank] = 0; });
  ThreadGroup::sync();
  threads.for_each(end - first, [&](i32 token) { detail::survey_token(job, first + token, counts); });
  ThreadGroup::sync();
  threads.for_each(placement.experts,
                   [&](i32 expert) { put(job.slots_per_expert[expert], counts.experts[expert]); });
  threads.for_each(placement.ranks, [&](i32 rank) {
    put(job.tokens_per_rank[rank], counts.ranks[rank]);
    if (job.node_ranks != 0 && rank < placement.ranks / job.node_ranks)
      put(job.tokens_per_node[rank], counts.nodes[rank]);
  });
}

struct ListingJob {
  Matrix map;
  Matrix probs;  // null if there are none
  i32 tokens = 0;
  i32 experts = 0;
  i32 topk = 0;
  i32* ids = nullptr;
  float* weights = nullptr;
};

// Each lane takes a run of a token's experts.
FERRY_HD void list_experts(const ThreadGroup& threads, const ListingJob& job) {
  const i32 run = ceil_div(job.experts, Lanes::kCount);
  const i32 first = threads.lane() * run;
  const i32 end = min(first + run, job.experts);
  threads.for_each_by_lanes(job.tokens, [&](i32 token) {
    const auto put = [&](i32 slot, i32 id) {
      const i64 at = i64{token} * job.topk + slot;
      job.ids[at] = id;
      if (job.weights != nullptr) job.weights[at] = id < 0 ? 0.0F : job.probs.get<float>(token, id);
    };
    u32 own = 0;
    for (i32 expert = first; expert < end; ++expert) own += job.map.get<u8>(token, expert) != 0 ? 1 : 0;
    u32 all = 0;
    auto slot = static_cast<i32>(Lanes::scan(own, all, kMaxExperts));
    const auto chosen = static_cast<i32>(all);
    const bool fits = chosen <= job.topk;
    for (i32 expert = first; expert < end && own > 0 && fits; ++expert) {
      if (job.map.get<u8>(token, expert) != 0) put(slot++, expert);
    }
    for_range((fits ? chosen : 0) + threads.lane(), job.topk, Lanes::kCount,
              [&](i32 spare) { put(spare, fits ? -1 : kTooManyChoices); });
  });
}

}  // namespace ferry
