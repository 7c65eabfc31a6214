import importlib.util
from pathlib import Path

from support import containers

SYSTEM_UCX = "libucp.so.0"  # has verbs


def ucx_wheel():
    """The library in the wheel that Ferry depends on. It has TCP and CUDA support, and no verbs."""
    return str(Path(importlib.util.find_spec("libucx").origin).resolve().parent / "lib" / "libucp.so.0")


def make_up_rdma_ports(link_layers):
    """Gives this process a port of each link layer, which UCX cannot open, and one that is down."""
    containers.unshare(containers.MOUNTS)
    containers.mount("tmpfs", "/sys/class")
    Path("/sys/class/net").mkdir()
    Path("/sys/class/net/lo").symlink_to("/sys/devices/virtual/net/lo")
    for number, layer in enumerate([*link_layers, None]):
        port = Path(f"/sys/class/infiniband/fake{number}/ports/1")
        port.mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE" if layer else "1: DOWN")
        (port / "link_layer").write_text(layer or "InfiniBand")
