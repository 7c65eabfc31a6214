"""Hundreds of seeded faults, and a thousand exchanges in a row."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import ferry
from support.faults import blames, signal_at
from support.ranks import SPREADS, Pool
from support.serving import STYLES, Batch, serving_exchange, warm_up

pytestmark = pytest.mark.large

TIMEOUT = 1  # seconds, for the faults that outlast it

MISTAKES = {
    "another call": lambda ep, x, ids: ep.barrier(),
    "another width": lambda ep, x, ids: ep.dispatch(x[:5, :9], ids[:5]),
    "another top-k": lambda ep, x, ids: ep.dispatch(x[:5], ids[:5, :1], layout="padded"),
    "an id out of range": lambda ep, x, ids: ep.dispatch(x[:5], ids[:5] + 99, layout="padded"),
    "a wrong dtype": lambda ep, x, ids: ep.dispatch(ids, ids),
    "a missing argument": lambda ep, x, ids: ep.combine(x),
}


@dataclass(frozen=True)
class Fault:
    seed: int
    kind: str
    size: int
    victim: int
    styles: list
    onset: float  # seconds after the job starts
    auto_mask: bool

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        (kind,) = rng.choices(list(TRIALS), [12, 7, 1, 7, 1, 12])
        size = rng.randint(3 if kind == "mismatch" else 2, 4)  # of two ranks, neither is the odd one
        styles = rng.sample(list(STYLES), 2)
        return cls(seed, kind, size, rng.randrange(size), styles, rng.uniform(0.001, 0.012), rng.random() < 0.5)


class Trial:
    def __init__(self, me, ep, fault):
        self.me, self.ep, self.fault = me, ep, fault
        self.batches = [Batch(me, ep, style, fault.seed) for style in fault.styles]
        self.serve()
        self.pids, clocks = zip(*me.share((os.getpid(), time.monotonic())), strict=True)
        self.onset = max(clocks) + fault.onset
        self.is_victim = me.rank == fault.victim

    def serve(self, masked=()):
        for batch in self.batches:
            batch.run(masked)

    def serve_until(self, kind, blamed):
        with blames(kind, [blamed]):
            for batch in itertools.cycle(self.batches):
                batch.queue()
                batch.verify_unless_poisoned()
        batch.verify_unless_poisoned()

    def carry_on(self):
        if not self.fault.auto_mask:
            self.ep.mask([self.fault.victim])
        assert self.ep.masked == [self.fault.victim]

    def on_victim(self, moment, number, repeats=False):
        return signal_at(moment, number, repeats) if self.is_victim else contextlib.nullcontext()

    def kill(self):
        with self.on_victim(self.onset, signal.SIGKILL):
            self.serve_until(ferry.PeerLost, self.fault.victim)
        assert time.monotonic() > self.onset, "the error came before the death"
        self.carry_on()
        self.serve([self.fault.victim])

    def short_stop(self):
        stop = max(self.onset, time.monotonic() + 0.001)
        with self.on_victim(stop + 0.05, signal.SIGCONT, repeats=True), self.on_victim(stop, signal.SIGSTOP):
            while not all(self.me.share(time.monotonic() > stop + 0.05)):
                self.serve()
                self.serve()

    def long_stop(self):
        with self.on_victim(self.onset, signal.SIGSTOP):
            self.serve_until(ferry.PeerLost if self.is_victim else ferry.PeerTimeout, self.fault.victim)
        if not self.is_victim:
            self.carry_on()
            os.kill(self.pids[self.fault.victim], signal.SIGCONT)  # it takes up its call beside these
            for _ in range(3):
                self.serve([self.fault.victim])

    def short_delay(self):
        rng = random.Random(self.fault.seed)
        for batch in self.batches:
            for step in (batch.dispatch, batch.compute, lambda: batch.send_back()()):  # noqa: B023
                if rng.randrange(2) and self.is_victim:
                    self.me.delay(self.fault.onset)
                step()
        self.ep.check()
        for batch in self.batches:
            batch.verify()

    def long_delay(self):
        if not self.is_victim:
            self.serve_until(ferry.PeerTimeout, self.fault.victim)
            self.carry_on()
        self.me.barrier()
        if self.is_victim:
            self.serve_until(ferry.PeerLost, self.fault.victim)
        else:
            self.serve([self.fault.victim])

    def mismatch(self):
        mistake = random.Random(self.fault.seed).choice(list(MISTAKES.values()))
        batch = self.batches[0]
        with blames(ferry.Error if self.is_victim else ferry.Mismatch, [self.fault.victim]):
            mistake(self.ep, *batch.inputs[:2]) if self.is_victim else batch.queue()
            self.ep.check()
        self.serve()


TRIALS = ("kill", "short_stop", "long_stop", "short_delay", "long_delay", "mismatch")


def suffer(me, fault):
    options = {"timeout": TIMEOUT} if fault.kind.startswith("long") else {}
    if options:
        warm_up(me)
    with serving_exchange(me, auto_mask=fault.auto_mask, **options) as ep:
        getattr(Trial(me, ep, fault), fault.kind)()
    return True


@pytest.mark.parametrize("hundred", range(5))
def test_random_faults_end_in_the_right_result_or_name_the_right_rank(lone_ranks, hundred):
    # Without MPS, ranks on one GPU take turns at milliseconds a step, and a new process takes seconds.
    count = lone_ranks.scaled(100) if lone_ranks.backend == "cpu" else 6
    first = 100 * hundred + (count * list(SPREADS).index(lone_ranks.spread) if lone_ranks.spread else 0)
    faults = [Fault.drawn(first + seed) for seed in range(count)]
    for fault in faults:
        dead = {fault.victim} if fault.kind == "kill" else set()
        try:
            lived = lone_ranks.run(fault.size, suffer, fault, may_die=dead, seconds=60)
        except AssertionError as error:
            raise AssertionError(f"{fault}\n{error}") from None
        assert lived == [None if rank in dead else True for rank in range(fault.size)], fault


def test_the_seeds_draw_every_kind_of_fault():
    drawn = Counter(Fault.drawn(seed).kind for seed in range(500))
    assert all(drawn[kind] >= 5 for kind in TRIALS), drawn


class HeapUse(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def held():
    """What can be counted exactly, then bytes of heap, and then Python's objects."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapUse
    heap = mallinfo2()
    counted = {
        "windows": Path("/proc/self/maps").read_text().count("memfd:ferry"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "files": [*os.listdir(), *(name for name in os.listdir("/dev/shm") if "ferry" in name.lower())],
    }
    return counted, heap.mapped + heap.allocated, sys.getallocatedblocks()


def cycle(me, rng, number, arena_bytes):
    def skew():
        time.sleep(rng.choice([0, 0, rng.uniform(0, 0.004)]))

    skew()
    ep = serving_exchange(me, arena_bytes=arena_bytes)
    batch = Batch(me, ep, list(STYLES)[number % len(STYLES)], number)
    skew()
    batch.queue()
    skew()
    if rng.randrange(2):  # otherwise it is collected
        ep.close()
    batch.verify()


def many_cycles(me, folder, count):
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    rng = random.Random(me.rank)
    arena_bytes = 2 << 20
    if me.on_gpu:  # so that leaked windows would fill the card several times over
        import torch

        arena_bytes = torch.cuda.mem_get_info()[1] // 500
    for number in range(50):
        cycle(me, rng, number, arena_bytes)
    counted, heap, objects = held()
    for number in range(count):
        cycle(me, rng, number, arena_bytes)
    counted_after, heap_after, objects_after = held()
    assert counted_after == counted
    assert (counted["windows"], counted["files"]) == (0, [])
    return heap_after - heap, objects_after - objects


@pytest.mark.one_spread
def test_a_thousand_cycles_leak_nothing(ranks, mps_variables, tmp_path):
    with contextlib.closing(Pool(ranks.backend, mps_variables, spread=ranks.spread)) as pool:
        growth = pool.run(2 if ranks.backend == "cuda" else 3, many_cycles, tmp_path, ranks.scaled(1000), seconds=500)
    heap_bytes, objects = np.max(growth, axis=0)
    print(f"1000 cycles added {heap_bytes} bytes of heap and {objects} objects")
    # A leak in each cycle would be 1000 objects, or 32 bytes or more a cycle. CUDA's own tables grow a little.
    assert objects < 500
    assert heap_bytes < (16_000 if ranks.backend == "cpu" else 30_000)
