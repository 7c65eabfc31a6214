"""Chooses each token's experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Routing(NamedTuple):
    """What a router chose for this rank's tokens."""

    topk_ids: Tensor
    """[tokens, topk]; -1 is no expert."""
    topk_weights: Tensor
    """[tokens, topk]."""
    logits: Tensor
    """[tokens, experts]."""

    @property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(-1, dtype=torch.float32)

    def balance_loss(self) -> Tensor:
        """The Switch Transformer's loss over these tokens: 1 if the experts are used evenly, and 0 with no token."""
        tokens, experts = self.logits.shape
        ids = self.topk_ids.flatten().long()
        chosen = ids.new_zeros(experts).scatter_add_(0, ids.clamp(min=0), (ids >= 0).long())
        shares = chosen / chosen.sum().clamp(min=1)
        return experts * (shares * self.probabilities.sum(0)).sum() / max(tokens, 1)


class Router(nn.Module):
    """A softmax over all experts, of which each token takes the `topk` likeliest. Every rank holds all of it.

    With `normalize`, a token's weights sum to 1.
    """

    def __init__(
        self, hidden: int, num_experts: int, topk: int, normalize: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.topk, self.normalize = topk, normalize
        self.weight = nn.Parameter(torch.empty(num_experts, hidden, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Routing:
        logits = nn.functional.linear(x, self.weight)
        weights, ids = logits.softmax(-1, dtype=torch.float32).topk(self.topk)
        return Routing(ids, weights / weights.sum(-1, keepdim=True) if self.normalize else weights, logits)

    def extra_repr(self) -> str:
        experts, hidden = self.weight.shape
        return f"hidden={hidden}, num_experts={experts}, topk={self.topk}, normalize={self.normalize}"
