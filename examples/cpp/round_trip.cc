// Sends tokens to their experts and back on CPUs. Run it alone, or as `ferry run -n 4 ./round_trip`.

#include <ferry/ferry.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace {

constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kHidden = 64;
constexpr std::int64_t kTopk = 2;
constexpr std::int64_t kTokens = 16;
constexpr float kWeight = 1.0F / kTopk;

// Each expert multiplies its rows by a number of its own.
float gain_of(std::int32_t expert) { return static_cast<float>(expert + 1); }

void run_experts(const std::vector<std::int32_t>& experts, const ferry::Dispatched& got) {
  auto* value = got.rows.as<float>();
  for (std::size_t local = 0; local < experts.size(); ++local) {
    const float* end = value + got.host_counts.value()[local] * kHidden;
    for (; value != end; ++value) *value *= gain_of(experts[local]);
  }
}

bool round_trip(const ferry::Group& group) {
  std::vector<float> x(kTokens * kHidden);
  std::vector<std::int32_t> ids(kTokens * kTopk);
  std::vector<float> weights(kTokens * kTopk, kWeight);
  for (int i = 0; i < std::ssize(x); ++i) x[i] = static_cast<float>(i + group.rank());
  for (int i = 0; i < std::ssize(ids); ++i)
    ids[i] = static_cast<std::int32_t>((3 * i + group.rank()) % kExperts);

  using ferry::DType;
  using ferry::Tensor;
  ferry::Exchange exchange(group, {.num_experts = kExperts, .hidden = kHidden, .topk = kTopk});
  const ferry::Dispatched got = exchange.dispatch(
      {.x = Tensor::view(x.data(), DType::kFloat32, {kTokens, kHidden})},
      ferry::Routing{.topk_ids = Tensor::view(ids.data(), DType::kInt32, {kTokens, kTopk}),
                     .topk_weights = Tensor::view(weights.data(), DType::kFloat32, {kTokens, kTopk})});
  run_experts(exchange.local_experts(), got);
  const Tensor out = exchange.combine(got.rows, got.route);

  // The values are small multiples of a half, so the sums are exact.
  for (std::int64_t i = 0; i < kTokens * kHidden; ++i) {
    float expected = 0;
    for (std::int64_t slot = 0; slot < kTopk; ++slot) {
      expected += kWeight * gain_of(ids[i / kHidden * kTopk + slot]) * x[i];
    }
    if (out.as<float>()[i] != expected) return false;
  }
  return true;
}

}  // namespace

int main() {
  try {
    const ferry::Group group = ferry::Group::from_env();
    const bool right = round_trip(group);
    std::cout << "rank " << group.rank() << " of " << group.size() << (right ? ": OK\n" : ": WRONG\n");
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
