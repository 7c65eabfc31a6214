"""The experts' activation, times each row's router weight."""

import functools
import importlib.util
import os
import shutil

import torch
from torch import Tensor, nn


def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """[n, 2 * width], the gate first, and float32 [n]."""
    if not torch.compiler.is_compiling() and gate_up.is_cuda and has_triton():  # the compiler fuses by itself
        from ferry.torch._swiglu_kernels import FusedSwiGLU

        fused: Tensor = FusedSwiGLU.apply(gate_up.contiguous(), weights.resolve_neg().contiguous(), unfused_swiglu)
        return fused
    return unfused_swiglu(gate_up, weights)


def unfused_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up * weights[:, None].to(gate_up.dtype)


@functools.cache
def has_triton() -> bool:
    """It builds its launchers with the system's C compiler."""
    compilers = os.environ.get("CC", "gcc"), "clang"
    return importlib.util.find_spec("triton") is not None and any(map(shutil.which, compilers))
