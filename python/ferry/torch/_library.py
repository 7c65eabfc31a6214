"""Declares operators in the `ferry` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import effects


def collective(name: str) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """An operator that the compiler neither drops, merges, repeats nor moves past another of its kind.

    Each rank compiles its own graph, for its own shapes, and all must still make the same calls in the same order.
    """

    def declare(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        # The compiler's own CUDA graphs would replay a call without finding or making its route.
        tags = (torch.Tag.cudagraph_unsafe,)
        operator = torch.library.custom_op(f"ferry::{name}", function, mutates_args=(), tags=tags)
        effects._register_effectful_op(operator, effects._EffectType.ORDERED)
        return operator

    return declare
