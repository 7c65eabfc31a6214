"""One process a rank, none of which outlives the launcher."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import TextIO

from ferry.errors import InvalidValue
from ferry.launch.supervisor import Job, supervise


def run_ranks(
    ranks: int,
    command: Sequence[str],
    *,
    mps: bool = True,
    keep_going: bool = False,
    stdout: TextIO | None = None,
    nodes: int = 1,
) -> int:
    """Runs `command` once for each rank. Returns 0, or the exit code of the first rank to fail.

    With several `nodes`, this host stands in for them all, and its ranks are dealt to them in consecutive blocks.
    """
    if nodes > ranks:
        raise InvalidValue(f"--nodes is {nodes}, and there are only {ranks} ranks; lower it, or raise --ranks")
    with reserved_port() as port:
        shared = job_variables(ranks, port)
        processes = {}
        for rank in range(ranks):
            node = {"FERRY_NODE": str(rank * nodes // ranks)} if nodes > 1 else {}
            processes[f"rank {rank}"] = shared | node | dict.fromkeys(("FERRY_RANK", "RANK", "LOCAL_RANK"), str(rank))
        return supervise(Job(list(command), processes, mps, keep_going), stdout)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel gives to no other socket, but on which a server that sets SO_REUSEADDR can listen.

    It is held on every address, since PyTorch's store listens on all.
    """
    has_both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if has_both else socket.AF_INET) as holder:
        if has_both:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def job_variables(ranks: int, port: int) -> dict[str, str]:
    """Ferry's own variables, and those with which `torch.distributed` starts too."""
    defaults = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)), "GLOO_SOCKET_IFNAME": "lo"}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **dict.fromkeys(("FERRY_WORLD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "FERRY_JOB": secrets.token_hex(16),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
