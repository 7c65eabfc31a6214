"""What round trips cost a chain of large matrix products that runs on another stream."""

from collections.abc import Callable

import numpy as np
import torch

from ferry.bench.timer import Timer
from ferry.errors import ResourceError

_SIDE = 8192  # of the square BF16 matrices
_ROUND_TRIPS = 4  # beside each chain
_CHAIN_LENGTHS = (8, 16, 32, 64, 128, 256, 512)


class _Chain:
    def __init__(self, rank: int) -> None:
        # Where ranks share a GPU, one chain fills it.
        self._multiplies = rank < torch.cuda.device_count()
        side = _SIDE if self._multiplies else 0
        self._left, self._right, self._product = torch.randn(3, side, side, dtype=torch.bfloat16, device="cuda")
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def time(self, length: int, beside: Callable[[], object], times: int) -> list[float]:
        """Microseconds from a common start to the end of the chain, and to the end of the calls."""
        start, multiplied, called = (torch.cuda.Event(enable_timing=True) for _ in range(3))  # type: ignore[no-untyped-call]
        start.record()
        with torch.cuda.stream(self._stream):
            start.wait()
            for _ in range(length * self._multiplies):
                torch.mm(self._left, self._right, out=self._product)
            multiplied.record()
        for _ in range(times):
            beside()
        called.record()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) for end in (multiplied, called)]


def time_beside_gemm(round_trip: Callable[[], object], timer: Timer, rank: int, iterations: int) -> dict[str, float]:
    chain = _Chain(rank)

    def slowest(length: int, round_trips: int) -> list[float]:
        timer.gather([0])
        return list(timer.gather(chain.time(length, round_trip, round_trips)).max(0))

    # Round trips that outlast the chain would seem to cost it little.
    def outlasts_them(length: int) -> bool:
        multiplied, called = slowest(length, _ROUND_TRIPS)
        return called < 0.9 * multiplied

    slowest(1, 1)
    length = next(filter(outlasts_them, _CHAIN_LENGTHS), None)
    if length is None:
        raise ResourceError(f"the round trips outlast {_CHAIN_LENGTHS[-1]} products; use fewer --tokens or --sms")
    # In turns, because the GPU's clock falls as it warms.
    runs = np.array([(slowest(length, 0)[0], *slowest(length, _ROUND_TRIPS)) for _ in range(iterations)])
    alone, beside, called = runs.T
    return {
        "product": float(np.median(alone)) / length,
        "costs": float(np.median(beside - alone)) / _ROUND_TRIPS,
        "round_trip": float(np.median(called)) / _ROUND_TRIPS,
    }
