"""What the baselines load: PyTorch's process group, and a `deep_ep` package from any folder."""

import atexit
import functools
import importlib.machinery
import sys
from typing import Any

import torch.distributed as dist

from ferry.errors import InvalidValue


def _end_torch_world() -> None:
    """A thread of gloo's that outlives the interpreter aborts the process."""
    torch_world.cache_clear()
    dist.destroy_process_group()


@functools.cache
def torch_world() -> Any:
    dist.init_process_group("gloo")
    atexit.register(_end_torch_world)
    return dist.group.WORLD


def import_deep_ep(folder: str, buffer_class: str = "Buffer") -> Any:
    if "deep_ep" not in sys.modules:
        sys.path.insert(0, folder)
        # An editable install's own finder would otherwise answer first, with Ferry's package.
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
    deep_ep = importlib.import_module("deep_ep")
    if not hasattr(deep_ep, buffer_class):
        raise InvalidValue(
            f"the deep_ep in {folder} has no {buffer_class}; use another version of it, or another --api"
        )
    return deep_ep
