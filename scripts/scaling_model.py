"""Prints the tables of docs/scaling.md: bytes, time and memory for groups of eight-rank nodes.

Real exchanges on this host's CPUs give the bytes that a call sends for each peer and for each row. Larger groups
count their rows from the same routing. Times are those bytes over the link's rate, and nothing else.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ferry
from ferry.launch import run_ranks

HIDDEN, TOPK, NODE_RANKS, NODES_A_TOKEN = 7168, 8, 8, 4
LINK_BYTES_A_MICROSECOND = 50e3
RING_BYTES, MIRROR_HEAD_BYTES, FIFO_BYTES = 8 << 20, 148 << 10, 27.8e6
MEASURED, MODELLED = (16, 32, 64), (128, 256, 1024, 2048)


@dataclass(frozen=True)
class Job:
    layout: Literal["rank", "padded"]
    tokens: int
    measured_tokens: int  # fewer, so that 64 ranks fit one host


JOBS = {"training": Job("rank", 4096, 128), "decoding": Job("padded", 128, 16)}


def experts_of(ranks: int) -> int:
    return max(256, ranks)


def routing(job: Job, ranks: int, rank: int, tokens: int) -> NDArray[np.int64]:
    """Uniform, but in training a token keeps to four nodes."""
    rng = np.random.default_rng(rank)
    scores = rng.random((tokens, ranks // NODE_RANKS, experts_of(ranks) * NODE_RANKS // ranks))
    if job.layout == "rank":
        scores -= ((-scores.max(2)).argsort(1).argsort(1) >= NODES_A_TOKEN)[..., None]
    return (-scores.reshape(tokens, experts_of(ranks))).argsort(1)[:, :TOPK]


def rows_across(job: Job, ranks: int, rank: int, tokens: int) -> NDArray[np.int64]:
    """In a dispatch and in a combine, for one rank's tokens."""
    owners = routing(job, ranks, rank, tokens) * ranks // experts_of(ranks)
    remote = owners // NODE_RANKS != rank // NODE_RANKS
    places = owners // NODE_RANKS if job.layout == "rank" else owners
    distinct = sum(len(set(chosen[is_remote])) for chosen, is_remote in zip(places, remote, strict=True))
    return np.array([distinct, distinct if job.layout == "rank" else remote.sum()])


def measure_as_a_rank(results: Path) -> None:
    group = ferry.Group.from_env()
    sent = {}
    with ferry.Exchange(group, experts_of(group.size), HIDDEN, TOPK, JOBS["decoding"].measured_tokens) as ep:
        for name, job in JOBS.items():
            for tokens in (0, job.measured_tokens):
                x, ids = np.ones((tokens, HIDDEN), ml_dtypes.bfloat16), routing(job, group.size, group.rank, tokens)
                capacity = 64 if job.layout == "padded" else None
                marks = [ep.network.bytes_sent]
                got = ep.dispatch(x, ids, layout=job.layout, cast="fp8", capacity=capacity)
                marks.append(ep.network.bytes_sent)
                ep.combine(np.zeros(got.rows.shape, x.dtype), got.route)
                sent[f"{name} {tokens}"] = np.diff([*marks, ep.network.bytes_sent]).tolist()
    everyone = [json.loads(blob) for blob in group.all_gather(json.dumps(sent).encode())]
    if group.rank == 0:
        results.write_text(json.dumps({key: np.sum([each[key] for each in everyone], 0).tolist() for key in sent}))


def tally_bytes(ranks: int) -> NDArray[np.int64]:
    return np.array([4 * (experts_of(ranks) + ranks), 0])


@dataclass(frozen=True)
class Costs:
    """Bytes in a dispatch and in a combine."""

    peer: NDArray[np.float64]  # its histogram aside
    row: NDArray[np.float64]

    def of_a_rank(self, job: Job, ranks: int) -> NDArray[np.float64]:
        rows = np.mean([rows_across(job, ranks, rank, job.tokens) for rank in range(NODE_RANKS)], 0)
        return np.asarray((ranks - NODE_RANKS) * (self.peer + tally_bytes(ranks)) + rows * self.row)


def measure(ranks: int) -> dict[str, Costs]:
    with tempfile.NamedTemporaryFile("r") as results:
        if code := run_ranks(ranks, [sys.executable, __file__, results.name], mps=False, nodes=ranks // NODE_RANKS):
            sys.exit(code)
        sent = {key: np.array(value) for key, value in json.load(results).items()}
    costs = {}
    for name, job in JOBS.items():
        empty, full = sent[f"{name} 0"], sent[f"{name} {job.measured_tokens}"]
        rows = sum(rows_across(job, ranks, rank, job.measured_tokens) for rank in range(ranks))
        costs[name] = Costs(empty / ranks / (ranks - NODE_RANKS) - tally_bytes(ranks), (full - empty) / rows)
    return costs


def memory(ranks: int, max_tokens: int) -> str:
    """The window, and what a GPU's rank holds in host memory: its staging window, forwarding buffers and FIFO."""
    metadata = 17_408 + 536 * max_tokens
    window = 2.03 * max_tokens * ranks * 4 * HIDDEN + RING_BYTES + ranks * (51_200 + 2 * metadata)
    window += 1024 * (max_tokens + 310)
    forwarding = (ranks // NODE_RANKS - 1) * (RING_BYTES + MIRROR_HEAD_BYTES)
    return f"{window / 1e6:,.0f} | {(window + forwarding + FIFO_BYTES + 2 * ranks * metadata) / 1e6:,.0f}"


def main() -> None:
    os.environ.setdefault("FERRY_NIC", "lo")
    costs = {ranks: measure(ranks) for ranks in MEASURED}
    costs |= dict.fromkeys(MODELLED, costs[MEASURED[-1]])
    for name, job in JOBS.items():
        print(f"\n{name}: ranks | dispatch MB, us | combine MB, us | bytes a row | window MB | host MB")
        for ranks, each in costs.items():
            sent = each[name].of_a_rank(job, ranks)
            cells = [f"{size / 1e6:.1f} | {size / LINK_BYTES_A_MICROSECOND:,.0f}" for size in sent]
            rows = "{:,.0f}, {:,.0f}".format(*each[name].row)
            print("", ranks, *cells, rows, memory(ranks, job.tokens * (job.layout == "padded")), "", sep=" | ")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure_as_a_rank(Path(sys.argv[1]))
    else:
        main()
