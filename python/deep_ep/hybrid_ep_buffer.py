"""`HybridEPBuffer`, the API of DeepEP's `hybrid-ep` branch."""

import dataclasses
from typing import Any, NamedTuple

import torch
from ferry._native import MAX_EXPERTS, MAX_TOPK

import ferry
from deep_ep._buffer_runtime import BufferRuntime, SleepingBuffer, agree, collective, ferry_group
from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._hybrid_config import APP_TOKEN_DATA_TYPE, Configurer, HybridEpConfigInstance
from deep_ep._hybrid_routes import DenseRoute, ListedRoute, Permuted, TokenRoute, on_host
from deep_ep._scope import ROWS, SCALES, BufferScope
from deep_ep._tensors import Payload, Tensor, check_readable, count, shape_of
from deep_ep._watched import Watched, counting_changes
from ferry._runtime.stream_scope import new_communication_stream

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]

Handle = tuple[Any, ...]

_OWN_NAMES = {"x": "hidden"}
_ROUTE_FIELD = 2
_FIRST_WIDTH = 8


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Converts top-k ids and weights to a routing map and dense weights.

    Args:
        topk_idx: `[tokens, topk]`. An id out of range, such as -1, selects no expert.
        topk_weights: `[tokens, topk]`, or None. The weights of a repeated id are added with one rounding.
        num_of_tokens: The number of tokens.
        num_of_experts: The number of experts on all ranks together.

    Returns:
        The map, bool `[tokens, experts]`, and the weights, float32 `[tokens, experts]` or None.
    """
    columns = torch.where(topk_idx < 0, num_of_experts, topk_idx.long()).clamp(max=num_of_experts)
    shape = num_of_tokens, num_of_experts + 1
    routing_map = columns.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)[:, :-1].contiguous()
    if topk_weights is None:
        return routing_map, None
    # A GPU adds in any order, which in float32 would show in the last bit.
    sums = columns.new_zeros(shape, dtype=torch.float64).scatter_add_(1, columns, topk_weights.double())
    return routing_map, sums[:, :-1].float().contiguous()


def _payload(hidden: Any, scaling_factor: Any) -> Payload:
    shape_of("hidden", hidden, "tokens", "hidden")
    return Payload(hidden if scaling_factor is None or hidden.element_size() > 1 else (hidden, scaling_factor))


def _checked_map(hidden: Tensor, ids: Any, weights: Any, experts: int) -> tuple[Tensor, Tensor | None]:
    shape = shape_of("topk_idx", ids, "tokens", "topk")
    if ids.is_floating_point() or ids.dtype == torch.bool or shape[0] != len(hidden) or ids.device != hidden.device:
        raise InvalidValue(
            f"topk_idx is {ids.dtype} {list(shape)} on {ids.device}; pass integers for each row of hidden, beside it"
        )
    if weights is not None and (shape_of("topk_weights", weights, "tokens", "topk"), weights.device) != (
        shape,
        ids.device,
    ):
        raise InvalidValue(
            f"topk_weights has shape {list(weights.shape)} on {weights.device}; it must be like topk_idx"
        )
    return indices_to_map(ids, weights, len(ids), experts)


def _probs_along(experts: int, hidden: Tensor, probs: Any, routing_map: Any, ids: Any, weights: Any) -> Tensor | None:
    """For a dispatch with a handle."""
    if probs is None and routing_map is None and weights is not None:
        probs = _checked_map(hidden, ids, weights, experts)[1]
    return _checked_probs(probs, len(hidden), experts)


def _token_counts(hidden: Tensor, num_of_tokens_per_rank: Any) -> tuple[int, tuple[int, ...]]:
    """The tokens a rank that a handle reports, and the field with this rank's own, which only that argument adds."""
    if num_of_tokens_per_rank is None:
        return len(hidden), ()
    most = count("num_of_tokens_per_rank", num_of_tokens_per_rank)
    if most < len(hidden):
        raise InvalidValue(f"num_of_tokens_per_rank is {most}, and hidden has {len(hidden)} tokens; raise it")
    return most, (len(hidden),)


class _Kept(NamedTuple):
    """A handle's third field. The route's tables are not among the tensors, where a caller could change them."""

    route: Any
    watched: dict[int, Watched]


def _handle_of(route: Any, *fields: Any, watches: tuple[int, ...]) -> Handle:
    """`fields` are those from the fourth on. DeepEP's kernels read the ones that `watches` numbers."""
    watched = {field: Watched(f"handle[{field}]", fields[field - _ROUTE_FIELD - 1]) for field in watches}
    return fields[1].new_empty(0), fields[1].new_empty(0), _Kept(route, watched), *fields


def _route_in(handle: Any, kind: Any, call: str) -> Any:
    kept = handle[_ROUTE_FIELD] if isinstance(handle, tuple | list) and len(handle) > _ROUTE_FIELD else None
    if not isinstance(kept, _Kept) or not isinstance(kept.route, kind) or len(handle) <= max(kept.watched):
        raise InvalidType(f"handle is not one of {call}; pass the tuple that {call} returned")
    for field, watched in kept.watched.items():
        watched.check(handle[field])
    return kept.route


def _checked_probs(probs: Any, *shape: int) -> Tensor | None:
    if probs is None:
        return None
    if isinstance(probs, Tensor) and probs.numel() == shape[0] == 0:
        probs = probs.reshape(shape)
    if not isinstance(probs, Tensor) or probs.dtype != torch.float32 or probs.shape != shape:
        got = f"{probs.dtype} {list(probs.shape)}" if isinstance(probs, Tensor) else f"a {type(probs).__name__}"
        raise InvalidValue(f"probs is {got}; pass float32 {list(shape)}")
    check_readable("probs", probs)
    return probs


class HybridEPBuffer(SleepingBuffer):
    """The API of DeepEP's `hybrid-ep` branch, in which a map gives each token's experts.

    Creating a buffer is collective. Calls run on the current stream. They may bring any sizes, and ranks may differ in
    their numbers of tokens. The constructor's sizes are only reported back, in `configurer.buffer_config`. Ferry
    ignores the tuning arguments that are not listed here.

    Across nodes, a combine first adds up each node's terms, although the buffer reports one NVLink domain.

    A handle has 7 fields, or 11 with permutation. Fields 0 to 2 are Ferry's own, and with permutation so are 4 and 5.
    Calls refuse a handle in which field 3 (the number of received tokens) or 4 (the local routing map) has changed.
    With permutation, they check field 3, field 6 (the row map) and field 7 (the tokens for each expert). The check uses
    PyTorch's version counter, which misses writes by your own kernels or through `.data`.

    Args:
        group: A `torch.distributed` group of any backend, or a `ferry.Group`.
        hidden_dim: The width of a row.
        max_num_of_tokens_per_rank: The buffer reports the largest value that any rank gave.
        num_local_experts: The same on all ranks.
        use_fp8: Whether the rows are FP8.
        num_sms_dispatch_api: The most SMs that a dispatch uses.
        num_sms_combine_api: The most SMs that a combine uses.
    """

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        members = ferry_group(group)
        self.group = group
        self.rank = self.local_rank = members.rank
        self.group_size = self.num_of_hybrid_ep_ranks_per_nvlink_domain = members.size
        self.node_rank, self.num_of_nodes = 0, 1

        def settings() -> dict[str, Any]:
            self._dispatch_sms = count("num_sms_dispatch_api", num_sms_dispatch_api or 0) or None
            self._combine_sms = count("num_sms_combine_api", num_sms_combine_api or 0) or None
            self.configurer = Configurer(HybridEpConfigInstance(num_of_ranks_per_node=members.size))
            self.update_template_config(hidden_dim, max_num_of_tokens_per_rank, num_local_experts, None, use_fp8)
            return {"num_local_experts": self.configurer.buffer_config.num_of_experts_per_rank}

        agree(members, "HybridEPBuffer", settings)
        # Callers compare their batches with this size to decide on a new buffer, which no rank may do alone.
        sizes = members.all_gather(b"%d" % self.configurer.buffer_config.max_num_of_tokens_per_rank)
        self.update_template_config(num_of_tokens_per_rank=max(map(int, sizes)))
        self.runtime = self._runtime = BufferRuntime(members, new_communication_stream)
        # The most experts that a token of any rank has had. All ranks raise it together.
        self._width = _FIRST_WIDTH
        self._may_have_failed = False

    def update_template_config(
        self,
        hidden_dim: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        num_local_experts: int | None = None,
        pad_multiple: int | None = None,
        use_fp8: bool | None = None,
        fuse_permute_dispatch: bool = False,
        **kwargs: Any,
    ) -> HybridEpConfigInstance:
        """Returns a config with these sizes, and raises those in `configurer.buffer_config`. No call is affected."""
        largest = self.configurer.buffer_config
        config = dataclasses.replace(largest, pad_multiple=pad_multiple or 1)
        for field, size in (
            ("hidden_dim", hidden_dim),
            ("max_num_of_tokens_per_rank", num_of_tokens_per_rank),
            ("num_of_experts_per_rank", num_local_experts),
        ):
            if size is not None:
                setattr(config, field, count(field, size))
                setattr(largest, field, max(getattr(config, field), getattr(largest, field)))
        if use_fp8 is not None:
            config.token_data_type = APP_TOKEN_DATA_TYPE.UINT8 if use_fp8 else APP_TOKEN_DATA_TYPE.UINT16
            largest.token_data_type = config.token_data_type
        vars(config).update(kwargs)
        return config

    def empty_jit_cache(self) -> None:
        """Does nothing, because Ferry does not compile these kernels at run time."""

    @collective("_runtime", _OWN_NAMES)
    def dispatch(
        self,
        hidden: Tensor,
        scaling_factor: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts: int | None = None,
        probs: Tensor | None = None,
        routing_map: Tensor | None = None,
        num_dispatched_tokens_tensor: Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: Handle | None = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Handle]:
        """Sends one copy of each token to every rank that holds one of its experts. Collective.

        Give the routing as `routing_map`, as `topk_idx` with `num_of_experts`, or as a `handle`. A token may go to at
        most 32 ranks. The map and `probs` travel in calls of their own.

        Args:
            hidden: `[tokens, hidden]`.
            scaling_factor: `[tokens, scales]`. It is sent only with one-byte rows.
            topk_idx: `[tokens, topk]`, as `indices_to_map` takes it.
            topk_weights: `[tokens, topk]`. Ignored if `probs` or `routing_map` is given.
            num_of_experts: The number of experts on all ranks together. The ranks must divide it.
            probs: float32 `[tokens, experts]`.
            routing_map: bool `[tokens, experts]`.
            num_dispatched_tokens_tensor: Ignored.
            num_dispatched_tokens: Ignored.
            handle: That of an earlier `dispatch`, to send `hidden` the same way.
            num_of_tokens_per_rank: Never needed, and changes no row. It must be at least `tokens`. It adds a field to
                the handle, after the config, which holds `tokens`.

        Returns:
            The rows `[received, hidden]`, their probs `[received, experts]` or None, their scales `[received, scales]`
            or None, and the handle.
        """
        with BufferScope(self._runtime, hidden) as scope, counting_changes(), torch.no_grad():
            scope.num_sms = self._dispatch_sms
            payload = _payload(hidden, scaling_factor)
            if handle is not None:
                route = _route_in(handle, TokenRoute, "dispatch")
                probs = _probs_along(route.experts, hidden, probs, routing_map, topk_idx, topk_weights)
                rows, scales = scope.dispatch_along(payload, route.route)
            else:
                routing_map, probs = self._routing(hidden, routing_map, probs, topk_idx, topk_weights, num_of_experts)
                tokens, own_tokens = _token_counts(hidden, num_of_tokens_per_rank)
                config = self._config_for(hidden, tokens, routing_map, None)
                route = TokenRoute(scope, payload, routing_map)
                rows, scales = scope.outputs[ROWS], scope.outputs[SCALES]
                spare = max(0, tokens * self.group_size - len(rows))
                local_map = torch.nn.functional.pad(route.local_map(scope, routing_map), (0, 0, 0, spare))
                arrived = on_host([len(rows)], torch.int32, scope)
                handle = _handle_of(route, arrived, local_map, tokens, config, *own_tokens, watches=(3, 4))
            return rows.view(hidden.dtype), None if probs is None else route.send(scope, probs), scales, handle

    @collective("_runtime", _OWN_NAMES)
    def combine(
        self, hidden: Tensor, probs: Tensor | None = None, handle: Handle | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each row to the rank that its token came from, and adds up each token's rows. Collective.

        Args:
            hidden: `[received, hidden]`, in the order of the dispatch.
            probs: float32 `[received, experts]`. These are added up like the rows. They do not multiply them.
            handle: From `dispatch`.

        Returns:
            The sums `[tokens, hidden]`, and the summed probs `[tokens, experts]` or None.
        """
        with BufferScope(self._runtime, hidden) as scope:
            scope.num_sms = self._combine_sms
            route: TokenRoute = _route_in(handle, TokenRoute, "dispatch")
            probs = _checked_probs(probs, route.route.rows, route.experts)
            combined = route.combine(scope, hidden)
            return combined, None if probs is None else route.combine(scope, probs)

    @collective("_runtime", _OWN_NAMES)
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Handle]:
        """Sends each token to each of its experts, and groups the received rows by expert. Collective.

        The rows, the scales and the routing are given as in `dispatch`. Ferry ignores `use_fp8`,
        `fuse_permute_dispatch` and `num_dispatched_tokens`.

        If a token has more than 32 experts, a blocking call permutes the rows with PyTorch, which is slower. A
        `non_blocking` call then gives NaN, and a later call raises `Overflow`.

        Args:
            num_of_experts_per_rank: If given, it must agree with the routing.
            num_permuted_tokens: The rows of the output, by default as many as are needed. A blocking call refuses too
                few. With `handle`, it may leave out the rows after the last one in use. The host then waits, so the
                call cannot be captured in a graph.
            pad_multiple: Pads each expert's rows with zeros to a multiple of this.
            handle: That of an earlier `dispatch_with_permute`, to send `hidden` the same way.
            non_blocking: The host does not wait for the counts. It needs a `num_permuted_tokens` that is a multiple of
                `pad_multiple`. Rows beyond that number are dropped, and the overflow flag, always `handle[-1]`, is set.
            use_host_meta: If given, it overrides `non_blocking`, and has the opposite meaning.

        Returns:
            A tuple of five.

            - The rows, `[rows, hidden]`.
            - Their probs, float32 `[rows]`, or None.
            - Their scales, `[rows, scales]`, or None.
            - The padded counts, int64 `[local_experts]`, on the CPU if the call blocks. With `handle` this is None.
            - The handle.
        """
        with BufferScope(self._runtime, hidden) as scope, counting_changes(), torch.no_grad():
            scope.num_sms = self._dispatch_sms
            payload = _payload(hidden, scaling_factor)
            rows = None if num_permuted_tokens is None else count("num_permuted_tokens", num_permuted_tokens, -1)
            rows = None if rows == -1 else rows
            if handle is not None:
                known = _route_in(handle, ListedRoute | DenseRoute, "dispatch_with_permute")
                probs = _probs_along(known.experts, hidden, probs, routing_map, topk_idx, topk_weights)
                got = known.dispatch(scope, payload, probs, rows)
                return got.rows.view(hidden.dtype), got.probs, got.scales, None, handle

            multiple = count("pad_multiple", pad_multiple or 1, 1)
            blocks = not non_blocking if use_host_meta is None else bool(use_host_meta)
            if not blocks and (rows is None or rows % multiple != 0):
                raise InvalidValue(
                    f"non_blocking needs a num_permuted_tokens that is a multiple of {multiple}; pass one"
                )
            listed = routing_map is None
            routing_map, probs = self._routing(hidden, routing_map, probs, topk_idx, topk_weights, num_of_experts)
            tokens, own_tokens = _token_counts(hidden, num_of_tokens_per_rank)
            config = self._config_for(hidden, tokens, routing_map, multiple)
            if num_of_experts_per_rank not in (None, config.num_of_experts_per_rank):
                raise InvalidValue(
                    f"num_of_experts_per_rank is {num_of_experts_per_rank}, and the routing has "
                    f"{config.num_of_experts_per_rank} for each rank; drop it"
                )
            width = topk_idx.shape[1] if listed and topk_idx is not None else None
            route, got = self._plan_permutation(scope, payload, routing_map, probs, width, multiple, rows, blocks)
            places = route.places(tokens * self.group_size)
            unfilled = torch.empty_like(places, dtype=torch.bool)
            tensors = route.arrived, unfilled, places.new_empty(0), places, route.counts
            handle = _handle_of(route, *tensors, tokens, config, *own_tokens, route.overflow, watches=(3, 6, 7))
            return got.rows.view(hidden.dtype), got.probs, got.scales, route.padded_counts, handle

    @collective("_runtime", _OWN_NAMES)
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the experts' rows to their tokens' ranks, and adds up each token's rows. Collective.

        Args:
            hidden: `[rows, hidden]`, in the order of the dispatch. It may leave out the rows after the last one in use.
                The host then waits, so the call cannot be captured in a graph.
            probs: float32 `[rows]`. Each goes back to its token and expert, and multiplies nothing. A rank with no rows
                gets its tokens' probs even if it passes None.
            handle: From `dispatch_with_permute`.
            pad_multiple: Ignored.
            fuse_unpermute_combine: Ignored.
            num_dispatched_tokens: Ignored.

        Returns:
            The sums `[tokens, hidden]`, and the probs `[tokens, experts]` or None.
        """
        with BufferScope(self._runtime, hidden) as scope, torch.no_grad():
            scope.num_sms = self._combine_sms
            route: ListedRoute | DenseRoute = _route_in(handle, ListedRoute | DenseRoute, "dispatch_with_permute")
            probs = _checked_probs(probs, shape_of("hidden", hidden, "rows", "hidden")[0])
            return route.combine(scope, hidden, probs)

    def _routing(
        self, hidden: Tensor, routing_map: Any, probs: Any, ids: Any, weights: Any, experts: Any
    ) -> tuple[Tensor, Tensor | None]:
        if routing_map is None:
            shape_of("routing_map or topk_idx", ids, "tokens", "topk")
            experts = count("num_of_experts", experts, 1, MAX_EXPERTS)
            routing_map, scattered = _checked_map(hidden, ids, weights if probs is None else None, experts)
            probs = scattered if probs is None else probs
        tokens, experts = shape_of("routing_map", routing_map, "tokens", "experts")
        if routing_map.dtype != torch.bool or tokens != len(hidden) or experts % self.group_size != 0:
            raise InvalidValue(
                f"routing_map is {routing_map.dtype} {list(routing_map.shape)}; pass a bool for each of the "
                f"{len(hidden)} tokens and each expert, with as many experts on each of the {self.group_size} ranks"
            )
        return routing_map, _checked_probs(probs, tokens, experts)

    def _config_for(
        self, hidden: Tensor, tokens: int, routing_map: Tensor, multiple: int | None
    ) -> HybridEpConfigInstance:
        local_experts = routing_map.shape[1] // self.group_size
        return self.update_template_config(hidden.shape[1], tokens, local_experts, multiple, hidden.element_size() == 1)

    def _plan_permutation(
        self,
        scope: BufferScope,
        payload: Payload,
        routing_map: Tensor,
        probs: Tensor | None,
        known_width: int | None,
        multiple: int,
        rows: int | None,
        blocks: bool,
    ) -> tuple[ListedRoute | DenseRoute, Permuted]:
        """Narrow lists are planned sooner. A call that blocks can find out that they were too narrow."""
        experts = routing_map.shape[1]
        if blocks and self._may_have_failed:
            self._runtime.exchange.check()  # or that call's overflow would pass for this one's
        self._may_have_failed = not blocks
        while (width := min(experts, known_width or (self._width if blocks else MAX_TOPK))) <= MAX_TOPK or not blocks:
            route = ListedRoute(scope, routing_map, probs, min(width, MAX_TOPK))
            try:
                return route, route.plan_and_dispatch(scope, payload, multiple, rows, blocks)
            except ferry.Overflow as error:
                if not blocks or known_width or "chose more than" not in str(error):
                    raise
                self._width *= 2
        scope.reshape, self._width = None, MAX_TOPK
        by_token = TokenRoute(scope, payload, routing_map)
        received = scope.outputs[ROWS], scope.outputs[SCALES]
        dense = DenseRoute(scope, by_token, routing_map, multiple)
        return dense, dense.permute(scope, received, probs, rows)
