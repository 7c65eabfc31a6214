"""How an exchange's ranks are spread over nodes."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from ferry import _native


@dataclass(frozen=True)
class Network:
    """One rank's view. It starts anew when a rank is masked or admitted."""

    nodes: list[int]
    """For each rank, the number of its node, or -1 if it is masked. A node's ranks map one another's memory."""
    why_apart: str
    """Why there are several nodes; empty if there is one."""
    nic: str
    """What this rank sends through, as UCX names it; empty on one node."""
    bytes_sent: int
    """By this rank to other nodes: rows, routing and signals."""
    is_rdma: bool = False
    """Whether `nic` is an RDMA port, and not an interface for TCP."""


def describe_network(network: Network) -> list[str]:
    """A sentence, unless there is only one node."""
    sizes = [str(network.nodes.count(node)) for node in range(max(network.nodes) + 1)]
    if len(sizes) == 1:
        return []
    how = "RDMA" if network.is_rdma else "TCP"
    return [f"The ranks are on {len(sizes)} nodes ({' + '.join(sizes)}). Rank 0 uses {how} on {network.nic}."]


def offer_ucx_wheel() -> None:
    """UCX's own wheel serves where the system has no UCX. Nothing is loaded until a group spans nodes."""
    spec = importlib.util.find_spec("libucx")
    for folder in (spec and spec.submodule_search_locations) or []:
        for library in Path(folder, "lib").glob("libucp.so*"):
            _native.set_spare_ucx(str(library))
