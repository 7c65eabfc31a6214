"""A rank's death, timed on the clock that all processes share."""

import contextlib
import os
import signal
import time

import pytest

import ferry


def die(note):
    note.write_text(repr(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def soon_lost(rank, note):
    """The block must raise `PeerLost` for `rank`, after that rank's `die(note)` and within 2 s of it."""
    with pytest.raises(ferry.PeerLost, match=f"lost rank {rank} ") as caught:
        yield
    assert 0 < time.monotonic() - float(note.read_text()) < 2
    assert caught.value.ranks == [rank]
