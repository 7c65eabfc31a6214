import importlib.util
from pathlib import Path


def ucx_wheel():
    """The library in the wheel that Ferry depends on. It has TCP and CUDA support, and no verbs."""
    return str(Path(importlib.util.find_spec("libucx").origin).resolve().parent / "lib" / "libucp.so.0")
