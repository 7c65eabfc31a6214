"""The keywords of dispatch and combine. bindings/calls.cc reads them."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from ferry._runtime.arrays import Array
from ferry.results import Route


class RoutingOptions(TypedDict, total=False):
    """The keywords of a dispatch that make its route. `DispatchOptions` describes them."""

    layout: Literal["expert", "rank", "padded", "source"]
    align: int
    capacity: int | None
    overflow: Literal["error", "drop"]
    num_experts: int | None


class DispatchOptions(RoutingOptions, total=False):
    """The keywords of `Exchange.dispatch`.

    All ranks must agree on `layout`, `align`, `overflow`, `num_experts`, `global_scale` and the dispatch that `route`
    came from. In the padded and source layouts they must agree on `capacity` too. If an input requires gradients,
    `cast`, `scales` and `out` are refused.

    Keyword Args:
        layout: How the received rows are arranged.

            - `"expert"`, the default: `[n, hidden]`, with a row for each choice of a local expert. Rows are ordered by
              local expert, source rank, token and top-k position.
            - `"rank"`: `[n, hidden]`, with one row for each token that chose any local expert. Rows are ordered by
              source rank and token.
            - `"padded"`: `[local experts, capacity, hidden]`, in the order of `"expert"`. Combine does not read the
              rows past an expert's count.
            - `"source"`: `[ranks, capacity, hidden]`, where token `t` of rank `r` arrives in `rows[r, t]`. See "The
              source layout" below.
        align: In the expert layout, pads each expert's group with zero rows to a multiple of this. The default is 1.
        capacity: The exact number of rows to return, so that the host need not wait for the counts. Rows not in use
            are uninitialised, except in a call with gradients or in PyTorch's deterministic mode.

            - In the padded layout it is each expert's rows. The default is the rows of `out` or `out_scales`, or else
              ranks times `max_tokens`. That cannot overflow unless a token repeats an id.
            - In the source layout it is each rank's rows. It must be at least every rank's number of tokens, and at
              most `max_tokens`, which is the default.
        overflow: What to do with rows beyond `capacity`. `"error"`, the default, raises `Overflow`. `"drop"` leaves
            them out, and they add nothing to their tokens' sums. In the padded layout each expert then keeps its first
            `capacity` rows. To drop rows, `capacity` must be a multiple of `align`.
        num_experts: The number of experts for this call. If it is not the exchange's, the ranks own them in
            consecutive blocks.
        route: The `Route` of an earlier dispatch. `x` follows it, with no planning and no wait on the host. It
            excludes `topk_ids`, `topk_weights` and all the keywords above.
        scales: `[tokens, any]` in float32 or int32. They travel with FP8 or uint8 rows that you cast yourself.
        cast: Quantises the rows as they are sent, in any layout: `"fp8"`, `"fp8_pow2"`, `"fp8_ue8m0"`, `"mxfp8"` or
            `"nvfp4"`. See "Casts" below.
        global_scale: For `"nvfp4"`: a positive number, or one float32 on the device. The default is 1. With uint8
            rows that you cast yourself, Ferry only checks that the ranks agree on it.
        scale_order: The memory order of the received scales: `"row"`, the default, or `"column"`. Each column then
            starts at a multiple of 16 bytes.
        out: An array that receives the rows. It may have more rows than are needed. Each row must be contiguous, and
            the array may not overlap an input. One from `Exchange.empty` can save a copy.
        out_scales: An array that receives the scales. It too may have more rows, and may not overlap an input.
        num_sms: The most SMs for this call, in place of the exchange's.

    The source layout:
        `rows`, `scales`, `topk_ids` and `topk_weights` are contiguous `[ranks, capacity, any]` views of the exchange's
        own memory. You may write to them.

        - The views are valid until the combine, or until another call uses the decoding slots. Copy what you need for
          longer. No call accepts one as an argument, except that combine as its `rows`.
        - The route serves one combine, while the views are valid. Otherwise that combine raises `InvalidValue`. Give
          each batch in flight its own exchange.
        - All ranks must be on one node or NVLink domain, and a row must be a multiple of 16 bytes.
        - The layout has no hooks, `out`, `route`, `overflow="drop"`, column-major scales or gradients. Under
          `torch.compile` its calls run outside the graph.
        - A call in this layout first receives any hooked calls that are open.
        - A failed dispatch leaves counts of 0, and ids of -1 unless a peer's ids came late. Its combine gives NaN.

    Casts:
        A cast widens each group of neighbouring values to FP32, and finds their largest magnitude `m`. From that it
        computes the group's scale `s`, and quantises each value `v`. Every operation below is one FP32 operation.
        Rounding to E4M3 and E2M1 is to nearest even, and saturates at 448 and 6.

        - `"fp8"` has groups of 128. With `b = max(m, 1e-4)`, the scale is `b * (1 / 448)` and a value becomes
          `E4M3(v * (448 / b))`. A row has `ceil(hidden / 128)` float32 scales.
        - `"fp8_pow2"` rounds that scale up to a power of two, and a value becomes `E4M3(v * (1 / s))`.
        - `"fp8_ue8m0"` is the same, but stores each scale as a UE8M0 byte. A row has `ceil(hidden / 512)` int32.
        - `"mxfp8"` has groups of 32. The scale is `max(m * (1 / 448), 2**-126)` rounded up to a power of two, and a
          value becomes `E4M3(v * (1 / s))`. A row has `ceil(hidden / 128)` int32 of UE8M0 bytes.
        - `"nvfp4"` has groups of 16. With `g = global_scale`, the scale is `E4M3(g * (m / 6))`. A value becomes
          `E2M1(v * (g / s))`, or zero if `s` is 0. A row has `ceil(hidden / 64)` int32 of E4M3 bytes.

        To recover a value, multiply it by `s`, and for NVFP4 divide by `g`. A UE8M0 byte `e` stands for `2**(e - 127)`.
        Scale bytes fill an int32 from its low end, spare bytes are 0, and nothing is swizzled.

        FP8 rows are float8_e4m3fn. NVFP4 rows are `ceil(hidden / 2)` uint8, with the even column in the low four bits.
        In FP8 a NaN stays NaN and does not count towards `m`, and an infinity makes `s` infinite. In NVFP4 a NaN makes
        `s` NaN.
    """

    route: Route | None
    scales: Array | None
    cast: Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"] | None
    global_scale: float | Array | None
    scale_order: Literal["row", "column"]
    out: Array | None
    out_scales: Array | None
    num_sms: int | None


class CombineOptions(TypedDict, total=False):
    """The keywords of `Exchange.combine`.

    If an input requires gradients, `cast`, `out` and `ready` are refused.

    Keyword Args:
        bias: A `[tokens, hidden]` array in the dtype of `rows`, or a sequence of two. The sums start from them.
        weighted: False leaves out the top-k weights, which makes combine the gradient of dispatch. The default is
            True. In the expert layout, all ranks must agree on it.
        node_sums: Matters across nodes, in the expert and rank layouts. By default each node's terms are summed and
            rounded first, and that sum takes the place of the node's last term. False gives this rank's tokens the
            same bits as on a single node, and sends more bytes.
        ready: In the padded layout, signals that let the combine start while the experts are still writing `rows`.
            They are int32 `[local experts]`, or `[local experts, blocks]` with `block_rows`. See "Ready signals" below.
        block_rows: How many of an expert's rows each signal stands for. The default is `capacity`.
        ready_threshold: The value that a signal must reach. The default is 1.
        out: A `[tokens, hidden]` array that receives the result. Each row must be contiguous. It may be one of the
            biases, but may not overlap `rows`. If a call fails, an `out` that is also a bias stays as it was, unless
            the combine lost a peer half way.
        cast: In the padded and source layouts, `"fp8"` sends the rows in 52% of the bytes. All ranks must agree on
            it. See "Casts" below.
        out_dtype: float32 returns the sums without their last rounding. The default is the dtype of `rows`, which
            biases and gradients keep in either case.
        num_sms: The most SMs for this call, in place of the exchange's.

    Ready signals:
        The combine reads a block of rows once its signal has reached `ready_threshold`. A block with no row in use
        needs no signal. Set a signal with a release store, after its rows are written. Ferry only reads the signals, so
        clear them before the next use.

        On a GPU the writer runs on another stream. It needs SMs of its own, because the combine holds its SMs while it
        waits. Two things can make the writer and the combine wait for each other:

        - CUDA loads a kernel at its first launch, and that load waits for the combine. So launch the writer's kernels
          once beforehand, both those that write rows and those that set signals.
        - `Exchange.empty` would order the writer's stream after the combine. So allocate the writer's arena arrays
          before the combine.

    Casts:
        `rows` must be bfloat16, with a width that is a multiple of 128. Each row is quantised as by dispatch's `"fp8"`
        cast, and each value is added times the FP32 product of its scale and its weight. A rank's own rows are cast
        too, so a padded result still does not depend on where the experts are.

        A value `v` is then off by at most `max(abs(v) / 16, b / 458752)` times its weight, apart from FP32 rounding.
        Here `b` is the largest magnitude in its group of 128, or 1e-4 if that is more. The errors of a token's rows
        add up.

        The rows are staged even if they are in the arena or in `Exchange.combine_buffer`, and casting takes time. So
        the cast pays only where the link is the bottleneck.
    """

    bias: Array | Sequence[Array | None] | None
    weighted: bool
    node_sums: bool
    ready: Array | None
    block_rows: int | None
    ready_threshold: int
    out: Array | None
    cast: Literal["fp8"] | None
    out_dtype: Any
    num_sms: int | None
