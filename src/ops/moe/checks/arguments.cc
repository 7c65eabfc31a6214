#include "ops/moe/checks/arguments.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "core/tensor_checks.h"
#include "core/text.h"
#include "ferry/error.h"
#include "ops/moe/plan/seats.h"

namespace ferry {
namespace {

void check_one_group_each(const char* name, const Tensor& tensor, const Route& route) {
  if (route.layout == Layout::kSource && tensor.shape[0] != route.ranks) {
    throw InvalidValue(str_cat(name, " has shape ", tensor.shape_text(),
                               "; it must have a group for each of the ", route.ranks, " ranks"));
  }
  if (route.layout != Layout::kPadded || tensor.shape[0] == route.local_experts) return;
  throw InvalidValue(str_cat(name, " has shape ", tensor.shape_text(),
                             "; it must have a group for each of this rank's ", route.local_experts,
                             " experts"));
}

// True if no two elements are at one address, with `inner` as the dimension whose local peers touch.
bool is_packed_along(const Tensor& tensor, int inner) {
  if (is_empty(tensor)) return true;
  if (tensor.shape.at(inner) > 1 && tensor.strides.at(inner) != 1) return false;
  std::array<std::pair<i64, i64>, Tensor::kMaxDims> strides_and_sizes{};
  for (int dim = 0; dim < tensor.dims; ++dim)
    strides_and_sizes.at(dim) = {tensor.strides.at(dim), tensor.shape.at(dim)};
  std::ranges::sort(strides_and_sizes);
  i64 reach = 1;
  for (const auto& [stride, size] : strides_and_sizes) {
    if (size <= 1) continue;
    if (stride < reach) return false;
    reach += (size - 1) * stride;
  }
  return true;
}

const char* rows_shape(bool padded) {
  return padded ? "[local experts, capacity, hidden]" : "[rows, hidden]";
}

void check_out(const Tensor& out, bool padded, DType dtype, i64 hidden, Device device) {
  check_tensor("out", out, rows_shape(padded), device, {dtype});
  check_shape("out", out, rows_of(out), hidden, "as wide as the rows");
  if (!is_packed_along(out, out.dims - 1))
    throw InvalidValue("out has rows that are strided or overlap; pass contiguous rows");
}

void check_global_scale(const Payload& payload, Device device) {
  if (!payload.global_scale && !payload.global_scale_tensor) return;
  if (payload.cast != Cast::kNvFp4 && !(payload.x.dtype == DType::kUInt8 && payload.scales))
    throw InvalidValue(
        R"(global_scale goes with cast="nvfp4", or with rows cast so already; drop it, or set that)");
  if (const auto scale = payload.global_scale; scale && !(std::isnormal(*scale) && *scale > 0)) {
    throw InvalidValue(str_cat("global_scale is ", *scale, "; it must be positive and finite"));
  }
  if (!payload.global_scale_tensor) return;
  const Tensor& scale = *payload.global_scale_tensor;
  if (scale.dims > Tensor::kMaxDims || is_empty(scale) || scale.span_bytes() != size_of(scale.dtype)) {
    throw InvalidValue(str_cat("global_scale has shape ", scale.shape_text(), "; pass a single value"));
  }
  check_tensor("global_scale", Tensor::view(scale.data, scale.dtype, {1}, scale.device), "[1]", device,
               {DType::kFloat32});
}

WireFormat wire_format_of(const Payload& payload, Device device) {
  const Tensor& x = payload.x;
  const auto hidden = static_cast<i32>(x.shape[1]);
  const bool is_cast = size_of(x.dtype) == 1;
  if (payload.cast != Cast::kNone) {
    if (is_cast || payload.scales)
      throw InvalidValue("cast is set, but x is cast already or has scales; drop one of them");
    const CastShape shape = CastShape::of(payload.cast);
    return {shape.values_per_byte == 1 ? DType::kFloat8E4M3 : DType::kUInt8,
            ceil_div(hidden, shape.values_per_byte),
            shape.groups_per_word == 1 ? DType::kFloat32 : DType::kInt32,
            ceil_div(hidden, shape.values_per_word()),
            // So narrow a row has one word of scales in MXFP8 too.
            static_cast<u8>(payload.cast == Cast::kFp8Ue8m0 && hidden <= shape.group ? shape.group : 0)};
  }
  if (!payload.scales) return {x.dtype, hidden};
  const Tensor& scales = *payload.scales;
  if (!is_cast) {
    throw InvalidType(str_cat("scales go with float8_e4m3fn or uint8 rows, and x has dtype ",
                              name_of(x.dtype), "; drop scales, and use cast to have Ferry make them"));
  }
  check_tensor("scales", scales, "[tokens, scales a token]", device, {DType::kFloat32, DType::kInt32});
  check_shape("scales", scales, x.shape[0], scales.shape[1], "with one row for each token");
  check_range("the width of scales", scales.shape[1], 1, hidden);
  return {x.dtype, hidden, scales.dtype, static_cast<i32>(scales.shape[1])};
}

void check_outs(const Payload& payload, bool padded, const WireFormat& wire, Device device) {
  if (payload.out) check_out(*payload.out, padded, wire.dtype, wire.hidden, device);
  if (payload.out_scales) {
    const Tensor& scales = *payload.out_scales;
    if (wire.scale_words == 0)
      throw InvalidValue("out_scales is given, but the rows have no scales; drop it");
    check_tensor("out_scales", scales,
                 padded ? "[local experts, capacity, scales a row]" : "[rows, scales a row]", device,
                 {wire.scale_dtype});
    check_shape("out_scales", scales, rows_of(scales), wire.scale_words, "as wide as the scales");
    if (!is_packed_along(scales, scales.dims - 2) && !is_packed_along(scales, scales.dims - 1)) {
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

void check_ready(const ReadySignals& ready, const Route& route, Device device) {
  if (route.layout != Layout::kPadded)
    throw InvalidValue(R"(ready goes with layout="padded"; drop it, or dispatch in that layout)");
  const Tensor& signals = ready.signals;
  check_tensor("ready", signals,
               ready.block_rows ? "[local experts, blocks]" : "[local experts] (or give block_rows)", device,
               {DType::kInt32});
  check_one_group_each("ready", signals, route);
  check_range("ready_threshold", ready.threshold, INT32_MIN, INT32_MAX);
  if (!ready.block_rows) return;
  check_range("block_rows", *ready.block_rows, 1, kMaxRows);
  const i64 blocks = ceil_div<i64>(route.group_rows, *ready.block_rows);
  check_shape("ready", signals, route.local_experts, max(blocks, signals.shape[1]),
              "with a signal for each block of rows");
}

void check_term_cast(const Tensor& rows, const Route& route, const CombineOptions& options) {
  if (options.cast != Cast::kFp8 || options.extras.log_format)
    throw InvalidValue(
        R"(cast must be "fp8" or None in a combine, and goes with no other format; use one of those)");
  if (route.layout != Layout::kPadded && route.layout != Layout::kSource)
    throw InvalidValue(R"(cast goes with layout="padded" or "source"; drop it, or dispatch in one of those)");
  if (rows.dtype != DType::kBFloat16 || width_of(rows) % kLargestScaleGroup != 0) {
    throw InvalidValue(str_cat("cast takes bfloat16 rows whose width is a multiple of ", kLargestScaleGroup,
                               ", and rows has ", width_of(rows), " of ", name_of(rows.dtype), "; drop it"));
  }
}

void check_token_limit(const DeviceComm& comm, i64 tokens) {
  const i32 most = comm.layout.slots.max_rows;
  if (tokens <= most) return;
  throw InvalidValue(str_cat("there are ", tokens,
                             " tokens, and a padded or hooked call takes at most max_tokens, which is ", most,
                             "; raise max_tokens on every rank, or use another layout with no hook"));
}

void check_room(const Payload& payload, i64 rows, const char* source) {
  if (room_in(payload) >= rows) return;
  throw InvalidValue(str_cat("out or out_scales has ", room_in(payload), " rows, and ", source, " needs ",
                             rows, "; pass a larger one"));
}

void check_no_view(const DeviceComm& comm, const char* name, const Tensor& tensor) {
  const u64 offset = comm.window().offset_of(tensor.data);
  if (std::cmp_less(offset, comm.layout.banks) || std::cmp_greater_equal(offset, comm.layout.arena)) return;
  throw InvalidValue(
      str_cat(name, R"( is a view from layout="source", which this call may overwrite; pass a copy)"));
}

void check_no_view(const DeviceComm& comm, const char* name, const std::optional<Tensor>& tensor) {
  if (tensor) check_no_view(comm, name, *tensor);
}

}  // namespace

void check_apart(const char* name, const Tensor& out, const char* other_name, const Tensor& other) {
  const Extent a = Extent::of(out);
  const Extent b = Extent::of(other);
  if (a.begin != a.end && b.begin != b.end && std::less<>()(a.begin, b.end) &&
      std::less<>()(b.begin, a.end)) {
    throw InvalidValue(str_cat(name, " shares memory with ", other_name, "; give it memory of its own"));
  }
}

void refuse_wide_rows(i64 rows, const RowFormat& format, i64 room) {
  throw InvalidValue(str_cat(rows, " rows of ", format.slot_bytes, " bytes do not fit the ", room,
                             " bytes that a padded or hooked call has; create the Exchange with a larger "
                             "hidden, topk or max_tokens"));
}

void check_layout(Layout layout, const DeviceComm& comm) {
  if (comm.shrinks && layout != Layout::kPadded)
    throw InvalidValue(R"(an Exchange that shrinks has only layout="padded"; use that, or another Exchange)");
}

void check_no_views(const DeviceComm& comm, const Payload& payload, const Routing* routing) {
  check_no_view(comm, "x", payload.x);
  check_no_view(comm, "scales", payload.scales);
  check_no_view(comm, "global_scale", payload.global_scale_tensor);
  check_no_view(comm, "out", payload.out);
  check_no_view(comm, "out_scales", payload.out_scales);
  if (routing == nullptr) return;
  check_no_view(comm, "topk_ids", routing->topk_ids);
  check_no_view(comm, "topk_weights", routing->topk_weights);
}

void check_no_views(const DeviceComm& comm, const Tensor* rows, const CombineOptions& options) {
  if (rows != nullptr) check_no_view(comm, "rows", *rows);
  for (const Tensor& bias : options.biases) check_no_view(comm, "bias", bias);
  check_no_view(comm, "out", options.out);
}

void check_options(const ExchangeOptions& options, int ranks) {
  if (options.shrink && (options.auto_mask || options.max_ranks || !options.placement.experts.empty()))
    throw InvalidValue("shrink is set together with auto_mask, max_ranks or placement; drop one of them");
  check_range("num_experts", options.num_experts, 1, kMaxExperts);
  check_range("hidden", options.hidden, 1, kMaxHidden);
  check_range("topk", options.topk, 1, kMaxTopk);
  check_range("max_tokens", options.max_tokens, 0, kMaxSlotTokens);
  if (!options.expert_ranks.empty() && std::ssize(options.expert_ranks) != options.num_experts) {
    throw InvalidValue(str_cat("expert_ranks has ", options.expert_ranks.size(),
                               " entries; it needs one for each of the ", options.num_experts, " experts"));
  }
  for (const i64 rank : options.expert_ranks) check_range("an entry of expert_ranks", rank, 0, ranks - 1);
  if (options.placement.experts.empty()) return;
  if (!options.expert_ranks.empty())
    throw InvalidValue("placement and expert_ranks are both given; drop one");
  check_seats(options.placement, options.num_experts, ranks);
}

WireFormat check_payload(const Payload& payload, Layout layout, Device device) {
  check_tensor("x", payload.x, "[tokens, hidden]", device,
               {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kUInt8});
  check_range("the width of x", payload.x.shape[1], 1, kMaxHidden);
  WireFormat wire = wire_format_of(payload, device);
  check_global_scale(payload, device);
  wire.global_scale = payload.global_scale.value_or(1.0F);
  check_outs(payload, layout == Layout::kPadded, wire, device);
  return wire;
}

void check_routing(const Routing& routing, const Payload& payload, Device device) {
  const Tensor& ids = routing.topk_ids;
  check_tensor("topk_ids", ids, "[tokens, topk]", device, {DType::kInt32, DType::kInt64});
  check_shape("topk_ids", ids, payload.x.shape[0], ids.shape[1], "with one row for each row of x");
  check_range("the width of topk_ids (topk)", ids.shape[1], routing.extras.ranks ? 0 : 1, kMaxTopk);
  check_range("the number of tokens", ids.shape[0], 0,
              kMaxRows / (routing.extras.ranks ? kMaxTopk : ids.shape[1]));
  if (routing.topk_weights) {
    check_tensor("topk_weights", *routing.topk_weights, "[tokens, topk]", device, {DType::kFloat32});
    check_shape("topk_weights", *routing.topk_weights, ids.shape[0], ids.shape[1], "like topk_ids");
  }
  if (routing.num_experts)
    check_range(routing.extras.ranks ? "the length of num_tokens_per_expert" : "num_experts",
                *routing.num_experts, 1, kMaxExperts);
  check_range("align", routing.align, 1, kMostAlign);
  if (routing.align != 1 && routing.layout != Layout::kExpert) {
    throw InvalidValue(
        R"(align pads each expert's group in the expert layout alone; drop it, or use layout="expert")");
  }
  if (routing.capacity) {
    check_range("capacity", *routing.capacity, 0, kMaxRows);
    check_room(payload, *routing.capacity, "capacity");
  }
  if (routing.drop_overflow && routing.layout != Layout::kPadded &&
      (!routing.capacity || *routing.capacity % routing.align != 0)) {
    throw InvalidValue(
        str_cat("overflow=\"drop\" needs a capacity that is a multiple of align (", routing.align, ")"));
  }
}

void check_groups(const Payload& payload, const Route& route) {
  if (payload.out) check_one_group_each("out", *payload.out, route);
  if (payload.out_scales) check_one_group_each("out_scales", *payload.out_scales, route);
  check_range("capacity times the number of experts", i64{route.group_rows} * route.num_experts, 0, kMaxRows);
}

void check_reuse(const Payload& payload, const Route& route) {
  check_shape("x", payload.x, route.tokens, payload.x.shape[1], "with the tokens that route was made for");
  check_groups(payload, route);
  check_room(payload, route.layout == Layout::kPadded ? route.group_rows : route.rows, "route");
}

void check_combine(const Tensor& rows, const Route& route, const CombineOptions& options, Device device) {
  const bool padded = route.layout == Layout::kPadded;
  const bool by_source = route.layout == Layout::kSource;
  check_tensor("rows", rows, by_source ? "[ranks, capacity, hidden]" : rows_shape(padded), device,
               {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const i64 hidden = width_of(rows);
  check_one_group_each("rows", rows, route);
  check_shape("rows", rows, padded || by_source ? route.group_rows : route.rows, hidden,
              "with as many rows as dispatch returned");
  if (options.cast != Cast::kNone) check_term_cast(rows, route, options);
  if (options.ready) check_ready(*options.ready, route, device);
  check_range("the width of rows", hidden, 1, kMaxHidden);
  check_range("the number of biases", std::ssize(options.biases), 0, kMaxBiases);
  const DType out_dtype = options.out_dtype.value_or(rows.dtype);
  if (out_dtype != rows.dtype && out_dtype != DType::kFloat32)
    throw InvalidType(str_cat("out_dtype is ", name_of(out_dtype), "; use float32, or the dtype of rows"));
  for (const Tensor& bias : options.biases) {
    check_tensor("bias", bias, "[tokens, hidden]", device, {rows.dtype});
    check_shape("bias", bias, route.tokens, hidden, "like the result");
    const bool in_place = options.out && out_dtype == bias.dtype && options.out->data == bias.data &&
                          options.out->strides == bias.strides;
    if (options.out && !in_place) check_apart("out", *options.out, "part of bias", bias);
  }
  if (!options.out) return;
  check_out(*options.out, false, out_dtype, hidden, device);
  check_shape("out", *options.out, route.tokens, hidden, "with one row for each token");
  check_apart("out", *options.out, "rows", rows);
}

bool slots_hold_tokens(const DeviceComm& comm, i64 tokens, const WireFormat& wire) {
  const BankLayout& slots = comm.layout.slots;
  return tokens <= slots.max_rows && tokens * wire.format().slot_bytes <= slots.source_bytes;
}

bool slots_hold_terms(const DeviceComm& comm, i64 tokens, const CombineStep& step) {
  return tokens * step.route.terms_per_token(comm.ranks) * step.format.slot_bytes <=
         comm.layout.slots.row_bytes;
}

void check_slots_hold_tokens(const DeviceComm& comm, i64 tokens, const WireFormat& wire) {
  check_token_limit(comm, tokens);
  if (!slots_hold_tokens(comm, tokens, wire))
    refuse_wide_rows(tokens, wire.format(), comm.layout.slots.source_bytes);
}

void check_slots_hold_terms(const DeviceComm& comm, const CombineStep& step) {
  const i64 tokens = step.route.tokens;
  check_token_limit(comm, tokens);
  if (!slots_hold_terms(comm, tokens, step))
    refuse_wide_rows(tokens * step.route.terms_per_token(comm.ranks), step.format,
                     comm.layout.slots.row_bytes);
}

void check_ring_holds_terms(const DeviceComm& comm, const CombineStep& step) {
  const i32 terms = step.route.terms_per_token(comm.ranks);
  if (step.ring.slots >= terms) return;
  throw InvalidValue(str_cat("a token's ", terms, " terms need ", i64{terms} * step.ring.slot_bytes,
                             " bytes of the ring; create the Exchange with a larger ring_bytes"));
}

i32 room_in(const Payload& payload) {
  i64 room = kMaxRows;
  if (payload.out) room = min(room, rows_of(*payload.out));
  if (payload.out_scales) room = min(room, rows_of(*payload.out_scales));
  return static_cast<i32>(room);
}

Matrix matrix_of(const Tensor& tensor) {
  const i64 size = size_of(tensor.dtype);
  const bool grouped = tensor.dims == 3 && tensor.strides[0] != tensor.shape[1] * tensor.strides[1];
  return {tensor.as<std::byte>(), tensor.strides.at(tensor.dims - 2) * size,
          width_of(tensor) > 1 ? tensor.strides.at(tensor.dims - 1) * size : size,
          grouped ? tensor.strides[0] * size : 0, grouped ? static_cast<i32>(tensor.shape[1]) : 0};
}

}  // namespace ferry
