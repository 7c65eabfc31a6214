"""What happens to an exchange that is never closed: it is collected, or the interpreter exits."""

import atexit
import sys
import weakref
from collections.abc import Callable

from ferry import _native
from ferry._runtime.streams import is_capturing
from ferry.errors import Error

_unclosed: set[_native.Exchange] = set()
_postponed: list[Callable[[], object]] = []


def close_with(owner: object, exchange: _native.Exchange, cuda_index: int) -> None:
    """Closes `exchange` when `owner` is collected. The native destructor would wait holding the interpreter lock."""

    def close() -> None:
        _unclosed.discard(exchange)
        _reporting(exchange.close)

    _release_postponed(cuda_index)  # a new exchange may need the memory of those that were postponed
    _unclosed.add(exchange)
    weakref.finalize(owner, _outside_captures, close, cuda_index).atexit = False


def pin_with(storage: object, view: object, cuda_index: int) -> None:
    """Keeps `view` of a window for as long as `storage`. The last view of a closed exchange frees the window."""
    weakref.finalize(storage, _outside_captures, lambda: view, cuda_index).atexit = False


def release_with(owner: object, release: Callable[[], object], cuda_index: int) -> Callable[[], object]:
    """Calls `release` once: when `owner` is collected, or the result is called."""
    finalizer = weakref.finalize(owner, _outside_captures, release, cuda_index)
    finalizer.atexit = False
    return finalizer


def _outside_captures(release: Callable[[], object], cuda_index: int) -> None:
    """Freeing a window waits for the GPU, which would spoil a capture."""
    _postponed.append(release)
    _release_postponed(cuda_index)


def _release_postponed(cuda_index: int) -> None:
    while _postponed and not is_capturing(cuda_index):
        _postponed.pop()()


@atexit.register
def _finish_queued_calls() -> None:
    """Peers may need them. Nothing is freed, so daemon threads and later exit handlers can go on."""
    for exchange in list(_unclosed):
        _reporting(exchange.finish_if_idle)


def _reporting(action: Callable[[], None]) -> None:
    try:
        action()
    except Error as error:
        print(f"ferry: {error}", file=sys.stderr)
