"""Gives each rank of a host its own GPU, unless the program chooses one.

CUDA_VISIBLE_DEVICES cannot do that: in a rotated list `set_device(rank)` would put two ranks on one card, and with
one card in the list a rank could not map its peers' windows.
"""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ferry import _native
from ferry.errors import ResourceError

# Innermost first. `ferry run` and torchrun set the first.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def current_card() -> int:
    """The one that "cuda" stands for."""
    _native.reserve_standard_streams()
    default_to_own_card()
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return local_rank() % max(1, len(_native.cuda_info().gpus)) if local_rank() else 0
    try:
        return int(torch.cuda.current_device())
    except RuntimeError as error:
        raise ResourceError(f"PyTorch cannot start CUDA: {error}") from error


def default_to_own_card() -> None:
    """Has PyTorch begin on this rank's card. It starts neither PyTorch nor CUDA, and is too late once CUDA runs."""
    if local_rank():
        _await_cuda_start()


def local_rank(default: int = 0) -> int:
    value = next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "")
    return int(value) if value.isdecimal() else default


@functools.cache
def _await_cuda_start() -> None:
    if cuda := sys.modules.get("torch.cuda"):
        _choose_at_start(cuda)
    else:
        sys.meta_path.insert(0, _ImportWatcher())


def _choose_at_start(cuda: ModuleType) -> None:
    """`set_device` starts CUDA first, so the program's own choice comes after this one."""

    def choose() -> None:
        if (cards := cuda.device_count()) > 1 and cuda.current_device() == 0:  # or another library has chosen
            cuda._maybe_exchange_device(local_rank() % cards)  # unlike `set_device`, makes no context

    if not cuda.is_initialized():
        cuda._lazy_call(choose)


class _ImportWatcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch.cuda" else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_choose(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a zip file's loader serves all its modules
                _choose_at_start(module)

        loader.exec_module = execute_and_choose
        return spec
