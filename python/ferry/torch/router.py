"""Chooses each token's experts."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ferry._runtime.arguments import choice, flag
from ferry.errors import InvalidValue
from ferry.placement import in_range
from ferry.torch._initial_values import reset_uniform

_SCORES = ("softmax", "sigmoid")
_TINY = 1e-20  # sigmoids can all be 0


class Routing(NamedTuple):
    """What a router chose for this rank's tokens."""

    topk_ids: Tensor
    """[tokens, topk]; -1 is no expert."""
    topk_weights: Tensor
    """[tokens, topk]."""
    logits: Tensor
    """[tokens, experts]."""
    scores: Tensor | None = None
    """[tokens, experts]: what the router made of the logits, before any bias. None stands for their softmax."""

    @property
    def probabilities(self) -> Tensor:
        """The scores, scaled to a sum of 1 for each token."""
        return self.logits.softmax(-1, dtype=torch.float32) if self.scores is None else _normalized(self.scores.float())

    def balance_loss(self) -> Tensor:
        """The Switch Transformer's loss over these tokens: 1 if the experts are used evenly, and 0 with no token."""
        tokens, experts = self.logits.shape
        chosen = _counts(self.topk_ids, experts)
        shares = chosen / chosen.sum().clamp(min=1)
        return experts * (shares * self.probabilities.sum(0)).sum() / max(tokens, 1)


class Router(nn.Module):
    """Scores all experts in FP32, and gives each token the `topk` best. Every rank holds all of it.

    Args:
        normalize: Makes a token's weights sum to 1, before `scale`.
        scores: "softmax" or "sigmoid".
        groups: Cuts the experts into so many consecutive groups, of which a token may use `topk_groups`. A group counts
            as its best expert does, or with `balance_bias` as the sum of its best two.
        scale: Multiplies the weights.
        balance_bias: Adds the buffer `bias` to the scores when choosing, and not to the weights.
            `update_router_biases` moves it towards even loads, with no auxiliary loss.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        topk: int,
        normalize: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        scores: Literal["softmax", "sigmoid"] = "softmax",
        groups: int = 1,
        topk_groups: int | None = None,
        scale: float = 1.0,
        balance_bias: bool = False,
    ) -> None:
        super().__init__()
        choice("scores", scores, _SCORES)
        self.groups = in_range("groups", groups, 1, num_experts)
        if num_experts % groups:
            raise InvalidValue(f"groups is {groups}; it must divide the {num_experts} experts")
        self.topk_groups = in_range("topk_groups", groups if topk_groups is None else topk_groups, 1, groups)
        self.topk = in_range("topk", topk, 1, num_experts // groups * self.topk_groups)
        if not isinstance(scale, int | float) or not math.isfinite(scale):
            raise InvalidValue(f"scale is {scale!r}; pass a finite number")
        self.normalize, self.scores, self.scale = normalize, scores, scale
        self.weight = nn.Parameter(torch.empty(num_experts, hidden, device=device, dtype=dtype))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("bias", bias if flag("balance_bias", balance_bias) else None)
        self._load: Tensor | None = None  # not a buffer, which DistributedDataParallel would overwrite with rank 0's
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self.weight)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Routing:
        logits = nn.functional.linear(x, self.weight)
        scores = logits.softmax(-1, dtype=torch.float32) if self.scores == "softmax" else logits.float().sigmoid()
        if self.bias is None and self.topk_groups == self.groups:
            weights, ids = scores.topk(self.topk)
        else:
            ids = self._choose(scores.detach())
            weights = scores.gather(-1, ids)
        if self.bias is not None and self.training:
            self.load().add_(_counts(ids, len(self.bias)))
        weights = _normalized(weights) if self.normalize else weights
        return Routing(ids, weights if self.scale == 1 else weights * self.scale, logits, scores)

    def load(self) -> Tensor:
        """int64 [experts]: how often this rank's tokens chose each in training mode, since `bias` was updated."""
        assert self.bias is not None
        if self._load is None or self._load.device != self.bias.device:
            with torch.inference_mode(False):
                self._load = torch.zeros_like(self.bias, dtype=torch.int64)
        return self._load

    def extra_repr(self) -> str:
        experts, hidden = self.weight.shape
        return (
            f"hidden={hidden}, num_experts={experts}, topk={self.topk}, normalize={self.normalize}, "
            f"scores={self.scores!r}, groups={self.groups}, topk_groups={self.topk_groups}, scale={self.scale}, "
            f"balance_bias={self.bias is not None}"
        )

    def _choose(self, scores: Tensor) -> Tensor:
        scores = scores if self.bias is None else scores + self.bias
        if self.topk_groups < self.groups:
            grouped = torch.unflatten(scores, -1, (self.groups, -1))
            merits = grouped.topk(1 if self.bias is None else min(2, grouped.shape[-1])).values.sum(-1)
            is_closed = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(self.topk_groups)[1], False)
            scores = grouped.masked_fill(is_closed[..., None], -math.inf).flatten(-2)
        return scores.topk(self.topk).indices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """The bias stays in float32, because half precision would round its steps away."""
        bias = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)
        return self


def _normalized(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=_TINY)


def _counts(ids: Tensor, experts: int) -> Tensor:
    ids = ids.flatten().long()
    return ids.new_zeros(experts).scatter_add_(0, ids.clamp(min=0), (ids >= 0).long())
