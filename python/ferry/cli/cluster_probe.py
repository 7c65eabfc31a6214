"""What the ranks of `ferry doctor --join` learn about themselves and measure between each pair."""

import contextlib
import json
import os
import resource
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ferry
from ferry._hardware import Cpu
from ferry._runtime.arrays import Array

_ROW_BYTES = 16384
_MOST_BANK_BYTES = 512 * 10**6  # a bank has room for a batch from every rank
_TRIES = 3
_PINGS = 15


@dataclass
class RankFacts:
    rank: int
    host: str
    node: int
    cores: list[int]
    locked_bytes: int | None
    """The most that it may lock; None for no limit."""
    nic: str
    is_rdma: bool
    nic_gbps: int
    """0 if the port does not say."""
    uses_gpudirect: bool
    why_staged: str


@dataclass
class PathFacts:
    source: int
    target: int
    is_correct: bool
    gb_per_s: float
    round_trip_us: float | None
    """None within a node."""


def probe_cluster(group: ferry.Group, hardware: Cpu, megabytes: int) -> tuple[list[RankFacts], list[PathFacts]]:
    """The same on every rank."""
    tokens = min(10**6 * megabytes, _MOST_BANK_BYTES // group.size) // _ROW_BYTES
    x = hardware.put(np.full((tokens, _ROW_BYTES // 4), group.rank, np.float32))
    with ferry.Exchange(group, group.size, x.shape[1], 1, max_tokens=tokens, device=hardware.device) as ep:
        ranks = [RankFacts(**each) for each in _gather(group, asdict(_facts_of(group.rank, ep.network)))]
        timer = _PairTimer(group, ep, hardware, x)
        # Over all the turns each rank meets every other once, and sits one turn out.
        own = [path for turn in range(group.size) for path in timer.meet((turn - group.rank) % group.size)]
    paths = [PathFacts(**path) for each in _gather(group, [asdict(path) for path in own]) for path in each]
    return ranks, sorted(paths, key=lambda path: (path.source, path.target))


def _gather(group: ferry.Group, value: object) -> list[Any]:
    return [json.loads(blob) for blob in group.all_gather(json.dumps(value).encode())]


def _facts_of(rank: int, network: ferry.Network) -> RankFacts:
    gbps = network.nic_gbps
    with contextlib.suppress(OSError):  # only an interface has this, and not a virtual one
        gbps = max(0, int(Path("/sys/class/net", network.nic, "speed").read_text()) // 1000)
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return RankFacts(
        rank,
        socket.gethostname(),
        network.nodes[rank],
        sorted(os.sched_getaffinity(0)),
        None if locked == resource.RLIM_INFINITY else locked,
        network.nic,
        network.is_rdma,
        gbps,
        network.uses_gpudirect,
        network.why_staged,
    )


class _PairTimer:
    """Uses the padded layout, whose rows go straight from rank to rank. All ranks call it in step."""

    def __init__(self, group: ferry.Group, ep: ferry.Exchange, hardware: Cpu, x: Array) -> None:
        self._group, self._ep, self._hardware, self._x = group, ep, hardware, x
        self._out = hardware.xp.zeros_like(x[None])
        self._empty_call = self._seconds_sending_to(None)

    def meet(self, partner: int) -> Iterator[PathFacts]:
        """The path from `partner` to this rank. Only a receiver knows when the rows are there."""
        rank, nodes = self._group.rank, self._ep.network.nodes
        self._group.all_gather(b"")  # or the pings could queue behind the last turn's rows
        ping = None
        if nodes[partner] != nodes[rank]:
            ping = 1e6 * statistics.median(self._ep.ping(partner) for _ in range(_PINGS))
        for sender in sorted([rank, partner]):
            seconds = self._seconds_sending_to(partner if sender == rank != partner else None)
            if sender != rank:
                # In a large group the rows take little longer than the call's own signals.
                moving = max(seconds - self._empty_call, seconds / 4)
                is_correct = bool((self._out == partner).all())
                yield PathFacts(partner, rank, is_correct, self._x.nbytes / moving / 1e9, ping)

    def _seconds_sending_to(self, target: int | None) -> float:
        x = self._x[:0] if target is None else self._x
        ids, times = self._hardware.put(np.full((len(x), 1), target or 0)), []
        for _ in range(_TRIES):
            self._out[...] = -1
            self._ep.barrier()
            self._hardware.synchronize()
            start = time.perf_counter()
            self._ep.dispatch(x, ids, layout="padded", capacity=len(self._x), out=self._out)
            self._hardware.synchronize()
            times.append(time.perf_counter() - start)
        self._ep.check()
        return min(times)
