"""What a dispatch returns."""

from dataclasses import dataclass

from ferry import _native
from ferry._runtime.arrays import Array

# Positions in a route's summary; see include/ferry/route.h.
ROWS_AT, NEEDED_AT, OVERFLOW_AT, COUNTS_AT = 0, 1, 2, 4


class Route:
    """A record of where every row of one dispatch went, like DeepEP's handle.

    Pass it to `Exchange.combine`, or to `Exchange.dispatch` to send other rows the same way. Many routes may be alive
    at once, and none depends on the arrays that it was made from. Each serves any number of calls on its own exchange,
    except in the source layout. A route is void if its dispatch failed, after a sleep, or once a rank is masked or
    admitted.

    The route of a dispatch with gradients is part of the autograd graph. To reuse a route over several backward
    passes, make it under `torch.no_grad()`.
    """

    __slots__ = ("_host_counts", "_native", "_stream", "_summary", "_tables", "_weights")

    _edge: Array | None = None  # in a `GraphRoute`: an edge of the autograd graph, which leads to the dispatch

    def __init__(
        self,
        native: _native.Route,
        tables: tuple[Array, Array],
        summary: Array,
        host_counts: list[int] | None,
        stream: int,
    ) -> None:
        self._native = native
        self._tables = tables  # the native route points into these
        self._stream = stream  # that they were allocated on
        self._summary = summary
        self._host_counts = host_counts
        self._weights: Array | None = None  # of the rows, for the gradient of a combine

    @property
    def layout(self) -> str:
        """The layout of the dispatch: `"expert"`, `"rank"`, `"padded"` or `"source"`."""
        return str(_native.LAYOUTS[self._native.layout])

    @property
    def num_tokens(self) -> int:
        """The number of rows that dispatch takes and combine returns."""
        return self._native.tokens

    @property
    def num_rows(self) -> int:
        """The number of rows that dispatch returns and combine takes, over all experts or source ranks."""
        return self._native.rows

    @property
    def _seats(self) -> int:
        return int(self._summary.shape[0] - COUNTS_AT) // 2

    def __repr__(self) -> str:
        return f"ferry.Route(layout={self.layout!r}, num_tokens={self.num_tokens}, num_rows={self.num_rows})"


@dataclass(slots=True, eq=False)
class Dispatched:
    """What `Exchange.dispatch` returns: the rows that reached this rank, and their routing.

    In the shapes below, `n` is the number of rows. In the padded layout it stands for the two dimensions
    `local experts, capacity`, and in the source layout for `ranks, capacity`. All arrays are on the exchange's device.

    On a GPU, a small dispatch guesses the size of its outputs. Their storage may then have spare room, which holds
    zeros and is under 16 MiB for the rows. `clone` an output that you keep for long.

    Attributes:
        rows: `[n, hidden]`, in the dtype of `x` or of the cast. In the padded layout, an expert's rows past its count
            are undefined. In the source layout, a row whose ids are all -1 is undefined.
        scales: `[n, scales for each row]` in float32 or int32. None unless `cast` or `scales` was given.
        topk_ids: In the rank and source layouts, `[n, topk]`: each choice as an index into `Exchange.local_experts`. An
            entry is -1 for an expert on another rank, or for a row with no token. The dtype is that of the ids given,
            but always int32 in the source layout. None in the other layouts, and when `route` was given.
        topk_weights: float32 `[n]` in the expert and padded layouts. None if no weights were given. In the rank and
            source layouts it is `[n, topk]`, with 0 for an expert on another rank.
        route: The `Route` to pass to `Exchange.combine`.
    """

    rows: Array
    scales: Array | None
    topk_ids: Array | None
    topk_weights: Array | None
    route: Route

    @property
    def counts(self) -> Array:
        """int32 `[local experts]`: how many times each local expert was chosen. Padding is not counted."""
        return self.route._summary[COUNTS_AT : COUNTS_AT + self.route._seats]

    @property
    def offsets(self) -> Array:
        """int32 `[local experts + 1]`: the row where each expert's group starts. Expert and padded layouts only."""
        return self.route._summary[COUNTS_AT + self.route._seats :]

    @property
    def host_counts(self) -> list[int] | None:
        """`counts` as a list, with no further wait. None with `capacity`, and in the padded and source layouts."""
        return self.route._host_counts

    @property
    def used(self) -> Array:
        """int32 scalar: the number of rows in use. It equals `route.num_rows` whenever `host_counts` is not None."""
        return self.route._summary[ROWS_AT, ...]

    @property
    def needed(self) -> Array:
        """int32 scalar: the `capacity` that this rank needed, whether or not its rows fitted.

        In the padded layout that is the count of its fullest expert. You can read it after `Exchange.check` or a hook
        has raised `Overflow`.
        """
        return self.route._summary[NEEDED_AT, ...]

    @property
    def overflow(self) -> Array:
        """int32 scalar: 1 if any rank had too little room, and otherwise 0."""
        return self.route._summary[OVERFLOW_AT, ...]
