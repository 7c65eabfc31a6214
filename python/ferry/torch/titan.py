"""A token dispatcher for torchtitan 0.5. Pass it to `TokenDispatcherTransform(dispatcher=FerryTokenDispatcher)`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ferry._runtime.arguments import integer
from ferry.errors import InvalidValue
from ferry.exchange import Exchange
from ferry.group import Group
from ferry.results import Route

try:
    import spmd_types
    import torch_remat
    from torchtitan.distributed.parallelism_context import MeshAxisName
    from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_mesh_group
    from torchtitan.models.common.moe.token_dispatcher import (
        BaseEPTokenDispatcher,
        EPDispatchMetadata,
        LocalTokenDispatcher,
    )
    from torchtitan.tools import utils
except ImportError as error:
    raise ImportError(f"ferry.torch.titan needs torchtitan 0.5, and could not import it: {error}") from error

_NAME = "FerryTokenDispatcher"


class FerryTokenDispatcher(BaseEPTokenDispatcher):  # type: ignore[misc]
    """A token dispatcher for torchtitan, built on `Exchange.dispatch` and `combine`.

    Rows arrive grouped by expert, so nothing is permuted, and a rank may send any number of tokens. With no expert
    parallelism, the dispatcher only sorts the tokens.

    Its remat region is named `ep_communication`, like that of torchtitan's DeepEP dispatcher. A policy that recomputes
    this region repeats the dispatch, but never the combine.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):  # type: ignore[misc]
        """The dispatcher's options. Pass them in the transform's `kwargs`.

        Attributes:
            hidden_dim: The width of a token. The transform fills it in.
            capacity_factor: If set, a rank has room for this many times the rows that it sends, and the host does not
                wait for the counts. More rows raise `ferry.Overflow`, on a GPU in a later call. A factor equal to the
                expert-parallel degree is always enough.
            pad_multiple: Pads each expert's rows with zeros to a multiple of this, for quantized grouped GEMMs. It
                needs expert parallelism.
            num_sms: The most SMs that a call uses. The default is 16.
        """

        hidden_dim: int
        capacity_factor: float | None = None
        pad_multiple: int = 1
        num_sms: int | None = None

        def __post_init__(self) -> None:
            if self.capacity_factor is not None and not 1 <= self.capacity_factor < math.inf:
                raise InvalidValue(f"{_NAME}: capacity_factor is {self.capacity_factor}; an even load needs 1 or more")
            if integer("pad_multiple", self.pad_multiple) < 1:
                raise InvalidValue(f"{_NAME}: pad_multiple is {self.pad_multiple}; it must be at least 1")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config = config
        self.exchange: Exchange | None = None
        """The exchange, once the model's states are initialised. It stays None with no expert parallelism."""

    def init_buffer(self) -> None:
        """Sets `exchange`, which all layers of one shape share. The first layer creates it, which is collective."""
        config = self._config
        with maybe_set_sparse_mesh():
            group = spmd_mesh_group(MeshAxisName.EP)
        if group is not None:
            self.exchange = _shared_exchange(group, config.num_experts, config.hidden_dim, config.top_k, config.num_sms)
        elif config.pad_multiple > 1:
            raise InvalidValue(f"{_NAME}: pad_multiple needs expert parallelism; use TorchAOTokenDispatcher without it")

    def dispatch(self, x: Tensor, scores: Tensor, ids: Tensor, routing_map: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Sends each token to its experts. Collective.

        Args:
            x: `[tokens, hidden]`.
            scores: `[tokens, topk]`, the router's weights.
            ids: `[tokens, topk]`, each token's experts.
            routing_map: Used only when there is no expert parallelism.

        Returns:
            The rows `[rows, hidden]` grouped by expert, their counts with any padding `[local experts]`, and the
            metadata for `combine`.
        """
        if self.exchange is None:
            self.init_buffer()  # a model may have been loaded without being initialised
        if (ep := self.exchange) is None:
            local: tuple[Tensor, Tensor, Any] = LocalTokenDispatcher.dispatch(self, x, scores, ids, routing_map)
            return local
        if spmd_types.is_type_checking():
            raise InvalidValue(f"{_NAME}: its calls have no SPMD types; turn off debug.spmd_typechecking")

        # A region returns only tensors. A replay that skips it has no route, and needs none: it skips the combine too.
        route: Route | None = None

        def send(x: Tensor, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            nonlocal route
            align = self._config.pad_multiple
            got = ep.dispatch(x, ids, scores.float(), align=align, capacity=self._capacity(ep, ids.numel()))
            route = got.route
            assert got.topk_weights is not None
            return got.rows, got.counts if align == 1 else got.offsets.diff(), got.topk_weights

        # The names are those of torchtitan's DeepEP dispatcher, so that the same remat policies apply.
        name, replays = self.remat_region_name("ep_communication.dispatch"), self.remat_should_recompute
        rows, counts, weights = torch_remat.region(send, name, recompute=replays("ep_communication"))(x, scores, ids)
        torch_remat.recompute_needs_tensor(counts)
        # With this metadata, torchtitan applies the weights to the experts' narrow activations.
        return rows, counts, EPDispatchMetadata(state=route, scores_R=weights)

    def combine(self, rows: Tensor, metadata: Any, x: Tensor) -> Tensor:
        """Returns the experts' rows to their tokens' ranks, and adds up each token's rows. Collective.

        Args:
            rows: `[rows, hidden]`, which torchtitan has multiplied by the router's weights.
            metadata: From `dispatch`.
            x: The input of `dispatch`. It is used only when there is no expert parallelism.

        Returns:
            `[tokens, hidden]`.
        """
        out: Tensor
        if (ep := self.exchange) is None:
            out = LocalTokenDispatcher.combine(self, rows, metadata, x)
        else:
            # An unweighted combine keeps no activations, so a replay would save no memory.
            name = self.remat_region_name("ep_communication.combine")
            out = torch_remat.region(ep.combine, name, recompute=False)(rows, metadata.state, weighted=False)
        return out

    def _capacity(self, ep: Exchange, rows_sent: int) -> int | None:
        factor, multiple = self._config.capacity_factor, self._config.pad_multiple
        if factor is None:
            return None
        most_padding = (multiple - 1) * (self._config.num_experts // ep.group.size)
        return int(math.ceil((factor * rows_sent + most_padding) / multiple) * multiple)


# Kept for the life of the process. Ranks collect garbage at different times, and must agree on whether one exists.
@functools.cache
def _shared_exchange(group: Any, num_experts: int, hidden: int, topk: int, num_sms: int | None) -> Exchange:
    if dist.get_backend(group) == "fake":
        raise InvalidValue(f"{_NAME}: the fake backend has no peers to send to; use AllToAllTokenDispatcher with it")
    return Exchange(Group.from_torch(group), num_experts, hidden, topk, device=utils.device_type, num_sms=num_sms)
