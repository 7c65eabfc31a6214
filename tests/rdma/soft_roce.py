"""The guest's RDMA devices, which `init` makes."""

import contextlib
import os
import subprocess
from pathlib import Path

from support.faults import FOREVER
from support.ranks import USUAL_SPREAD, Pool

PORT, UNCONNECTED_PORT = "rxe0:1", "rxe1:1"
COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
MOST_BYTES_IN_A_PACKET = 4096


def _without_a_named_nic(me, function, *arguments):
    del os.environ["FERRY_NIC"]  # a pool names the loopback interface
    return function(me, *arguments)


class TwoNodes(Pool):
    """Ranks that choose their own NICs. They are forked, because imports take long in the guest."""

    def __init__(self):
        super().__init__("cpu", {"FERRY_TIMEOUT": str(FOREVER)}, "fork", USUAL_SPREAD)

    def run(self, size, function, *arguments, **options):
        return super().run(size, _without_a_named_nic, function, *arguments, **options)


@contextlib.contextmanager
def unconnected_port_up():
    subprocess.run(["ip", "link", "set", "eth1", "up"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", "eth1", "down"], check=True)


def _packets_received():
    return int((COUNTERS / "rcvd_pkts").read_text())


def _tcp_bytes():
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


@contextlib.contextmanager
def sends_by_verbs(least_bytes):
    """The block must move so many bytes through `PORT`, and fewer by TCP, which carries the heartbeats."""
    packets, tcp_bytes = _packets_received(), _tcp_bytes()
    yield
    packets, tcp_bytes = _packets_received() - packets, _tcp_bytes() - tcp_bytes
    assert tcp_bytes < least_bytes <= packets * MOST_BYTES_IN_A_PACKET, f"{packets} packets; {tcp_bytes} bytes by TCP"
