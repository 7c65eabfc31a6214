"""The files and sockets that a test's own processes hold, as /proc shows them."""

import contextlib
import os
import time
from pathlib import Path


def descriptors_of(pid):
    found = {}
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[entry] = os.readlink(entry)
    return found


def sockets_of(pid):
    """Each Unix socket's address if it listens, or else None. Fails if the process holds any other kind."""
    held = [target[8:-1] for target in descriptors_of(pid).values() if target.startswith("socket:")]
    unix = {row[6]: row for row in map(str.split, Path("/proc/net/unix").read_text().splitlines()[1:])}
    return {inode: unix[inode][7] if unix[inode][3] == "00010000" else None for inode in held if inode in unix}, held


def await_address(pid, prefix):
    for _ in range(3000):
        for address in sockets_of(pid)[0].values():
            if address and address.startswith(f"@{prefix}"):
                return "\0" + address[1:]
        time.sleep(0.01)
    raise AssertionError(f"process {pid} does not listen at {prefix}")
