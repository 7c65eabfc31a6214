"""Ends the processes that ranks started and left behind."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def end_orphans(is_overdue: Callable[[float], bool]) -> Iterator[None]:
    """Makes this process the parent of the orphans among its descendants, and ends those on the way out.

    They get SIGTERM, and SIGKILL once `is_overdue` for the seconds that have passed.
    A process group for each rank would do as much, but would cut the ranks off from the terminal's Ctrl-C and Ctrl-Z.
    """
    prctl = ctypes.CDLL(None).prctl
    earlier = _children()
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        start = time.monotonic()
        asked: set[int] = set()
        while orphans := _children() - earlier:
            overdue = is_overdue(time.monotonic() - start)
            for pid in orphans:
                try:
                    if overdue or pid not in asked:
                        os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
                    os.waitpid(pid, os.WNOHANG)
                except (PermissionError, ProcessLookupError, ChildProcessError):
                    earlier.add(pid)
            asked |= orphans
            time.sleep(0.01)
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _children() -> set[int]:
    children = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            # The command's name, in brackets, is followed by the state and the parent.
            if int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(pid))
    return children
