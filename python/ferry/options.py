"""The keywords of dispatch and combine. bindings/calls.cc reads them."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from ferry._runtime.arrays import Array
from ferry.results import Route


class RoutingOptions(TypedDict, total=False):
    layout: Literal["expert", "rank", "padded", "source"]
    """A row for each (token, slot), grouped by local expert (the default); a row for each token; as "expert",
    with the same room set aside for every expert; or a fixed row for each token of each rank, in views of the
    exchange's own memory that hold until the combine."""
    align: int
    """Pads each expert's group with zero rows to a multiple of this."""
    capacity: int | None
    """Returns exactly this many rows, so the host does not wait for the counts. In the padded layout it is each
    expert's rows, by default ranks times `max_tokens`. In the source layout it is
    each rank's, by default `max_tokens`."""
    overflow: Literal["error", "drop"]
    """What happens to rows beyond `capacity`."""
    num_experts: int | None
    """For this call, in place of the exchange's."""


class DispatchOptions(RoutingOptions, total=False):
    route: Route | None
    """Sends `x` along an earlier dispatch's route, with no planning and no wait on the host."""
    scales: Array | None
    """[tokens, any] in float32 or int32, which travel with FP8 or uint8 rows."""
    cast: Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"] | None
    """Casts on the way. The first three have a scale for each 128 values: FP32, FP32 powers of two, or packed UE8M0."""
    global_scale: float | Array | None
    """For "nvfp4": a number, or one float32 on the device. By default 1."""
    scale_order: Literal["row", "column"]
    """The memory order of the received scales."""
    out: Array | None
    """Receives the rows, and may have more than are needed."""
    out_scales: Array | None
    """Receives the scales."""
    num_sms: int | None
    """For this call, in place of the exchange's."""


class CombineOptions(TypedDict, total=False):
    bias: Array | Sequence[Array | None] | None
    """[tokens, hidden], or two such, added first."""
    weighted: bool
    """False leaves out the weights, which makes combine the gradient of dispatch."""
    node_sums: bool
    """Across nodes, each node's rows are summed and rounded first. False gives the bits of a single node, and sends
    more over the network."""
    ready: Array | None
    """Padded layout: int32 [local experts], or [local experts, blocks] with `block_rows`. Rows are taken only once
    their signal has reached `ready_threshold`, so the call may start while they are being written."""
    block_rows: int | None
    """The rows of an expert that each signal stands for."""
    ready_threshold: int
    """By default 1."""
    out: Array | None
    """Receives the result."""
    cast: Literal["fp8"] | None
    """Padded and source layouts: bfloat16 rows cross as FP8, in about half the bytes. The same on all ranks."""
    out_dtype: Any
    """float32 returns the sums without rounding them. By default the dtype of `rows`."""
    num_sms: int | None
    """For this call, in place of the exchange's."""
