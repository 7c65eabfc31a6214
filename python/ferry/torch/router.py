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
    """What a router chose for this rank's tokens.

    Attributes:
        topk_ids: `[tokens, topk]`: each token's experts. -1 selects none.
        topk_weights: `[tokens, topk]`: the weights of those experts' results.
        logits: `[tokens, experts]`: the router's output before the softmax or sigmoid.
        scores: `[tokens, experts]`: the scores before any bias. Leave it None if they are the softmax of the logits.
    """

    topk_ids: Tensor
    topk_weights: Tensor
    logits: Tensor
    scores: Tensor | None = None

    @property
    def probabilities(self) -> Tensor:
        """float32 `[tokens, experts]`: the scores, scaled so that each token's add up to 1."""
        return self.logits.softmax(-1, dtype=torch.float32) if self.scores is None else _normalized(self.scores.float())

    def balance_loss(self) -> Tensor:
        """Returns the Switch Transformer's load-balancing loss over these tokens, as a scalar.

        It is 1 if the experts are used evenly, and 0 if there are no tokens.
        """
        tokens, experts = self.logits.shape
        chosen = _counts(self.topk_ids, experts)
        shares = chosen / chosen.sum().clamp(min=1)
        return experts * (shares * self.probabilities.sum(0)).sum() / max(tokens, 1)


class Router(nn.Module):
    """Scores all experts in FP32, and gives each token the `topk` best. Every rank holds the whole router.

    Args:
        hidden: The width of a token.
        num_experts: The number of experts on all ranks together.
        topk: The number of experts that each token gets.
        normalize: Makes each token's weights add up to 1, before `scale`.
        device: The device of `weight`.
        dtype: The dtype of `weight`.
        scores: How logits become scores: "softmax" or "sigmoid".
        groups: Cuts the experts into this many consecutive groups. A group's score is that of its best expert, or with
            `balance_bias` the sum of its best two.
        topk_groups: A token may use only its best `topk_groups` groups. By default it may use all.
        scale: Multiplies the weights.
        balance_bias: Balances the load with no auxiliary loss. The router adds `bias` to the scores when it chooses
            experts, but not to the weights. Call `update_router_biases` after each optimiser step.

    Attributes:
        weight: `[experts, hidden]`.
        bias: With `balance_bias`, a buffer of `[experts]`. It stays float32 when the router is cast.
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
        """Draws new weights, and zeroes the bias."""
        reset_uniform(self.weight)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Routing:
        """Returns the `Routing` of `x`, which is `[tokens, hidden]`. The ids are int64, and the weights float32."""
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
        """Returns how often this rank's tokens chose each expert, as int64 `[experts]`. It needs `balance_bias`.

        It counts the passes in training mode since the last `update_router_biases`.
        """
        assert self.bias is not None
        if self._load is None or self._load.device != self.bias.device:
            with torch.inference_mode(False):
                self._load = torch.zeros_like(self.bias, dtype=torch.int64)
        return self._load

    def extra_repr(self) -> str:
        """Returns the settings that `print(router)` shows."""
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
