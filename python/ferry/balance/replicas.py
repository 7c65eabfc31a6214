"""Chooses how many replicas each expert gets."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from ferry.balance.packing import Floats, Integers, Seating, pack

# Loads are scaled to a mean of 1 a rank. Swaps go on down to the first figure; the slower search only above the second.
_BALANCED = 1.0001
_WORTH_A_SEARCH = 1.005

# The search packs about so many seats in all, which bounds its time without a clock.
_SEARCH_SEATS = 60_000
_MAX_TRIALS = 200
_CHOICES = 6


def best_seating(loads: Floats, sizes: Sequence[int]) -> Seating:
    spare = sum(sizes) - len(loads)
    ranks_with_seats = sum(size > 0 for size in sizes)
    best = pack(loads, sizes, _split_heaviest(loads, spare, ranks_with_seats)).relieve(_BALANCED)
    if spare and best.peak > _WORTH_A_SEARCH:
        best = _search(loads, sizes, best, ranks_with_seats)
    if spare and best.peak > _BALANCED:
        # Two replicas on one rank waste a seat, but let ranks take unequal parts of an expert.
        plain = pack(loads, sizes, _split_heaviest(loads, spare, spare + 1), colocate=True)
        if plain.peak < best.peak or best.peak > _WORTH_A_SEARCH:
            starts = Seating(loads, sizes, best.experts), plain
            candidates = [each.relieve(_BALANCED, colocate=True) for each in starts]
            best = min(best, *candidates, key=lambda each: round(each.peak, 9))
    return best


def _split_heaviest(loads: Floats, spare: int, most: int) -> Integers:
    """Each spare seat goes to the expert whose replicas are heaviest, up to `most` replicas."""
    replicas = np.ones(len(loads), np.int64)
    heaviest = [(-load, expert) for expert, load in enumerate(loads.tolist()) if load > 0 and most > 1]
    heapq.heapify(heaviest)
    for _ in range(min(spare, len(heaviest) * (most - 1))):
        _, expert = heapq.heappop(heaviest)
        replicas[expert] += 1
        if replicas[expert] < most:
            heapq.heappush(heaviest, (-float(loads[expert] / replicas[expert]), expert))
    return replicas


def _search(loads: Floats, sizes: Sequence[int], best: Seating, most: int) -> Seating:
    """The lightest replicas may not pack best: 33 equal ones on 32 ranks are far worse than 32."""
    trials = min(_MAX_TRIALS, _SEARCH_SEATS // sum(sizes))
    tried = {best.replicas.tobytes()}
    while True:
        for replicas in _alternatives(loads, best, most):
            if replicas.tobytes() in tried:
                continue
            if len(tried) > trials or best.peak <= _WORTH_A_SEARCH:
                return best
            tried.add(replicas.tobytes())
            trial = pack(loads, sizes, replicas)
            # Swaps take most of the time, and seldom make up for a start that is far behind.
            if trial.peak < 1.05 * best.peak and _cost(trial.relieve(_BALANCED)) < _cost(best):
                best = trial
                break
        else:
            return best


def _cost(seating: Seating) -> tuple[float, float]:
    """Where several ranks are busiest, relief for one of them is progress too."""
    return round(seating.peak, 9), round(float((seating.rank_loads**2).sum()), 9)


def _split_further(loads: Floats, coarse: Integers, order: Integers, spare: int, step: int, most: int) -> Integers:
    """Experts in `order` take `step` more replicas each, while there are seats."""
    wanted = np.minimum(step, most - coarse[order]) * (loads[order] > 0)
    left = spare + len(loads) - coarse.sum()
    fine = coarse.copy()
    fine[order] += np.diff(np.minimum(wanted.cumsum(), left), prepend=0)
    return fine


def _alternatives(loads: Floats, seating: Seating, most: int) -> Iterator[Integers]:
    replicas = seating.replicas
    spare = len(seating.experts) - len(loads)

    # Some seats go to the heaviest as usual. The rest cut a few experts into small replicas, which fill the gaps.
    counts = np.unique(np.linspace(0, spare, 33).astype(int)).tolist()
    coarses = [_split_heaviest(loads, usual, most) for usual in counts]
    heaviest = np.array([(loads / each).max() for each in coarses])
    # The likeliest starts are no split at all, and those that have just split the last of some equal experts.
    order = (-loads).argsort(kind="stable")
    for start in [*(1 + (heaviest[1:] / heaviest[:-1]).argsort(kind="stable")[:2]), 0]:
        for step in range(1, _CHOICES + 1):
            for seats in (spare, spare - (spare - counts[start]) % step):
                yield _split_further(loads, coarses[start], order, seats, step, most)
    for coarse in coarses[::-1]:
        yield coarse
        for order in (-coarse, loads / coarse + (coarse == 1) * loads.sum()):
            yield _split_further(loads, coarse, order.argsort(kind="stable"), spare, most, most)

    # One seat passes from an expert to another.
    shares = loads / replicas
    busiest = seating.experts[(seating.owners == seating.rank_loads.argmax()) & (seating.shares > 0)]
    recipients = [*busiest[(-shares[busiest]).argsort(kind="stable")][:2], *(-shares).argsort(kind="stable")[:_CHOICES]]
    split = np.flatnonzero(replicas > 1)
    donors = split[(loads[split] / (replicas[split] - 1)).argsort(kind="stable")][:_CHOICES].tolist()
    for donor in [None] * int(replicas.sum() < len(seating.experts)) + donors:
        for recipient in [*(each for each in recipients if replicas[each] < most and loads[each]), None]:
            changed = replicas.copy()
            if donor is not None:
                changed[donor] -= 1
            if recipient is not None:
                changed[recipient] += 1
            yield changed
