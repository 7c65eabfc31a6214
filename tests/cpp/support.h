#pragma once

#include <ferry/ferry.h>
#include <gtest/gtest.h>

#include <barrier>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace ferry::test {

inline constexpr std::int32_t kExperts = 7;
inline constexpr std::int64_t kHidden = 40;
inline constexpr std::int64_t kTopk = 3;

inline ExchangeOptions options(std::int64_t arena_bytes = 0) {
  return {.num_experts = kExperts,
          .hidden = kHidden,
          .topk = kTopk,
          .arena_bytes = arena_bytes,
          .timeout_seconds = 60};
}

// Runs `body` in one thread for each rank.
inline void run_ranks(int size, const std::function<void(const Group&)>& body) {
  std::vector<std::string> blobs(size);
  std::barrier all_here(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const auto all_gather = [&](const std::string& blob) {
        blobs[rank] = blob;
        all_here.arrive_and_wait();
        std::vector<std::string> gathered = blobs;
        all_here.arrive_and_wait();
        return gathered;
      };
      try {
        body(Group(rank, size, all_gather));
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
      all_here.arrive_and_drop();
    });
  }
}

template <class T = float>
std::vector<T> values_of(const Tensor& tensor) {
  const std::size_t count = tensor.span_bytes() / sizeof(T);
  return {tensor.as<T>(), tensor.as<T>() + count};
}

// One rank's inputs, which any rank can make. The values are small integers, so every sum is exact.
struct Batch {
  std::int64_t tokens;
  std::vector<float> x;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;

  explicit Batch(int rank, int seed = 0) : tokens(9 + 14 * rank) {
    for (int i = 0; i < tokens * kHidden; ++i) x.push_back(static_cast<float>(i + 5000 * rank + seed));
    for (int i = 0; i < tokens * kTopk; ++i) {
      ids.push_back((i * i + i / 5 + rank) % (kExperts + 1) - 1);
      weights.push_back(static_cast<float>(1 + i % 4));
    }
  }

  Payload payload() { return {.x = Tensor::view(x.data(), DType::kFloat32, {tokens, kHidden})}; }

  Routing routing(Layout layout = Layout::kExpert) {
    return {.topk_ids = Tensor::view(ids.data(), DType::kInt32, {tokens, kTopk}),
            .topk_weights = Tensor::view(weights.data(), DType::kFloat32, {tokens, kTopk}),
            .layout = layout};
  }

  void append_row(std::int64_t token, std::vector<float>& rows, float factor = 1) const {
    for (std::int64_t i = 0; i < kHidden; ++i) rows.push_back(factor * x[token * kHidden + i]);
  }
};

// What one rank's calls must return, by plain loops over every rank's batch.
class Reference {
 public:
  Reference(const Group& group, Layout layout, int seed = 0) : rank_(group.rank()), layout_(layout) {
    for (int rank = 0; rank < group.size(); ++rank) {
      batches_.emplace_back(rank, seed);
      const int experts = kExperts / group.size() + (rank < kExperts % group.size() ? 1 : 0);
      rank_of_.insert(rank_of_.end(), experts, rank);
    }
  }

  [[nodiscard]] std::vector<float> dispatched() const {
    std::vector<float> rows;
    if (layout_ == Layout::kExpert) {
      for (std::int32_t expert = 0; expert < kExperts; ++expert) {
        if (rank_of_[expert] == rank_) append_rows_of(expert, rows);
      }
      return rows;
    }
    for (const Batch& batch : batches_) {
      for (std::int64_t token = 0; token < batch.tokens; ++token) {
        if (share(batch, token, rank_) > 0) batch.append_row(token, rows);
      }
    }
    return rows;
  }

  // For experts that multiply their rows by their rank plus one.
  [[nodiscard]] std::vector<float> combined() const {
    const Batch& batch = batches_[rank_];
    std::vector<float> rows;
    for (std::int64_t token = 0; token < batch.tokens; ++token) {
      float factor = 0;
      for (int owner = 0; owner < std::ssize(batches_); ++owner) {
        factor += share(batch, token, owner) * static_cast<float>(owner + 1);
      }
      batch.append_row(token, rows, factor);
    }
    return rows;
  }

 private:
  void append_rows_of(std::int32_t expert, std::vector<float>& rows) const {
    for (const Batch& batch : batches_) {
      for (std::int64_t i = 0; i < std::ssize(batch.ids); ++i) {
        if (batch.ids[i] == expert) batch.append_row(i / kTopk, rows);
      }
    }
  }

  // The weight that `owner`'s rows have in the token's sum.
  [[nodiscard]] float share(const Batch& batch, std::int64_t token, int owner) const {
    float sum = 0;
    for (std::int64_t i = token * kTopk; i < (token + 1) * kTopk; ++i) {
      if (batch.ids[i] >= 0 && rank_of_[batch.ids[i]] == owner) sum += batch.weights[i];
    }
    return layout_ == Layout::kRank && sum > 0 ? 1 : sum;
  }

  int rank_;
  Layout layout_;
  std::vector<Batch> batches_;
  std::vector<int> rank_of_;
};

inline void run_experts(const Group& group, const Dispatched& got) {
  for (std::int64_t i = 0; i < got.route.rows * kHidden; ++i)
    got.rows.as<float>()[i] *= static_cast<float>(group.rank() + 1);
}

// Checks the rows that arrived, runs the experts on them in place, and checks what combine makes of that.
inline void expect_there_and_back(const Group& group, Exchange& exchange, const Dispatched& got,
                                  int seed = 0) {
  const Reference reference(group, got.route.layout, seed);
  EXPECT_EQ(values_of(got.rows), reference.dispatched());
  run_experts(group, got);
  EXPECT_EQ(values_of(exchange.combine(got.rows, got.route)), reference.combined());
}

inline void expect_round_trip(const Group& group, Exchange& exchange, Layout layout = Layout::kExpert) {
  Batch batch(group.rank());
  expect_there_and_back(group, exchange, exchange.dispatch(batch.payload(), batch.routing(layout)));
}

// Expects `call` to throw `Expected` with `words` in its message, and returns the ranks that it blames.
template <class Expected>
std::vector<int> expect_error(const std::string& words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Expected& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
    return error.ranks();
  }
  ADD_FAILURE() << "nothing was thrown; expected \"" << words << '"';
  return {};
}

}  // namespace ferry::test
