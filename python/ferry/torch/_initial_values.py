"""First values that are the same however a parameter is sharded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ferry.torch._expert_state import own_part


def draw_uniform(like: Tensor, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    """As `torch.nn.Linear` draws its weight."""
    bound = shape[-1] ** -0.5
    return torch.empty(*shape, dtype=like.dtype, device=like.device).uniform_(-bound, bound, generator=generator)


@torch.no_grad()
def reset_uniform(weight: Tensor) -> None:
    local, place = own_part(weight)
    local.copy_(draw_uniform(weight, weight.shape)[place])
