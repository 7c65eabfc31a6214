"""The handle of DeepEP's second API."""

from dataclasses import dataclass
from typing import NamedTuple

from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._plan import Plan
from deep_ep._tensors import Tensor, shape_of, view
from deep_ep._watched import Watched, is_start_of
from ferry import _native


@dataclass(eq=False, repr=False)
class EPHandle:
    """The routing of one dispatch. It serves any number of calls, on any buffer of the group.

    Some frameworks edit a handle. Ferry honours two edits, both in a combine:

    - You may clear `do_expand`, and pass a row for each token.
    - In an expanded handle, you may rewrite `recv_src_metadata[:, 2:]`, which names each top-k slot's row. -1 means no
      row, and a row that `x` does not have is refused. With `allow_multiple_reduction=False`, the same slots must have
      rows as before.

    Any other change to `recv_src_metadata`, `topk_idx` or the two prefix sums fails on all ranks, in each call where
    DeepEP would read it. No value in a handle is trusted as a bound.

    A small kernel checks an expanded `recv_src_metadata` before the call. It finds a change made by any means, and on a
    GPU a later call raises the error. For the other tensors Ferry relies on PyTorch's version counter, which misses
    writes by your own kernels or through `.data`. It also misses a write to a `topk_idx` that the handle shares with
    you, if you made that tensor in inference mode or write it during a graph capture. After a missed write, rows still
    follow the route of the dispatch. A dispatch with a handle that is not expanded returns the ids that
    `recv_src_metadata` holds.

    Attributes:
        do_expand: Whether the rows are grouped by expert.
        num_experts: As in the dispatch.
        expert_alignment: As in the dispatch.
        num_max_tokens_per_rank: As in the dispatch.
        num_sms: The SM limit of the dispatch, which is the default for calls with this handle.
        topk_idx: `[tokens, topk]`, the ids that this rank sent.
        num_recv_tokens: The tokens received, or without CPU sync the most that can be.
        num_expanded_tokens: The rows of an expanded output, or without CPU sync the most that it can have.
        num_recv_tokens_per_expert_list: Each local expert's aligned count. It is empty without CPU sync.
        psum_num_recv_tokens_per_scaleup_rank: int32 `[ranks]`, the running total of the tokens from each rank.
        psum_num_recv_tokens_per_expert: int32 `[local_experts]`, the running total of the experts' rows.
        num_unaligned_recv_tokens_per_expert: int32 `[local_experts]`, the counts before alignment.
        recv_src_metadata: int32 `[received, 2 + topk]`. Two columns say where the token came from. The others hold each
            slot's row, or its local expert if the handle is not expanded, or -1.
        dst_buffer_slot_idx: An empty tensor that carries Ferry's route. Pass on this very tensor, not a copy.
        token_metadata_at_forward: None.
        channel_linked_list: None.
    """

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    dst_buffer_slot_idx: Tensor
    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None


class Kept(NamedTuple):
    """What `dst_buffer_slot_idx` carries."""

    plan: Plan
    source_stride: int
    for_all_calls: dict[str, Watched]
    for_dispatch: dict[str, Watched]

    def route_for(self, handle: EPHandle, expands: bool) -> _native.Route:
        """Only the device knows the table of an expanded handle to be sound, since callers write it with kernels."""
        route = self.plan.route if expands else self.plan.by_token()
        if not self.plan.is_expanded:
            return route
        table = self.plan.arrivals if is_start_of(handle.recv_src_metadata, self.plan.arrivals) else None
        given = view("handle.recv_src_metadata", handle.recv_src_metadata if table is None else table)
        return route.following(given, self.source_stride)

    def plan_for_dispatch(self, handle: EPHandle) -> Plan:
        """With the table that the device checks. A copy may stand in for one that the caller has changed."""
        table, own = handle.recv_src_metadata, self.plan.arrivals
        if not self.plan.is_expanded or is_start_of(table, own):
            return self.plan
        if shape_of("handle.recv_src_metadata", table, "tokens", "columns") != own.shape:
            raise InvalidValue(f"handle.recv_src_metadata has shape {list(table.shape)}; pass {list(own.shape)}")
        return self.plan._replace(arrivals=table)


def keep_plan(handle: EPHandle, plan: Plan, ids: Tensor) -> None:
    """`ids` is the dispatch's own copy of them."""

    def watch(*names: str) -> dict[str, Watched]:
        return {name: Watched(f"handle.{name}", getattr(handle, name)) for name in names}

    always = watch("psum_num_recv_tokens_per_scaleup_rank", *(() if plan.is_expanded else ["recv_src_metadata"]))
    always["topk_idx"] = Watched("handle.topk_idx", handle.topk_idx, None if ids is handle.topk_idx else ids)
    kept = Kept(plan, handle.num_max_tokens_per_rank, always, watch("psum_num_recv_tokens_per_expert"))
    handle.dst_buffer_slot_idx.ferry_plan = kept  # type: ignore[attr-defined]


def kept_in(handle: EPHandle, dispatches: bool) -> Kept:
    kept = getattr(getattr(handle, "dst_buffer_slot_idx", None), "ferry_plan", None)
    if not isinstance(kept, Kept):
        raise InvalidType(f"handle is a {type(handle).__name__} with no plan; pass the EPHandle that dispatch returned")
    for name, watched in (kept.for_all_calls | kept.for_dispatch if dispatches else kept.for_all_calls).items():
        watched.check(getattr(handle, name))
    return kept
