"""The handle of DeepEP's second API."""

from dataclasses import dataclass

from deep_ep._errors import InvalidType
from deep_ep._plan import Plan
from deep_ep._tensors import Tensor


@dataclass(eq=False, repr=False)
class EPHandle:
    """What a dispatch found. It serves any number of calls, on any buffer of the group, whatever is assigned to it."""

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
    """The route's first table, which also carries the rest of the plan."""
    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None


def plan_of(handle: object) -> Plan:
    plan = getattr(getattr(handle, "dst_buffer_slot_idx", None), "ferry_plan", None)
    if not isinstance(plan, Plan):
        raise InvalidType(f"handle is a {type(handle).__name__} with no plan; pass the EPHandle that dispatch returned")
    return plan
