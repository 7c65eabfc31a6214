"""A ready Mixture-of-Experts layer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ferry._operators.calls import round_trip_in_arena
from ferry._runtime.arguments import CHOICES, choice, flag, integer, optional_integer
from ferry.errors import Error, InvalidType, InvalidValue
from ferry.events import Event
from ferry.exchange import Exchange
from ferry.results import Dispatched
from ferry.torch._grouped import DTYPES
from ferry.torch.experts import Experts, SharedExpert
from ferry.torch.router import Router, Routing


class MoE(nn.Module):
    """A Mixture-of-Experts layer: a router, a dispatch, SwiGLU experts and a combine.

    Its forward and backward passes are collective. Seed PyTorch alike on all ranks before you create it. The initial
    weights then depend on the seed and the kind of device, but not on the number of ranks or the placement.

    With `use_arena`, a kernel on the whole GPU first adds up the rows that this rank holds for each token. It writes
    the sums into the exchange's arena, where the tokens' own ranks read them in place. This applies to the combines of
    both passes, and changes no bit of the result. It takes most of a combine's memory traffic off the exchange's few
    SMs, at the price of one more pass over the sums, so it suits small SM budgets. Give the exchange `arena_bytes` of
    ranks times tokens times the bytes of a row. A rank with less stages its sums when they do not fit.

    Args:
        exchange: Gives the number of experts, the hidden size, top-k and the placement. Layers may share one.
        intermediate: The width inside an expert.
        mesh: All ranks that bring a batch. Its dimension "ep" must be the exchange's ranks, and the experts are copied
            along the other dimensions. The experts' parameters are then `DTensor` objects, whose gradients are those of
            the mean of the ranks' losses.
        router: Any module that takes `[tokens, hidden]` and returns a `Routing`. The default is
            `Router(hidden, num_experts, topk)`.
        shared_experts: The number of extra experts that take every token, or any module that maps `[tokens, hidden]` to
            the same shape. Every rank holds them. On GPUs they run while the tokens travel.
        capacity: The most rows that this rank can receive from one dispatch. With it, the host does not wait for the
            counts.
        overflow: What happens to the rows beyond `capacity`. "error" raises `Overflow`, and "drop" leaves them out.
        overlap: Splits the tokens in two halves, each with room for `capacity` rows. On GPUs, one half travels while
            the experts work on the other. The same on all ranks.
        use_arena: Combines through the arena, as described above. The same on all ranks. It excludes `capacity` and
            `overlap`.
        device: The parameters' device. The default is the exchange's, or "meta" inside `torch.device("meta")`.
        dtype: The parameters' dtype: bfloat16, float16 or float32. The default is PyTorch's.

    Attributes:
        router: The router.
        experts: This rank's `Experts`.
        shared_experts: The module of the shared experts, or None.
    """

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        mesh: DeviceMesh | None = None,
        router: nn.Module | None = None,
        shared_experts: int | nn.Module = 0,
        capacity: int | None = None,
        overflow: Literal["error", "drop"] = "error",
        overlap: bool = False,
        use_arena: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(exchange, Exchange):
            raise InvalidType(f"MoE: exchange is a {type(exchange).__name__}; pass a ferry.Exchange")
        try:
            intermediate = integer("intermediate", intermediate)
            self.capacity, self.overlap = optional_integer("capacity", capacity), flag("overlap", overlap)
            self.overflow, self.use_arena = overflow, flag("use_arena", use_arena)
            self._check_settings(exchange, intermediate, router, dtype)
            if device is None:
                device = "meta" if torch.get_default_device().type == "meta" else exchange.device
            if router is None:
                router = Router(exchange.hidden, exchange.num_experts, exchange.topk, device=device, dtype=dtype)
            self.router = router
            self.experts = Experts(exchange, intermediate, device, dtype, mesh=mesh)
            self.shared_experts = _shared(shared_experts, exchange.hidden, intermediate, device, dtype)
        except Error as error:
            raise exchange._runtime.named(error, "MoE") from None

    def forward(self, x: Tensor, return_routing: bool = False) -> Any:
        """Runs the layer. Collective.

        Args:
            x: `[..., hidden]`, on the parameters' device and in their dtype. Under autocast any of the three dtypes
                will do, and rows travel in the autocast dtype. A rank may have no tokens.
            return_routing: Also returns the router's choices, for a balance loss.

        Returns:
            A tensor of the shape of `x`. With `return_routing`, that and the `Routing` of the flattened tokens.

        Raises:
            PeerRefused: The router or the experts raised on another rank, for instance because it ran out of memory.
        """
        dtype = self._dtype_of_rows(x)
        try:
            self.experts.check_parent(self)
            tokens = x.reshape(-1, x.shape[-1])
            routing: Routing = self.router(tokens)
            inputs = tokens.to(dtype), routing.topk_ids, routing.topk_weights.float()
        except Exception as error:  # the peers must not wait for this rank's dispatch
            self.experts.exchange._runtime.refuse(error, "MoE")
        sums = self._in_halves(*inputs) if self.overlap else self._whole(*inputs)
        out = torch.ops.aten._unsafe_view(sums, x.shape)  # FSDP loses its hook if a view is changed in place
        return (out, routing) if return_routing else out

    def extra_repr(self) -> str:
        """Returns the settings that `print(layer)` shows."""
        return f"capacity={self.capacity}, overflow={self.overflow!r}, overlap={self.overlap}" + (
            ", use_arena=True" if self.use_arena else ""
        )

    def _whole(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ep = self.experts.exchange
        if self.use_arena:
            shared = self._run_shared(x)
            return _plus(round_trip_in_arena(ep._runtime, x, ids, weights, self._compute), shared)
        if self.shared_experts is None:
            shared, got = None, ep.dispatch(x, ids, weights, capacity=self.capacity, overflow=self.overflow)
        else:
            # They are queued first, because the dispatch may make the host wait for the counts.
            ready, shared = self._mark(x), self._run_shared(x)
            got, arrival = self._dispatch((x, ids, weights), ready)
            arrival.wait()
        out: Tensor = ep.combine(self._compute(got), got.route, weighted=False, bias=shared)
        return out

    def _in_halves(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        sizes = [x.shape[0] // 2, x.shape[0] - x.shape[0] // 2]
        halves = list(zip(*(torch.split(each, sizes) for each in (x, ids, weights)), strict=True))
        # Autograd takes the calls in reverse, each on its own stream, so the backward pass overlaps in the same way.
        ready, shared = self._mark(x), self._run_shared(x)
        first, arrival = self._dispatch(halves[0], ready)
        arrival.wait()
        first_results = self._compute(first)
        second, arrival = self._dispatch(halves[1], ready)
        first_out, first_return = self._combine(first_results, first)
        arrival.wait()
        second_out, second_return = self._combine(self._compute(second), second)
        first_return.wait()
        second_return.wait()
        return _plus(torch.cat([first_out, second_out]), shared)

    def _mark(self, x: Tensor) -> Any:
        return torch.cuda.current_stream(x.device).record_event() if x.is_cuda and _has_streams() else None

    def _dispatch(self, half: tuple[Tensor, ...], after: Any) -> tuple[Dispatched, Event]:
        ep, capacity, overflow = self.experts.exchange, self.capacity, self.overflow
        x, ids, weights = half
        if _has_streams():
            return ep.dispatch_async(x, ids, weights, capacity=capacity, overflow=overflow, after=after)
        return ep.dispatch(x, ids, weights, capacity=capacity, overflow=overflow), Event()

    def _combine(self, results: Tensor, got: Dispatched) -> tuple[Tensor, Event]:
        ep = self.experts.exchange
        if _has_streams():
            return ep.combine_async(results, got.route, weighted=False)
        return ep.combine(results, got.route, weighted=False), Event()

    def _compute(self, got: Dispatched) -> Tensor:
        try:
            results: Tensor = self.experts(got.rows, got.offsets, got.topk_weights)
        except Exception as error:  # out of memory, say: the peers must not wait for these rows
            self.experts.exchange._runtime.refuse(error, "MoE")
        return results

    def _run_shared(self, x: Tensor) -> Tensor | None:
        try:
            return None if self.shared_experts is None else self.shared_experts(x).to(x.dtype)
        except Exception as error:
            self.experts.exchange._runtime.refuse(error, "MoE")

    def _check_settings(self, exchange: Exchange, intermediate: int, router: Any, dtype: Any) -> None:
        choice("overflow", self.overflow, CHOICES["overflow"])
        if intermediate < 1:
            raise InvalidValue(f"intermediate is {intermediate}; it must be at least 1")
        if self.capacity is None and self.overflow == "drop":
            raise InvalidValue('overflow="drop" needs a capacity; pass one')
        if self.capacity is not None and self.capacity < 0:
            raise InvalidValue(f"capacity is {self.capacity}; it may not be negative")
        if self.use_arena and (self.overlap or self.capacity is not None):
            raise InvalidValue(f"use_arena does not go with {'overlap' if self.overlap else 'capacity'}; drop one")
        if router is not None and not isinstance(router, nn.Module):
            raise InvalidType(f"router is a {type(router).__name__}; pass a torch.nn.Module that returns a Routing")
        if router is None and exchange.topk > exchange.num_experts:
            raise InvalidValue(f"topk is {exchange.topk}, above the {exchange.num_experts} experts; lower it")
        if dtype is not None and dtype not in DTYPES:
            raise InvalidType(f"dtype is {dtype}; use torch.bfloat16, torch.float16 or torch.float32")

    def _dtype_of_rows(self, x: Any) -> torch.dtype:
        """Refuses what the router would fail on, which would leave the peers waiting."""
        ep, weights = self.experts.exchange, self.experts.down_proj
        if not isinstance(x, Tensor):
            ep._runtime.refuse(InvalidType(f"x is a {type(x).__name__}; pass a PyTorch tensor"), "MoE")
        if x.dim() == 0 or x.shape[-1] != ep.hidden:
            ep._runtime.refuse(InvalidValue(f"x has shape {list(x.shape)}; it must be [..., {ep.hidden}]"), "MoE")
        # FSDP may move and cast the weights only once the experts are called, and casts x whether or not it has them.
        is_as_used = not any(hasattr(each, "_is_fsdp_managed_module") for each in (self, self.experts))
        if x.device != weights.device and is_as_used:
            ep._runtime.refuse(
                InvalidValue(f"x is on {x.device}; move it to the layer's device, {weights.device}"), "MoE"
            )
        if x.dtype in DTYPES and torch.is_autocast_enabled(x.device.type):
            return torch.get_autocast_dtype(x.device.type)
        if x.dtype != weights.dtype and is_as_used:
            ep._runtime.refuse(
                InvalidType(f"x has dtype {x.dtype}; convert it to {weights.dtype}, or use autocast"), "MoE"
            )
        return x.dtype


def _shared(experts: Any, hidden: int, intermediate: int, device: Any, dtype: Any) -> nn.Module | None:
    if isinstance(experts, nn.Module):
        return experts
    if (count := integer("shared_experts", experts)) < 0:
        raise InvalidValue(f"shared_experts is {count}; it may not be negative")
    return SharedExpert(hidden, count * intermediate, device, dtype) if count else None


def _plus(out: Tensor, shared: Tensor | None) -> Tensor:
    return out if shared is None else out + shared


def _has_streams() -> bool:
    """A compiled graph runs on one stream."""
    return not torch.compiler.is_compiling()
