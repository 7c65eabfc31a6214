"""What a round trip costs a chain of large matrix products that runs beside it on another stream."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ferry.bench.driver import Driver

_SIDE = 8192  # of the square BF16 matrices
_LEAST_PRODUCTS = 4


class _Chain:
    def __init__(self, rank: int) -> None:
        # Where ranks share a GPU, one chain fills it.
        self._multiplies = rank < torch.cuda.device_count()
        side = _SIDE if self._multiplies else 0
        self._left, self._right, self._product = torch.randn(3, side, side, dtype=torch.bfloat16, device="cuda")
        self._cuda: Any = torch.cuda  # which has no annotations
        self._stream = self._cuda.Stream()

    def time(self, length: int, beside: Callable[[], object]) -> list[float]:
        """Microseconds for the chain, and from its start until the call is done too."""
        start, multiplied, called = (self._cuda.Event(enable_timing=True) for _ in range(3))
        # The call goes first, as in a layer that overlaps: behind a chain, kernels may find no room until it ends.
        beside()
        with torch.cuda.stream(self._stream):
            start.record()
            for _ in range(length * self._multiplies):
                torch.mm(self._left, self._right, out=self._product)
            multiplied.record()
        called.record()
        torch.cuda.synchronize()
        chain = 1e3 * start.elapsed_time(multiplied)
        return [chain, max(chain, 1e3 * start.elapsed_time(called))]


def time_beside_gemm(
    driver: Driver, round_trip: Callable[[], object], microseconds: float, iterations: int
) -> dict[str, float]:
    """`microseconds` is what the round trip takes alone. The chain takes at least twice that."""
    chain = _Chain(driver.group.rank)

    def slowest(length: int, beside: Callable[[], object] = lambda: None) -> list[float]:
        driver.barrier()
        return list(driver.gather(chain.time(length, beside)).max(0))

    slowest(1)
    length = max(_LEAST_PRODUCTS, math.ceil(2 * microseconds / slowest(1)[0]))
    # In turns, because the GPU's clock falls as it warms.
    alone, beside, both = np.array([(slowest(length)[0], *slowest(length, round_trip)) for _ in range(iterations)]).T
    return {
        "alone": float(np.median(alone)),
        "slowed_by": float(np.median(beside - alone)),
        "both_later_by": float(np.median(both - alone)),
    }
