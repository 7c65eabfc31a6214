"""Seeded loads whose hottest expert has at least four times the mean."""

import numpy as np


def _hot_set(rng, experts):
    loads = rng.uniform(0.5, 1.5, experts)
    loads[: rng.integers(1, max(2, experts // 6))] *= rng.uniform(5, 30)
    return loads


def _one_hot(rng, experts):
    loads = rng.uniform(0.8, 1.2, experts)
    loads[0] = rng.uniform(4, experts)
    return loads


FAMILIES = {
    "zipf": lambda rng, experts: np.arange(1, experts + 1) ** -rng.uniform(0.4, 1.5),
    "log-normal": lambda rng, experts: rng.lognormal(0, rng.uniform(0.5, 1.5), experts),
    "gamma": lambda rng, experts: rng.gamma(rng.uniform(0.2, 2), size=experts),
    "pareto": lambda rng, experts: 1 + rng.pareto(rng.uniform(1, 3), experts),
    "hot set": _hot_set,
    "one hot": _one_hot,
}


def skewed_loads(family, seed, experts=256):
    rng = np.random.default_rng([list(FAMILIES).index(family), seed])
    while True:
        weights = rng.permutation(FAMILIES[family](rng, experts))
        loads = rng.multinomial(4096 * experts, weights / weights.sum())
        if loads.max() >= 4 * loads.mean():
            return loads
