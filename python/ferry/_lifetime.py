"""What happens to an exchange that is never closed: it is collected, or the interpreter exits."""

import atexit
import sys
import weakref
from collections.abc import Callable

from ferry import _native
from ferry._streams import is_capturing
from ferry.errors import Error

_unclosed: set[_native.Exchange] = set()
_postponed: list[_native.Exchange] = []


def close_with(owner: object, exchange: _native.Exchange, cuda_index: int) -> None:
    """Closes `exchange` when `owner` is collected. The native destructor would wait holding the interpreter lock."""
    while _postponed and not is_capturing(cuda_index):
        _collect(_postponed.pop(), -1)
    _unclosed.add(exchange)
    weakref.finalize(owner, _collect, exchange, cuda_index).atexit = False


def _collect(exchange: _native.Exchange, cuda_index: int) -> None:
    if is_capturing(cuda_index):  # waiting for the GPU now would spoil the capture
        _postponed.append(exchange)
        return
    _unclosed.discard(exchange)
    _reporting(exchange.close)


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
