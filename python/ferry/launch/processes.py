"""One process a rank, none of which outlives the launcher."""

import contextlib
import ctypes
import errno
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TextIO

from ferry.errors import InvalidValue, ResourceError
from ferry.launch.mps import share_gpus
from ferry.launch.orphans import end_orphans

# Time for the others to report a failure in their own words, and then to obey SIGTERM.
_GRACE_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1

Process = subprocess.Popen[bytes]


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
    with contextlib.ExitStack() as stack:
        stack.enter_context(_exit_on(signal.SIGTERM))
        stack.enter_context(_exit_on(signal.SIGHUP))
        shared = job_variables(ranks, stack.enter_context(reserved_port()))
        shared |= stack.enter_context(share_gpus(ranks)) if mps else {}
        stack.enter_context(end_orphans(_GRACE_SECONDS))
        processes: list[Process] = []
        stack.callback(_end, processes)
        try:
            for rank in range(ranks):
                node = {"FERRY_NODE": str(rank * nodes // ranks)} if nodes > 1 else {}
                processes.append(_start(rank, command, shared | node, stdout))
            return _watch(processes, keep_going)
        except KeyboardInterrupt:
            _wait_for_all(processes)  # a terminal has interrupted them too, and they may have something to save
            raise


def _start(rank: int, command: Sequence[str], shared: dict[str, str], stdout: TextIO | None) -> Process:
    prctl = ctypes.CDLL(None).prctl
    try:
        return subprocess.Popen(
            command,
            env=os.environ | shared | dict.fromkeys(("FERRY_RANK", "RANK", "LOCAL_RANK"), str(rank)),
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=stdout,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        cure = "; begin a script with a #! line" if error.errno == errno.ENOEXEC else ""
        raise ResourceError(f"cannot start {command[0]} as rank {rank}: {error.strerror}{cure}") from error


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


def _watch(processes: list[Process], keep_going: bool) -> int:
    failed: dict[int, int] = {}
    while True:
        codes = [process.poll() for process in processes]
        # A rank that was killed is more likely the cause than one that then raised.
        failures = sorted((code > 0, rank, code) for rank, code in enumerate(codes) if code and rank not in failed)
        if failures:
            _, rank, code = failures[0]
            failed[rank] = code if code > 0 else 128 - code
            if not keep_going:
                _wait_for_all(processes)
            ending = (
                f"exited with code {code}" if code > 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
            )
            print(f"ferry: rank {rank} {ending}", file=sys.stderr)
            if not keep_going:
                return failed[rank]
        elif None not in codes:
            return next(iter(failed.values()), 0)
        time.sleep(0.02)


def _wait_for_all(processes: list[Process]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def _end(processes: list[Process]) -> None:
    for process in processes:
        process.terminate()
    _wait_for_all(processes)
    for process in processes:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _exit_on(ending: signal.Signals) -> Iterator[None]:
    """Turns the signal into an exception, so that the ranks and the MPS daemon are ended first."""
    previous = signal.getsignal(ending)
    if previous != signal.SIG_IGN:  # as under nohup
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(ending, previous)
