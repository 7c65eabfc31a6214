"""How an exchange's ranks are spread over nodes."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from ferry import _native


@dataclass(frozen=True)
class Network:
    """Which ranks share a node, and how this rank reaches the others.

    Attributes:
        nodes: For each rank, the number of its node, or -1 if it is masked. A node's ranks map one another's memory.
        why_apart: Why there are several nodes; empty if there is one.
        nic: What this rank sends through, as UCX names it; empty on one node.
        bytes_sent: The bytes that this rank has sent to other nodes since the last mask, admission or wake.
        is_rdma: Whether `nic` is an RDMA port, and not an interface for TCP.
        uses_gpudirect: Whether UCX moves rows between the GPUs' own memory.
        why_staged: Why a GPU's rows to other nodes pass through host memory instead.
        nic_gbps: The rate of `nic` in Gb/s, if that is an RDMA port that shows one.
    """

    nodes: list[int]
    why_apart: str
    nic: str
    bytes_sent: int
    is_rdma: bool = False
    uses_gpudirect: bool = False
    why_staged: str = ""
    nic_gbps: int = 0


def describe_network(network: Network) -> list[str]:
    """A line, unless there is only one node."""
    sizes = [str(network.nodes.count(node)) for node in range(max(network.nodes) + 1)]
    if len(sizes) == 1:
        return []
    how = "RDMA" if network.is_rdma else "TCP"
    line = f"The ranks are on {len(sizes)} nodes ({' + '.join(sizes)}). Rank 0 uses {how} on {network.nic}."
    if network.why_staged:
        return [f"{line} Rows pass through host memory, because {network.why_staged}."]
    return [f"{line} Rows go by GPUDirect." if network.uses_gpudirect else line]


def offer_own_ucx() -> None:
    """Conda's has verbs, and the wheel only TCP. Neither is loaded until it is needed."""
    wheel = importlib.util.find_spec("libucx")
    folders = [sys.prefix, *((wheel and wheel.submodule_search_locations) or [])]
    _native.set_spare_ucx(":".join(str(Path(folder, "lib", "libucp.so.0")) for folder in folders))
