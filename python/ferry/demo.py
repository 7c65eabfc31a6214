"""One rank of `ferry demo`: a Mixture-of-Experts layer over all ranks, checked against one process."""

import sys
from typing import Any

import numpy as np

import ferry
from ferry._hardware import Cpu, describe, hardware_for
from ferry._runtime.arrays import Array
from ferry.launch.failures import be_a_rank
from ferry.network import describe_network

EXPERTS, TOPK, HIDDEN, WIDTH = 32, 4, 512, 256

# Both sides work in float32, so only the order of their sums differs.
TOLERANCE = 1e-4


class Layer:
    """A softmax router and gated MLP experts, whose weights any process can make from the seed."""

    def __init__(self, hardware: Cpu) -> None:
        self._hardware = hardware
        self._xp: Any = hardware.xp

    def _weights(self, seed: list[int], rows: int, columns: int) -> Array:
        values = np.random.default_rng(seed).standard_normal((rows, columns), np.float32)
        return self._hardware.put(values * rows**-0.5)

    def route(self, x: Array) -> tuple[Array, Array]:
        scores = self._xp.exp(x @ self._weights([0], HIDDEN, EXPERTS))
        ids = (-scores).argsort(1)[:, :TOPK]
        chosen = scores[self._hardware.put(np.arange(len(x)))[:, None], ids]
        return ids, chosen / chosen.sum(1)[:, None]

    def expert(self, number: int, rows: Array) -> Array:
        gate = rows @ self._weights([1, number], HIDDEN, WIDTH)
        up = rows @ self._weights([2, number], HIDDEN, WIDTH)
        return (gate / (1 + self._xp.exp(-gate)) * up) @ self._weights([3, number], WIDTH, HIDDEN)

    def in_parallel(self, ep: ferry.Exchange, x: Array) -> tuple[Array, int]:
        """The layer's output, and the number of rows that this rank's experts got."""
        got = ep.dispatch(x, *self.route(x))
        groups = got.offsets.tolist()
        for local, number in enumerate(ep.local_experts):
            rows = got.rows[groups[local] : groups[local + 1]]
            rows[...] = self.expert(number, rows)
        return ep.combine(got.rows, got.route), len(got.rows)

    def alone(self, x: Array) -> Array:
        ids, weights = self.route(x)
        out = self._xp.zeros_like(x)
        for number in range(EXPERTS):
            tokens, slots = self._xp.where(ids == number)
            out[tokens] += weights[tokens, slots][:, None] * self.expert(number, x[tokens])
        return out


def main(device: str, tokens: int) -> int:
    group = ferry.Group.from_env()
    hardware = hardware_for(device, group.rank)
    layer = Layer(hardware)
    x = hardware.put(np.random.default_rng([4, group.rank]).standard_normal((tokens, HIDDEN), np.float32))
    with ferry.Exchange(group, EXPERTS, HIDDEN, TOPK, device=hardware.device) as ep:
        out, received = layer.in_parallel(ep, x)
        repeats = bool((layer.in_parallel(ep, x)[0] == out).all())
        experts, network = ep.local_experts, ep.network
    expected = layer.alone(x)
    error = float(abs(out - expected).max() / abs(expected).max())

    right = error < TOLERANCE and repeats
    owned = f"{experts[0]}-{experts[-1]}" if experts else "none"
    line = f"{group.rank:>4}  {owned:>7}  {received:>13}  {error:>13.1e}  {'same bits' if repeats else 'DIFFERS':>10}"
    reports = [blob.decode() for blob in group.all_gather(f"{right:d}{line}".encode())]
    all_right = all(report[0] == "1" for report in reports)
    if group.rank == 0:
        print(f"An MoE layer: top-{TOPK} of {EXPERTS} experts, hidden {HIDDEN}, {tokens} tokens a rank")
        print(f"{group.size} ranks on {describe(device, group.size)}", *describe_network(network), "", sep="\n")
        print("rank  experts  rows received  largest error  second run", *(report[1:] for report in reports), sep="\n")
        print("\nOK: every rank matches one process." if all_right else "\nFAILED: a rank differs from one process.")
    return 0 if all_right else 1


if __name__ == "__main__":
    be_a_rank(lambda: main(sys.argv[1], int(sys.argv[2])))
