#include "exchange/arguments.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "core/text.h"
#include "ferry/error.h"
#include "protocol/ring.h"

namespace ferry {
namespace {

constexpr i64 kMostBytes = i64{1} << 50;
constexpr i64 kMostAlign = 1 << 20;

void check_range(const char* name, i64 value, i64 least, i64 most) {
  if (value < least || value > most)
    throw InvalidValue(text(name, " is ", value, "; it must be from ", least, " to ", most));
}

void check_matrix(const char* name, const Tensor& tensor, const char* shape, Device device,
                  std::initializer_list<DType> dtypes) {
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string names;
    for (const DType dtype : dtypes) names += text(names.empty() ? "" : " or ", name_of(dtype));
    throw InvalidType(text(name, " has dtype ", name_of(tensor.dtype), "; convert it to ", names));
  }
  if (tensor.dims != 2)
    throw InvalidValue(text(name, " has shape ", tensor.shape_text(), "; reshape it to ", shape));
  if (tensor.device != device) {
    throw InvalidValue(
        text(name, " is on ", tensor.device.name(), "; move it to the Exchange's device, ", device.name()));
  }
  if (tensor.shape[0] == 0 || tensor.shape[1] == 0) return;
  const i64 size = size_of(tensor.dtype);
  if (tensor.data == nullptr) throw InvalidValue(text(name, " has no memory; pass a tensor with storage"));
  if (bits_as<u64>(tensor.data) % size != 0 || std::abs(matrix_of(tensor).column_stride) > INT32_MAX) {
    throw InvalidValue(text(name, " has elements that are not aligned, or over 2 GiB apart; pass a copy"));
  }
}

void check_shape(const char* name, const Tensor& tensor, i64 rows, i64 columns, const char* why) {
  if (tensor.shape[0] == rows && tensor.shape[1] == columns) return;
  throw InvalidValue(
      text(name, " has shape ", tensor.shape_text(), "; it must be [", rows, ", ", columns, "], ", why));
}

void check_apart(const char* name, const Tensor& out, const char* other_name, const Tensor& other) {
  const Extent a = Extent::of(out);
  const Extent b = Extent::of(other);
  if (a.begin != a.end && b.begin != b.end && std::less<>()(a.begin, b.end) &&
      std::less<>()(b.begin, a.end)) {
    throw InvalidValue(text(name, " shares memory with ", other_name, "; give it memory of its own"));
  }
}

// True if no two elements are at one address, with `inner` as the dimension whose neighbours touch.
bool is_packed_along(const Tensor& tensor, int inner) {
  const int outer = 1 - inner;
  return tensor.shape[0] == 0 || ((tensor.shape[inner] <= 1 || tensor.strides[inner] == 1) &&
                                  (tensor.shape[outer] <= 1 || tensor.strides[outer] >= tensor.shape[inner]));
}

void check_out(const Tensor& out, DType dtype, i64 hidden, Device device) {
  check_matrix("out", out, "[rows, hidden]", device, {dtype});
  check_shape("out", out, out.shape[0], hidden, "as wide as the rows");
  if (!is_packed_along(out, 1))
    throw InvalidValue("out has rows that are strided or overlap; pass contiguous rows");
}

Cargo cargo_of(const Payload& payload, Device device) {
  const Tensor& x = payload.x;
  const auto hidden = static_cast<i32>(x.shape[1]);
  const bool is_fp8 = x.dtype == DType::kFloat8E4M3;
  if (payload.cast != Cast::kNone) {
    if (is_fp8 || payload.scales)
      throw InvalidValue("cast is set, but x is FP8 already or has scales; drop one of them");
    return {DType::kFloat8E4M3, hidden, payload.cast == Cast::kFp8Ue8m0 ? DType::kInt32 : DType::kFloat32,
            ceil_div(hidden, values_per_scale_word(payload.cast))};
  }
  if (!payload.scales) return {x.dtype, hidden};
  const Tensor& scales = *payload.scales;
  if (!is_fp8) {
    throw InvalidType(text("scales go with float8_e4m3fn rows, and x has dtype ", name_of(x.dtype),
                           "; drop scales, and use cast to have Ferry make them"));
  }
  check_matrix("scales", scales, "[tokens, scales a token]", device, {DType::kFloat32, DType::kInt32});
  check_shape("scales", scales, x.shape[0], scales.shape[1], "with one row for each token");
  check_range("the width of scales", scales.shape[1], 1, hidden);
  return {x.dtype, hidden, scales.dtype, static_cast<i32>(scales.shape[1])};
}

void check_outs(const Payload& payload, const Cargo& cargo, Device device) {
  if (payload.out) check_out(*payload.out, cargo.dtype, cargo.hidden, device);
  if (payload.out_scales) {
    const Tensor& scales = *payload.out_scales;
    if (cargo.scale_words == 0)
      throw InvalidValue("out_scales is given, but the rows have no scales; drop it");
    check_matrix("out_scales", scales, "[rows, scales a row]", device, {cargo.scale_dtype});
    check_shape("out_scales", scales, scales.shape[0], cargo.scale_words, "as wide as the scales");
    if (!is_packed_along(scales, 0) && !is_packed_along(scales, 1)) {
      throw InvalidValue("out_scales is strided or overlaps itself; pass a row-major or column-major tensor");
    }
    if (payload.out) check_apart("out_scales", scales, "out", *payload.out);
  }
  for (const auto& [name, out] :
       {std::pair{"out", &payload.out}, std::pair{"out_scales", &payload.out_scales}}) {
    if (!*out) continue;
    check_apart(name, **out, "x", payload.x);
    if (payload.scales) check_apart(name, **out, "scales", *payload.scales);
  }
}

void check_room(const Payload& payload, i64 rows, const char* source) {
  if (room_in(payload) >= rows) return;
  throw InvalidValue(text("out or out_scales has ", room_in(payload), " rows, and ", source, " needs ", rows,
                          "; pass a larger one"));
}

}  // namespace

Extent Extent::of(const Tensor& tensor) {
  const std::byte* first = tensor.as<std::byte>();
  i64 below = 0;
  i64 above = 1;
  for (int dim = 0; dim < tensor.dims; ++dim) {
    if (tensor.shape[dim] == 0) return {first, first};
    (tensor.strides[dim] < 0 ? below : above) += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return {first + below * size_of(tensor.dtype), first + above * size_of(tensor.dtype)};
}

void check_options(const ExchangeOptions& options, int ranks) {
  if (!options.refusal.empty()) throw InvalidValue(options.refusal);
  check_range("the group's size", ranks, 1, kMaxRanks);
  check_range("num_experts", options.num_experts, 1, kMaxExperts);
  check_range("hidden", options.hidden, 1, kMaxHidden);
  check_range("topk", options.topk, 1, kMaxTopk);
  check_range("max_tokens", options.max_tokens, 0, kMaxRows);
  check_range("arena_bytes", options.arena_bytes, 0, kMostBytes);
  if (options.ring_bytes) check_range("ring_bytes", *options.ring_bytes, least_ring_bytes(ranks), kMostBytes);
  if (options.num_sms) check_range("num_sms", *options.num_sms, 1, INT32_MAX);
  if (options.timeout_seconds && !(*options.timeout_seconds > 0)) {
    throw InvalidValue(
        text("timeout is ", *options.timeout_seconds, "; it must be a positive number of seconds"));
  }
  if (!options.expert_ranks.empty() && std::ssize(options.expert_ranks) != options.num_experts) {
    throw InvalidValue(text("expert_ranks has ", options.expert_ranks.size(),
                            " entries; it needs one for each of the ", options.num_experts, " experts"));
  }
  for (const i64 rank : options.expert_ranks) check_range("an entry of expert_ranks", rank, 0, ranks - 1);
}

void check_launch(const Launch& launch) {
  if (launch.num_sms) check_range("num_sms", *launch.num_sms, 1, INT32_MAX);
}

Cargo check_payload(const Payload& payload, Device device) {
  check_matrix("x", payload.x, "[tokens, hidden]", device,
               {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3});
  check_range("the width of x", payload.x.shape[1], 1, kMaxHidden);
  const Cargo cargo = cargo_of(payload, device);
  check_outs(payload, cargo, device);
  return cargo;
}

void check_routing(const Routing& routing, const Payload& payload, Device device) {
  const Tensor& ids = routing.topk_ids;
  check_matrix("topk_ids", ids, "[tokens, topk]", device, {DType::kInt32, DType::kInt64});
  check_shape("topk_ids", ids, payload.x.shape[0], ids.shape[1], "with one row for each row of x");
  check_range("the width of topk_ids (topk)", ids.shape[1], 1, kMaxTopk);
  check_range("the number of tokens", ids.shape[0], 0, kMaxRows / ids.shape[1]);
  if (routing.topk_weights) {
    check_matrix("topk_weights", *routing.topk_weights, "[tokens, topk]", device, {DType::kFloat32});
    check_shape("topk_weights", *routing.topk_weights, ids.shape[0], ids.shape[1], "like topk_ids");
  }
  if (routing.num_experts) check_range("num_experts", *routing.num_experts, 1, kMaxExperts);
  check_range("align", routing.align, 1, kMostAlign);
  if (routing.align != 1 && routing.layout != Layout::kExpert) {
    throw InvalidValue(
        "align pads each expert's group, and the rank layout has none; drop it, or use layout=\"expert\"");
  }
  if (routing.capacity) {
    check_range("capacity", *routing.capacity, 0, kMaxRows);
    check_room(payload, *routing.capacity, "capacity");
  }
  if (routing.drop_overflow && (!routing.capacity || *routing.capacity % routing.align != 0)) {
    throw InvalidValue(
        text("overflow=\"drop\" needs a capacity that is a multiple of align (", routing.align, ")"));
  }
}

void check_reuse(const Payload& payload, const Route& route) {
  check_shape("x", payload.x, route.tokens, payload.x.shape[1], "with the tokens that route was made for");
  check_room(payload, route.rows, "route");
}

void check_combine(const Tensor& rows, const Route& route, const CombineOptions& options, Device device) {
  check_matrix("rows", rows, "[rows, hidden]", device, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const i64 hidden = rows.shape[1];
  check_shape("rows", rows, route.rows, hidden, "with as many rows as dispatch returned");
  check_range("the width of rows", hidden, 1, kMaxHidden);
  check_range("the number of biases", std::ssize(options.biases), 0, kMaxBiases);
  for (const Tensor& bias : options.biases) {
    check_matrix("bias", bias, "[tokens, hidden]", device, {rows.dtype});
    check_shape("bias", bias, route.tokens, hidden, "like the result");
    const bool in_place =
        options.out && options.out->data == bias.data && options.out->strides == bias.strides;
    if (options.out && !in_place) check_apart("out", *options.out, "part of bias", bias);
  }
  if (!options.out) return;
  check_out(*options.out, rows.dtype, hidden, device);
  check_shape("out", *options.out, route.tokens, hidden, "with one row for each token");
  check_apart("out", *options.out, "rows", rows);
}

i32 room_in(const Payload& payload) {
  i64 room = kMaxRows;
  if (payload.out) room = lesser(room, payload.out->shape[0]);
  if (payload.out_scales) room = lesser(room, payload.out_scales->shape[0]);
  return static_cast<i32>(room);
}

Matrix matrix_of(const Tensor& tensor) {
  const i64 size = size_of(tensor.dtype);
  return {tensor.as<std::byte>(), tensor.strides[0] * size,
          tensor.shape[1] > 1 ? tensor.strides[1] * size : size};
}

}  // namespace ferry
