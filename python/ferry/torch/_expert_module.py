"""What every module with sharded experts has in common: parameters by seat, their gradients, and their state dict."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ferry.errors import InvalidType, InvalidValue
from ferry.exchange import Exchange
from ferry.group import Group
from ferry.placement import Placement
from ferry.torch._expert_state import SeatOrder, collect_expert_keys, key_of_expert, padded_seats, with_expert_keys
from ferry.torch.replicas import sum_replica_gradients

HOW_TO_USE_A_MESH = (
    'make a DeviceMesh with the dimensions ("dp", "ep"), and pass it to MoE(mesh=) or to shard_experts. Then call '
    'fully_shard(experts, mesh=mesh["dp"]) before you shard the rest'
)

_modules: weakref.WeakSet[ExpertModule] = weakref.WeakSet()


class ExpertMesh:
    """Ranks that each bring a batch. The experts are sharded along one dimension, and copied along the rest."""

    def __init__(self, mesh: Any) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise InvalidType(f"mesh is a {type(mesh).__name__}; pass a torch.distributed DeviceMesh")
        names = mesh.mesh_dim_names or ()
        if mesh.ndim > 1 and "ep" not in names:
            raise InvalidValue(f'mesh has the dimensions {list(names)}; name that of the experts "ep"')
        self.size = mesh.size()
        self.ep = mesh["ep"] if mesh.ndim > 1 else mesh
        self.copies = [
            mesh.get_group(name) for name in names if mesh.ndim > 1 and name != "ep" and mesh[name].size() > 1
        ]

    def check(self, group: Group) -> None:
        if (self.ep.get_local_rank(), self.ep.size()) != (group.rank, group.size):
            raise InvalidValue(
                f"this is rank {self.ep.get_local_rank()} of {self.ep.size()} in the mesh's dimension of experts, and "
                f'{group.rank} of {group.size} in the exchange; make that from Group.from_torch(mesh.get_group("ep"))'
            )

    def sum_over_copies(self, tensor: Tensor) -> None:
        for group in self.copies:
            dist.all_reduce(tensor, group=group)

    def __deepcopy__(self, _: object) -> ExpertMesh:
        return self


class ExpertModule(nn.Module):
    """Its parameters named in `seated` have a row for each of this rank's seats. On a mesh they are `DTensor`s."""

    group: Group
    seated: tuple[str, ...] = ()
    mesh: ExpertMesh | None = None
    averages = False  # a gradient is that of the mean of the ranks' losses, and not of their sum
    nests_state = False  # the state dict has each parameter's own key, for a dict of its experts
    _is_under_fsdp = False

    @property
    def exchange(self) -> Exchange:
        raise NotImplementedError

    @property
    def placement(self) -> Placement:
        return self.exchange.placement

    @property
    def has_replicas(self) -> bool:
        return self.exchange._has_replicas

    def set_seated(self, tensors: Mapping[str, Tensor], group: Group, mesh: ExpertMesh | None) -> None:
        """Makes parameters of this rank's `[seats, ...]`."""
        self.group, self.mesh, self.averages = group, mesh, mesh is not None
        self.seated, self._seats = tuple(tensors), len(self.placement.seats[group.rank])
        for name, own in tensors.items():
            tensor = own.detach()
            if mesh is not None:
                if spare := padded_seats(self.placement) - len(own):
                    tensor = torch.cat([tensor, tensor.new_zeros(spare, *own.shape[1:])])
                tensor = DTensor.from_local(tensor, mesh.ep, [Shard(0)])
            self._parameters[name] = nn.Parameter(tensor, own.requires_grad)
        self._register()

    def order_of(self, tensor: Tensor) -> SeatOrder:
        return SeatOrder(tensor, self.placement, self.group.rank)

    def local(self, name: str) -> Tensor:
        """A parameter as the forward pass uses it: a plain `[seats, ...]`."""
        weight: Tensor = getattr(self, name)
        if isinstance(weight, DTensor):
            weight = weight.to_local()
            weight = weight if len(weight) == self._seats else weight[: self._seats]
        if not (self.averages and weight.requires_grad and torch.is_grad_enabled()):
            return weight
        if self.mesh is not None and (self.has_replicas or (self.mesh.copies and not self._is_under_fsdp)):
            return _reduced(weight, self)
        mean: Tensor = _DividedGradient.apply(weight, self.group.size) if self.group.size > 1 else weight
        return mean

    @property
    def trains(self) -> bool:
        return any(getattr(self, name).requires_grad for name in self.seated)

    @property
    def is_opaque(self) -> bool:
        """PyTorch cannot tell that other ranks hold other experts."""
        return self.mesh is None and self.group.size > 1

    def check_parent(self, parent: nn.Module, *_: Any) -> None:
        if self.is_opaque and getattr(parent, "_is_fsdp_managed_module", False) and self.trains:
            raise InvalidValue(
                f"rank {self.group.rank}: FSDP averages the other gradients, and those of experts with no mesh are "
                f"sums; {HOW_TO_USE_A_MESH}"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.seated and isinstance(value, DTensor):
            self._note_sharding(value.device_mesh)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _register(self) -> None:
        from ferry.torch import _patches

        _patches.install()
        _modules.add(self)

    def _note_sharding(self, mesh: DeviceMesh) -> None:
        """FSDP tells a module nothing, but sets its parameters."""
        if self.is_opaque:
            raise InvalidValue(
                f"rank {self.group.rank}: these experts have no mesh, so FSDP would mix those of different ranks; "
                f"{HOW_TO_USE_A_MESH}"
            )
        if self.mesh is None or mesh == self.mesh.ep:
            return
        if mesh.size() < self.mesh.size:
            raise InvalidValue(
                f"rank {self.group.rank}: FSDP shards the experts over {mesh.size() // self.group.size} of their "
                f'{self.mesh.size // self.group.size} copies; pass it every dimension of the mesh but "ep"'
            )
        self._is_under_fsdp = True

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self.seated):
            tensor = destination.pop(key)
            saved = self.order_of(tensor).saved(tensor)
            destination.update({key: saved} if self.nests_state else with_expert_keys(key, saved))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes this rank's experts from tensors of one expert or of all, and passes over the rest."""
        for name in self.seated:
            key, weight = prefix + name, getattr(self, name)
            order = self.order_of(weight)
            collect_expert_keys(state_dict, key, order.num_experts)
            saved = state_dict[key]
            missing_keys += [key_of_expert(key, expert) for expert in order.absent(saved, weight)]
            needed = weight.shape[1:] if isinstance(saved, Mapping) else (order.num_experts, *weight.shape[1:])
            wrong = [
                f"size mismatch for {each}: it has shape {shape}, and needs {needed}"
                for each, value in with_expert_keys(key, saved).items()
                if (shape := getattr(value, "shape", None)) != needed
            ]
            error_msgs += wrong
            state_dict[key] = order.loaded({} if wrong else saved, functools.partial(self._copy_of, weight))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _copy_of(self, weight: Tensor) -> Tensor:
        """After a change of placement, a state dict may hold views of the very seats that are written."""
        return torch.zeros_like(weight, device=self.exchange.device) if weight.is_meta else weight.detach().clone()


def seated_parameters() -> Iterator[tuple[nn.Parameter, ExpertModule]]:
    """Those of all modules of this process."""
    for module in list(_modules):
        for name, parameter in module._parameters.items():
            if name in module.seated and parameter is not None:
                yield parameter, module


def modules_by_parameter() -> dict[int, ExpertModule]:
    """By the `id` of a parameter."""
    return {id(parameter): module for parameter, module in seated_parameters()}


class _DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, total: Tensor) -> tuple[Tensor, None]:
        return total / ctx.ranks, None


def _reduced(weight: Tensor, module: ExpertModule) -> Tensor:
    """Its gradient is also summed over the replicas, and averaged over the copies unless FSDP does that."""
    if torch.compiler.is_compiling():
        outside: Tensor = torch.compiler.disable(_reduced)(weight, module)  # type: ignore[no-untyped-call]
        return outside
    mesh = None if module._is_under_fsdp else module.mesh

    def reduce(total: Tensor) -> Tensor:
        mean = (total / (module.group.size if mesh is None else mesh.size)).contiguous()
        if module.has_replicas:
            sum_replica_gradients(module.exchange, mean)
        if mesh is not None:
            mesh.sum_over_copies(mean)
        return mean

    view = weight.view_as(weight)
    view.register_hook(reduce)  # type: ignore[no-untyped-call]
    return view
