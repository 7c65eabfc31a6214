"""What a dispatch returns."""

from dataclasses import dataclass

from ferry import _native
from ferry._runtime.arrays import Array

# Positions in a route's summary; see include/ferry/route.h.
ROWS_AT, NEEDED_AT, OVERFLOW_AT, COUNTS_AT = 0, 1, 2, 4


class Route:
    """Where every row of one dispatch went.

    A plain value: many can be alive at once, each serves any number of combines and further dispatches, and none
    depends on the tensors that it was made from.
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
        return str(_native.LAYOUTS[self._native.layout])

    @property
    def num_tokens(self) -> int:
        """Rows that dispatch takes and combine returns."""
        return self._native.tokens

    @property
    def num_rows(self) -> int:
        """Rows that dispatch returns and combine takes; in the padded and source layouts, all groups together."""
        return self._native.rows

    @property
    def _seats(self) -> int:
        return int(self._summary.shape[0] - COUNTS_AT) // 2

    def __repr__(self) -> str:
        return f"ferry.Route(layout={self.layout!r}, num_tokens={self.num_tokens}, num_rows={self.num_rows})"


@dataclass(slots=True, eq=False)
class Dispatched:
    """The rows that reached this rank. Arrays are on the exchange's device."""

    rows: Array
    """[n, hidden]. In the padded layout n is [local experts, capacity], and rows past `counts` are undefined.
    In the source layout it is [ranks, capacity], and rows whose ids are all -1 are undefined."""
    scales: Array | None
    """[n, scales a row], for cast rows that have them."""
    topk_ids: Array | None
    """Rank and source layouts: [n, topk] local expert numbers, -1 for experts elsewhere. None along a route."""
    topk_weights: Array | None
    """Rank and source layouts: [n, topk], 0 for experts elsewhere. Others: [n]. None when no weights were given."""
    route: Route

    @property
    def counts(self) -> Array:
        """int32 [local experts]: how many top-k slots chose each, without padding."""
        return self.route._summary[COUNTS_AT : COUNTS_AT + self.route._seats]

    @property
    def offsets(self) -> Array:
        """int32 [local experts + 1]: where each expert's group starts, padding included. Expert and padded layouts."""
        return self.route._summary[COUNTS_AT + self.route._seats :]

    @property
    def host_counts(self) -> list[int] | None:
        """`counts` as a list, at no further cost. None where the host never learns them, as with `capacity`."""
        return self.route._host_counts

    @property
    def used(self) -> Array:
        """int32 scalar: the rows in use. It is `route.num_rows` whenever `host_counts` is not None."""
        return self.route._summary[ROWS_AT, ...]

    @property
    def needed(self) -> Array:
        """int32 scalar: the rows that this rank (padded: its fullest expert) needed, whether or not they fitted."""
        return self.route._summary[NEEDED_AT, ...]

    @property
    def overflow(self) -> Array:
        """int32 scalar: 1 if any rank had too little room."""
        return self.route._summary[OVERFLOW_AT, ...]
