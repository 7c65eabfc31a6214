"""Faults that a rank brings on itself, timed on the clock that all processes share."""

import contextlib
import ctypes
import itertools
import os
import signal
import struct
import time
from pathlib import Path

import pytest

import ferry

_libc = ctypes.CDLL(None)
_ABSOLUTE_TIME = 1
_SET_PTRACER = 0x59616D61
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_WAIT_FOR_THREADS = 0x40000000

# A timeout, in seconds, beyond every guard against hangs. A test that sets it passes only if nothing waits it out.
FOREVER = 3600


def die(note):
    note.touch()
    os.kill(os.getpid(), signal.SIGKILL)


def die_leaving_a_child(note):
    """The child stays until the survivor's `beside_the_child(note)` has ended."""
    if os.fork() == 0:  # as a data loader's worker, with copies of all descriptors
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(300)  # in case the survivor never gets there
        while not note.with_name("release").exists():
            time.sleep(0.01)
        os._exit(0)
    die(note)


@contextlib.contextmanager
def beside_the_child(note):
    try:
        yield
    finally:
        note.with_name("release").touch()


def with_fault_after(rounds, fault, group):
    """`group`, but `fault` is called once it has made so many all-gathers."""
    made = itertools.count()

    def all_gather(blob):
        if next(made) == rounds:
            fault()
        return group.all_gather(blob)

    return ferry.Group(group.rank, group.size, all_gather)


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_running(pid):
    try:
        return process_state(pid) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextlib.contextmanager
def loses(rank, note):
    """The block must raise `PeerLost` for `rank` after that rank's `die(note)`. An unseen death gives `PeerTimeout`."""
    with pytest.raises(ferry.PeerLost, match=f"lost rank {rank} ") as caught:
        yield
    assert note.exists(), "the error came before the death"
    assert caught.value.ranks == [rank]


@contextlib.contextmanager
def blames(kind, ranks, words=None):
    with pytest.raises(kind, match=words) as caught:
        yield caught
    assert caught.value.ranks == list(ranks), caught.value


@contextlib.contextmanager
def fails_by_check(ep, kind, words=None):
    """The block's call must fail. One that a GPU has only queued tells `check`."""
    with pytest.raises(kind, match=words) as caught:  # noqa: PT012
        yield caught
        ep.check()


@contextlib.contextmanager
def signal_at(moment, number, repeats=False):
    """The kernel sends the signal, so it can strike at any instruction, and can wake a stopped process."""
    timer, event = ctypes.c_void_p(), struct.pack("Pii48x", 0, number, 0)
    assert _libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    times = struct.pack("4l", 0, 10**8 if repeats else 0, *divmod(int(moment * 1e9), 10**9))
    assert _libc.timer_settime(timer, _ABSOLUTE_TIME, times, None) == 0
    try:
        yield
    finally:
        _libc.timer_delete(timer)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """The block must end with the interrupt."""
    with (
        handling(signal.SIGINT, signal.default_int_handler),  # a background job starts with it ignored
        signal_at(time.monotonic() + seconds, signal.SIGINT),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def offer_watchdogs():
    """The ids of this process's watchdog threads, which another rank may then pass to `threads_stopped`."""
    _libc.prctl(_SET_PTRACER, ctypes.c_long(-1))  # fails only where no permission is needed
    names = Path("/proc/self/task").glob("*/comm")
    return [int(name.parent.name) for name in names if name.read_text() == "ferry-watchdog\n"]


@contextlib.contextmanager
def threads_stopped(threads):
    """Holds up some threads of another process, as a busy machine may. A signal would stop all of them."""
    assert threads
    with contextlib.ExitStack() as stack:
        for thread in threads:
            assert _libc.ptrace(_PTRACE_SEIZE, thread, None, None) == 0
            stack.callback(_libc.ptrace, _PTRACE_DETACH, thread, None, None)
            assert _libc.ptrace(_PTRACE_INTERRUPT, thread, None, None) == 0
            os.waitpid(thread, _WAIT_FOR_THREADS)
        yield


@contextlib.contextmanager
def stderr_into(path, descriptor=2):
    kept = os.dup(descriptor)
    with open(path, "w") as file:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(kept, descriptor)
        os.close(kept)
