"""What every module with sharded experts has in common: parameters by seat, their gradients, and their state dict."""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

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
from ferry.torch._patching import install_patches
from ferry.torch.replicas import sum_replica_gradients

_HOW_TO_USE_A_MESH = (
    'make a DeviceMesh with the dimensions ("dp", "ep"), and pass it to MoE(mesh=) or to shard_experts. Then call '
    'fully_shard(experts, mesh=mesh["dp"]) before you shard the rest over all ranks'
)

_modules: weakref.WeakSet[ExpertModule] = weakref.WeakSet()


class StateForm(enum.Enum):
    """How a state dict has a parameter of experts."""

    BY_EXPERT = enum.auto()
    NESTED = enum.auto()  # the same, but the tensors of single experts are a dict under the parameter's own key
    BY_SEAT = enum.auto()  # as it is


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
    state_form = StateForm.BY_EXPERT
    fsdp_parameters: tuple[Any, ...] = ()  # FSDP's record of each

    @property
    def exchange(self) -> Exchange:
        """The exchange that moves these experts' tokens."""
        raise NotImplementedError

    @property
    def placement(self) -> Placement:
        """The exchange's current `Placement`."""
        return self.exchange.placement

    @property
    def has_replicas(self) -> bool:
        """Whether the placement gives any expert more than one seat."""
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
        """Returns the map between expert ids and the rows of `tensor`, which is shaped like a parameter."""
        return SeatOrder(tensor, self.placement, self.group.rank)

    def local(self, name: str) -> Tensor:
        """A parameter as the forward pass uses it: a plain `[seats, ...]`."""
        weight: Tensor = getattr(self, name)
        if isinstance(weight, DTensor):
            weight = weight.to_local()
            weight = weight if len(weight) == self._seats else weight[: self._seats]
        if not (self.averages and weight.requires_grad and torch.is_grad_enabled()):
            return weight
        if self.mesh is not None and (self.has_replicas or (self.mesh.copies and not self.fsdp_parameters)):
            return _reduced(weight, self)
        mean: Tensor = DividedGradient.apply(weight, self.group.size) if self.group.size > 1 else weight
        return mean

    @property
    def trains(self) -> bool:
        """Whether any of the experts' parameters requires gradients."""
        return any(getattr(self, name).requires_grad for name in self.seated)

    @property
    def is_opaque(self) -> bool:
        """PyTorch cannot tell that other ranks hold other experts."""
        return self.mesh is None and self.group.size > 1

    @property
    def ranks_served(self) -> int:
        """By these experts and their copies."""
        return self.group.size if self.mesh is None else self.mesh.size

    def check_fsdp(self, mesh: DeviceMesh) -> None:
        """Before FSDP shards these experts over `mesh`."""
        if self.is_opaque:
            self.ask_for_a_mesh("these experts have no mesh, so FSDP would mix those of different ranks")
        if self.mesh is None:
            return
        if len(set(mesh.mesh.flatten().tolist()) & set(self.mesh.ep.mesh.tolist())) > 1:
            problem = "FSDP would shard the experts over ranks that hold different ones"
            if self.mesh.size == self.group.size == mesh.size():
                cure = "pass ignored_params=set(ferry.torch.expert_parameters(model)) to fully_shard"
                raise InvalidValue(f"rank {self.group.rank}: {problem}; {cure}")
            self.ask_for_a_mesh(problem)
        if mesh.size() < (copies := self.mesh.size // self.group.size):
            self.ask_for_a_mesh(f"FSDP would shard the experts over {mesh.size()} of their {copies} copies")

    def check_parent(self, parent: nn.Module, *_: Any) -> None:
        """The weights beside the experts, such as the router's, must be averaged over the same ranks."""
        own = getattr(self, "_ferry_fsdp_ranks", self.ranks_served)
        for module in parent.modules():
            if module is self or (ranks := getattr(module, "_ferry_fsdp_ranks", None)) is None:
                continue
            if self.is_opaque and self.trains:
                self.ask_for_a_mesh("FSDP averages the other gradients, and those of experts with no mesh are sums")
            if ranks < own or (ranks > own and self.trains):
                self.ask_for_a_mesh(
                    f"FSDP averages the router's gradients over {ranks} ranks, and the experts serve {own}"
                )

    def ask_for_a_mesh(self, problem: str) -> NoReturn:
        """Raises `InvalidValue` with `problem`, and with how to set up a mesh."""
        raise InvalidValue(f"rank {self.group.rank}: {problem}; {_HOW_TO_USE_A_MESH}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _register(self) -> None:
        install_patches()
        _modules.add(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self.seated if self.state_form != StateForm.BY_SEAT):
            tensor = destination.pop(key)
            saved = self.order_of(tensor).saved(tensor)
            destination.update({key: saved} if self.state_form == StateForm.NESTED else with_expert_keys(key, saved))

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
        for name in self.seated if self.state_form != StateForm.BY_SEAT else ():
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
        for each in module.fsdp_parameters:  # which an optimiser holds while the module has whole ones
            yield each.sharded_param, module


@contextlib.contextmanager
def state_form(modules: Iterable[ExpertModule], form: StateForm) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.callback(setattr, module, "state_form", module.state_form)
            module.state_form = form
        yield


def modules_by_parameter() -> dict[int, ExpertModule]:
    """By the `id` of a parameter."""
    return {id(parameter): module for parameter, module in seated_parameters()}


class DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ranks: float) -> Tensor:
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
    mesh = None if module.fsdp_parameters else module.mesh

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
