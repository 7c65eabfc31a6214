"""Declares collective operators, which the compiler neither drops, merges, repeats nor moves past one another.

Each rank compiles its own graph, for its own shapes, and all must still make the same calls in the same order.
PyTorch has no public way to say that, so this file edits Inductor's tables. If a new version moves them,
tests/python/runtime/test_private_pytorch.py fails.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._library.custom_ops import CustomOpDef
from torch.fx import traceback

from ferry._runtime.arrays import has_operators

if not has_operators(torch):
    raise ImportError(f"ferry.torch needs PyTorch 2.11 or later, and this is {torch.__version__}; upgrade it")

Function = Callable[..., Any]

_ORDERED = effects._EffectType.ORDERED
_HONOURS_EFFECTS = torch.__version__ >= (2, 16)  # type: ignore[operator]


def collective(name: str) -> Callable[[Function], CustomOpDef]:
    def declare(function: Function) -> CustomOpDef:
        # The compiler's own CUDA graphs would replay a call without finding or making its route.
        tags = (torch.Tag.cudagraph_unsafe,)
        operator = torch.library.custom_op(f"ferry::{name}", function, mutates_args=(), tags=tags)
        effects._register_effectful_op(operator, _ORDERED)
        return operator

    return declare


def shapes_of(operator: CustomOpDef) -> Callable[[Function], Function]:
    """Registers the rule for fake tensors, which runs whenever the operator is traced."""

    def register(rule: Function) -> Function:
        def traced(*arguments: Any) -> Any:
            _keep_out_of_cuda_graphs()
            if not _HONOURS_EFFECTS:
                traceback.get_current_meta().pop("recompute", None)  # a checkpoint's mark would override the effect
                if "torch._inductor.lowering" in sys.modules:
                    _keep_in_order(operator._opoverload)
            return rule(*arguments)

        operator.register_fake(traced)
        return rule

    return register


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _keep_out_of_cuda_graphs() -> None:
    """Inductor sees only the wrapper of an operator that has an effect, and not the operator's tag."""
    inductor: Any = sys.modules.get("torch._inductor.utils")
    if inductor is not None:
        inductor.FORBIDDEN_CUDAGRAPH_OPS |= {str(effects.with_effects)}


@functools.cache
def _keep_in_order(overload: Any) -> None:
    """Inductor 2.11 notes an effect's predecessor where its scheduler does not look, and then reorders the calls."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    call = lowering.fallback_handler(overload)  # type: ignore[no-untyped-call]

    def lower(*arguments: Any, **options: Any) -> Any:
        first = len(V.graph.operations)
        outputs = call(*arguments, **options)
        if (earlier := V.graph.effectful_ops.get(_ORDERED)) is not None:
            for each in V.graph.operations[first:]:
                V.graph.additional_buffer_deps[each.get_operation_name()].add(earlier.get_name())
        return outputs

    lowering.lowerings[overload] = lower
