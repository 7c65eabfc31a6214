#pragma once

#include "comm/checks.h"
#include "ferry/exchange.h"
#include "ops/moe/steps.h"

// Checks of a rank's own arguments. Each throws `InvalidValue` or `InvalidType`, naming the argument and the
// cure.
namespace ferry {

// The rows of a payload as they travel and arrive.
struct WireFormat {
  DType dtype = DType::kFloat32;
  i32 hidden = 0;
  DType scale_dtype = DType::kFloat32;
  i32 scale_words = 0;
  u8 scale_group = 0;  // see `Signature`
  float global_scale = 1.0F;

  [[nodiscard]] RowFormat format() const { return RowFormat::of(hidden, size_of(dtype), scale_words); }
};

void check_options(const ExchangeOptions& options, int ranks);
WireFormat check_payload(const Payload& payload, Layout layout, Device device);
void check_routing(const Routing& routing, const Payload& payload, Device device);
void check_groups(const Payload& payload, const Route& route);
void check_reuse(const Payload& payload, const Route& route);
void check_combine(const Tensor& rows, const Route& route, const CombineOptions& options, Device device);

void check_layout(Layout layout, const DeviceComm& comm);
void check_apart(const char* name, const Tensor& out, const char* other_name, const Tensor& other);
[[noreturn]] void refuse_wide_rows(i64 rows, const RowFormat& format, i64 room);

// Peers may overwrite the source layout's views during a call. `routing` and `rows` may be null.
void check_no_views(const DeviceComm& comm, const Payload& payload, const Routing* routing);
void check_no_views(const DeviceComm& comm, const Tensor* rows, const CombineOptions& options);

// Whether a dispatch, or a combine, of so many tokens fits the slots.
bool slots_hold_tokens(const DeviceComm& comm, i64 tokens, const WireFormat& wire);
bool slots_hold_terms(const DeviceComm& comm, i64 tokens, const CombineStep& step);
void check_slots_hold_tokens(const DeviceComm& comm, i64 tokens, const WireFormat& wire);
void check_slots_hold_terms(const DeviceComm& comm, const CombineStep& step);
void check_ring_holds_terms(const DeviceComm& comm, const CombineStep& step);

// The most rows that `out` and `out_scales` hold; in the padded layout, for each expert.
i32 room_in(const Payload& payload);

Matrix matrix_of(const Tensor& tensor);

}  // namespace ferry
