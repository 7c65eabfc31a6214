"""Starts 16 ranks on 2 nodes again and again: python -m support.starting_job TIMES.

Each rank shares its NIC between two exchanges, and ends them in its own way.
"""

import os
import random
import sys

import numpy as np

import ferry

RANKS = 16


def be_a_rank(rank, start):
    place = {"FERRY_RANK": rank, "FERRY_WORLD_SIZE": RANKS, "FERRY_NODE": rank // 8}
    os.environ.update({name: str(value) for name, value in place.items()}, FERRY_NIC="lo")
    os.environ["FERRY_JOB"] = f"{os.getppid()} {start}"
    group = ferry.Group.from_env()
    exchanges = [ferry.Exchange(group, RANKS, 8, 2, max_tokens=2, ring_bytes=16384 * RANKS) for _ in range(2)]
    x, ids = np.full((2, 8), rank, np.float32), np.array([[rank, 15 - rank], [0, 8]])
    for ep, layout in zip(exchanges, ["expert", "padded"], strict=True):
        got = ep.dispatch(x, ids, layout=layout)
        assert (ep.combine(got.rows, got.route) == 2 * x).all()
    rng = random.Random(RANKS * start + rank)
    for ep in rng.sample(exchanges, rng.randrange(3)):
        ep.close()
    return exchanges


for start in range(int(sys.argv[1])):
    children = []
    for rank in range(RANKS):
        children.append(os.fork())
        if children[-1] == 0:
            left_open = be_a_rank(rank, start)
            sys.exit()
    print(*{os.waitpid(child, 0)[1] for child in children}, flush=True)
