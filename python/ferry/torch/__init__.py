"""Ferry for PyTorch models: a ready MoE layer, sharding for transformers, and helpers for training.

A seat is a place for one expert on a rank. In the shapes, `seats` is `len(exchange.local_experts)`, and `experts` is
the number of experts on all ranks together.
"""

from ferry._operators import definitions  # noqa: F401 - declares torch.ops.ferry
from ferry.torch import _hugging_face_patches, _pytorch_patches  # noqa: F401 - each has an installer
from ferry.torch.clipping import clip_grad_norm_
from ferry.torch.experts import Experts
from ferry.torch.moe import MoE
from ferry.torch.replicas import copy_to_replicas, move_experts, sum_replica_gradients
from ferry.torch.router import Router, Routing
from ferry.torch.sharding import load_sharded, shard_experts
from ferry.torch.training import data_parallel, expert_parameters, update_router_biases

__all__ = [
    "Experts",
    "MoE",
    "Router",
    "Routing",
    "clip_grad_norm_",
    "copy_to_replicas",
    "data_parallel",
    "expert_parameters",
    "load_sharded",
    "move_experts",
    "shard_experts",
    "sum_replica_gradients",
    "update_router_biases",
]
