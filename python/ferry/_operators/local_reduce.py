"""An expert-layout combine in two parts: each token's rows on this rank are summed into the arena, with the whole GPU,
and the homes read those sums in place. The order and the rounding are those of the plain call.
"""

from torch import Tensor

from ferry._runtime.arrays import view_of
from ferry._runtime.runtime import Runtime
from ferry.results import Route


def reduce_locally(runtime: Runtime, rows: Tensor, route: Route, arrivals: Tensor) -> tuple[Tensor, Route]:
    """The unweighted sums, and a route that combines them."""
    try:
        sums = _empty_in_arena(runtime, rows, len(arrivals))
        runtime.native.reduce(
            view_of("rows", rows), route._native, view_of("arrivals", arrivals), view_of("sums", sums), runtime.stream()
        )
    except Exception as error:  # out of memory, say: the peers must not wait for these rows
        runtime.refuse(error, "combine")
    by_token = route._native.by_token(len(arrivals))
    return sums, Route(by_token, route._tables, route._summary, route._host_counts, route._stream)


def _empty_in_arena(runtime: Runtime, rows: Tensor, count: int) -> Tensor:
    shape = count, rows.shape[1]
    pool = runtime.arena.open_pool(runtime)
    room = pool.empty(shape, (shape[1], 1), rows.dtype) if pool is not None and pool.share() else None
    return rows.new_empty(shape) if room is None else room
