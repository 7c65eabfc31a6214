"""Kills a rank while the network is being connected: python -m support.killing_job TIMES [FIRST_SEED].

Even seeds aim at the creation of an exchange, and odd ones at an admission. Prints the healthy ranks' exit codes.
"""

import contextlib
import os
import random
import signal
import sys
import time
from multiprocessing import Pipe

import numpy as np

import ferry
from support.faults import signal_at, with_fault_after

RANKS = 4
ROUNDS_WITH_UCX = range(4, 8)


def open_exchange(group):
    return ferry.Exchange(group, RANKS, 8, 1, max_tokens=2, ring_bytes=16384 * RANKS, timeout=60)


def join_and_die(group, rng):
    with contextlib.ExitStack() as timers:

        def aim():
            timers.enter_context(signal_at(time.monotonic() + rng.uniform(0, 0.006), signal.SIGKILL))

        _kept_open = open_exchange(with_fault_after(rng.choice(ROUNDS_WITH_UCX), aim, group))
        aim()
        signal.pause()


def during_creation(rank, victim, rng, _pipes):
    group = ferry.Group.from_env()
    if rank == victim:
        join_and_die(group, rng)
    with contextlib.suppress(ferry.PeerLost, ferry.PeerRefused, ferry.ResourceError), open_exchange(group) as ep:
        ep.barrier()
        raise AssertionError("a barrier passed without the victim")


def during_admission(rank, victim, rng, pipes):
    has_died, alive = pipes
    ep = open_exchange(ferry.Group.from_env())
    ep.mask([victim])
    if rank == victim:
        ep.close()
        join_and_die(ferry.Group.from_ticket(ep.ticket, rank), rng)
    alive.close()
    x = np.array([[0] * 8], np.float32)
    while not x.any():  # until one of the ranks has seen the death, which the sum tells all
        with contextlib.suppress(ferry.PeerLost):
            ep.admit()
        ep.mask([victim])
        others = np.array([[peer] for peer in range(RANKS) if peer != victim])
        x = ep.dispatch(np.full((RANKS - 1, 8), has_died.poll(), np.float32), others).rows
    ep.close()


def trial(seed):
    rng, pipes = random.Random(seed), Pipe(duplex=False)
    victim, children = rng.randrange(1, RANKS), []
    for rank in range(RANKS):
        children.append(os.fork())
        if children[-1] == 0:
            place = {"FERRY_RANK": rank, "FERRY_WORLD_SIZE": RANKS, "FERRY_NODE": rank, "FERRY_NIC": "lo"}
            os.environ.update({name: str(value) for name, value in place.items()}, FERRY_JOB=f"{os.getppid()} {seed}")
            signal.alarm(120)
            (during_creation, during_admission)[seed % 2](rank, victim, rng, pipes)
            sys.exit()
    for pipe in pipes:
        pipe.close()
    endings = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert endings.pop(victim) == -signal.SIGKILL, seed
    return endings


first = int(sys.argv[2]) if sys.argv[2:] else 0
for seed in range(first, first + int(sys.argv[1])):
    print("seed", seed, "ended", *trial(seed), flush=True)
