"""Inputs that are quick to make at any size, and calls that are checked by a whole round trip."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import ferry
from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.case import Case, Run
from ferry.bench.driver import Driver
from ferry.bench.replay import Replay
from ferry.bench.seating import owners_of_seats
from ferry.bench.settings import Settings
from ferry.bench.workload import choose_experts, is_near_sum
from ferry.placement import Placement

if TYPE_CHECKING:
    from ferry.bench.libraries.deep_ep_normal import NormalBuffer

_CHECKED_AT_ONCE = 2048  # tokens, which keeps the check's own memory small


class Batch:
    def __init__(self, driver: Driver, settings: Settings, tokens: int) -> None:
        hardware, rank = driver.hardware, driver.group.rank
        self.settings, self.hardware, self._rank = settings, hardware, rank
        ids = choose_experts(settings, Replay(), tokens, rank)
        rng = np.random.default_rng([settings.seed, 2, rank])
        of_token, of_column = (
            hardware.convert(hardware.put(rng.standard_normal(shape, np.float32)), "bfloat16")
            for shape in ((tokens, 1), (1, settings.hidden))
        )
        self.x = of_token + of_column
        self.ids = hardware.put(ids)
        self.weights = hardware.put(rng.random(ids.shape, np.float32))

        owners = owners_of_seats(Placement.blocks(settings.experts, settings.ranks))[ids]
        goes_to = (owners[:, :, None] == np.arange(settings.ranks)).any(1)
        self.rows_sent = goes_to.sum(0)  # to each rank
        self._factors = hardware.put((goes_to @ np.arange(1, settings.ranks + 1)).astype(np.float32)[:, None])

    def run_experts(self, rows: Array) -> Array:
        """Each rank's multiply by their rank's number plus one, in place."""
        rows *= self._rank + 1
        return rows

    def is_combined(self, out: Array) -> bool:
        parts = (slice(first, first + _CHECKED_AT_ONCE) for first in range(0, len(self.x), _CHECKED_AT_ONCE))
        out, widen = self.hardware.from_torch(out), self.hardware.convert
        return out.shape == self.x.shape and all(
            is_near_sum(
                self.settings, widen(out[part], "float32"), widen(self.x[part], "float32") * self._factors[part]
            )
            for part in parts
        )


def ferry_cases(batch: Batch, ep: ferry.Exchange) -> Iterator[Case]:
    sms = batch.settings.budgets[0]
    dispatch = functools.partial(ep.dispatch, batch.x, batch.ids, batch.weights, layout="rank", num_sms=sms)
    case = functools.partial(Case, window_bytes=ep.window_bytes)

    def combine_of(got: ferry.Dispatched) -> Run:
        return functools.partial(ep.combine, batch.run_experts(got.rows), got.route, num_sms=sms)

    yield case(names.DISPATCH, names.FERRY, dispatch, lambda got: batch.is_combined(combine_of(got)()))
    yield case(names.COMBINE, names.FERRY, combine_of(dispatch()), batch.is_combined)


def baseline_cases(batch: Batch, baseline: "NormalBuffer") -> Iterator[Case]:
    x, ids, weights = map(batch.hardware.to_torch, (batch.x, batch.ids, batch.weights))
    dispatch = functools.partial(baseline.plan_and_dispatch, x, ids, weights)
    any_config, case = baseline.first_config, functools.partial(baseline.case, window_bytes=baseline.bytes)

    def combine_of(got: Any) -> Callable[[Any], Any]:
        rows = batch.run_experts(got[0])
        return lambda config: baseline.buffer.combine(rows, got[4], config=config)[0]

    yield case(names.DISPATCH, dispatch, lambda got: batch.is_combined(combine_of(got)(any_config)))
    yield case(names.COMBINE, combine_of(dispatch(any_config)), batch.is_combined)
