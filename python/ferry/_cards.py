"""Gives each rank of a host its own GPU, unless the program chooses one.

CUDA_VISIBLE_DEVICES cannot do that: in a rotated list `set_device(rank)` would put two ranks on one GPU, and with
one GPU in the list a rank could not map its peers' windows.
"""

import functools
import os
import sys
from types import ModuleType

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
    """Has PyTorch begin on this rank's GPU. It starts neither PyTorch nor CUDA, and is too late once CUDA runs."""
    if local_rank():
        _await_cuda_start()


def local_rank(default: int = 0) -> int:
    value = next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "")
    return int(value) if value.isdecimal() else default


@functools.cache
def _await_cuda_start() -> None:
    import wrapt  # slow to import, so only where it is needed

    wrapt.register_post_import_hook(_choose_at_start, "torch.cuda")


def _choose_at_start(cuda: ModuleType) -> None:
    """`set_device` starts CUDA first, so the program's own choice comes after this one."""

    def choose() -> None:
        if (gpus := cuda.device_count()) > 1 and cuda.current_device() == 0:  # or another library has chosen
            cuda._maybe_exchange_device(local_rank() % gpus)  # unlike `set_device`, makes no context

    if not cuda.is_initialized():
        cuda._lazy_call(choose)
