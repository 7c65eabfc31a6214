"""Declares collective operators, which the compiler neither drops, merges, repeats nor moves past one another.

Each rank compiles its own graph, for its own shapes, and all must still make the same calls in the same order.
PyTorch has no public way to say that, so this file edits Inductor's tables. If a new version moves them,
tests/python/runtime/test_private_pytorch.py fails.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch.fx import traceback

from ferry._runtime.arrays import has_operators

if not has_operators(torch):
    raise ImportError(f"ferry.torch needs PyTorch 2.11 or later, and this is {torch.__version__}; upgrade it")

Function = Callable[..., Any]

_ORDERED = effects._EffectType.ORDERED
_HONOURS_EFFECTS = torch.__version__ >= (2, 16)  # type: ignore[operator]


def _keys(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, (each.raw_repr() for each in sets))


# A tensor with any other key needs the dispatcher: a subclass, a fake or lazily negated tensor, a wrapper of vmap's.
_PLAIN_KEYS = _keys("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")


class Collective:
    """An operator in `torch.ops.ferry`.

    PyTorch's dispatcher takes the host several times as long as the call itself. So where nothing could tell the
    difference, the same function and gradient run without it.
    """

    def __init__(self, function: Function) -> None:
        # The compiler's own CUDA graphs would replay a call without finding or making its route.
        tags = (torch.Tag.cudagraph_unsafe,)
        self.operator = torch.library.custom_op(f"ferry::{function.__name__}", function, mutates_args=(), tags=tags)
        effects._register_effectful_op(self.operator, _ORDERED)
        self._function = self._with_gradient = function

    def register_autograd(self, backward: Function, setup_context: Function) -> None:
        self.operator.register_autograd(backward, setup_context=setup_context)
        function = self._function
        returns_list = function.__annotations__["return"] == list[torch.Tensor]

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            setup_context(ctx, inputs, output)
            return tuple(output) if returns_list else output

        gradients = (lambda ctx, *outputs: backward(ctx, outputs)) if returns_list else backward
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        node: Any = type(f"ferry::{function.__name__}", (torch.autograd.Function,), methods)
        self._with_gradient = node.apply

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_observed():
            return self.operator(*inputs)
        has_gradient = False
        for each in inputs:
            if isinstance(each, torch.Tensor):
                if torch._C._dispatch_keys(each).raw_repr() & ~_PLAIN_KEYS:
                    return self.operator(*inputs)
                has_gradient |= each.requires_grad
        return (self._with_gradient if has_gradient and torch.is_grad_enabled() else self._function)(*inputs)


def _is_observed() -> bool:
    """By a mode, such as selective checkpointing's or a tracer's, or by a transform."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def shapes_of(collective: Collective) -> Callable[[Function], Function]:
    """Registers the rule for fake tensors, which runs whenever the operator is traced."""

    def register(rule: Function) -> Function:
        def traced(*arguments: Any) -> Any:
            _keep_out_of_cuda_graphs()
            if not _HONOURS_EFFECTS:
                traceback.get_current_meta().pop("recompute", None)  # a checkpoint's mark would override the effect
                if "torch._inductor.lowering" in sys.modules:
                    _keep_in_order(collective.operator._opoverload)
            return rule(*arguments)

        collective.operator.register_fake(traced)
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
