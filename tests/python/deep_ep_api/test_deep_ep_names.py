"""What callers of the newest DeepEP ask of the package, apart from dispatch and combine themselves."""

import pytest
import torch

import deep_ep
import hybrid_ep_cpp
from support.ranks import nodes_of

pytestmark = pytest.mark.sanitized_on_one_node


def test_alignments_and_token_types():
    assert deep_ep.get_num_rdma_alignment() == deep_ep._C.get_num_rdma_alignment() == 64
    assert (deep_ep.get_num_tma_alignment(), deep_ep.get_num_allocation_alignment()) == (32, 2 << 20)
    assert (hybrid_ep_cpp.UINT8.name, hybrid_ep_cpp.UINT16.name) == ("UINT8", "UINT16")


def domains(me):
    physical = (2, 1) if max(nodes_of(2)) else (1, 2)
    assert deep_ep.get_logical_domain_size(me.group, None) == physical
    plan = deep_ep.BufferAllocator()
    plan.allocate(8, torch.float32)
    options = {"lb_allocation_plan_or_num_bytes": plan, "allow_hybrid_mode": False, "explicitly_destroy": True}
    buffer = deep_ep.EPBuffer(me.group, 2 << 20, **options)
    assert (deep_ep.get_physical_domain_size(buffer), deep_ep.get_logical_domain_size(buffer)) == (physical, (1, 2))
    assert buffer.num_lb_bytes == 2 << 20
    assert buffer.context is buffer.main_context is not None
    buffer.destroy()
    assert buffer.context is buffer.main_context is None


@pytest.mark.one_spread
def test_a_buffer_stands_for_its_group_in_the_domain_sizes(torch_ranks):
    torch_ranks.run(2, domains)


def no_scales(me):
    x = torch.full((1, 16), 1 + me.rank, dtype=torch.bfloat16, device=me.device)
    ids = torch.tensor([[0, 1]], device=me.device)
    first, second = deep_ep.Buffer(me.group), deep_ep.ElasticBuffer(me.group, num_max_tokens_per_rank=1, hidden=16)
    per_rank, _, per_expert, in_rank, _ = first.get_dispatch_layout(ids, 2)
    rows, *_, handle, _ = first.dispatch((x, None), None, per_rank, None, in_rank, per_expert)
    for each in rows, first.dispatch((x, None), handle)[0], second.dispatch((x, None), ids, num_experts=2)[0]:
        assert each[:, 0].tolist() == [1, 2]


@pytest.mark.one_node("it tests how an argument is taken")
def test_a_pair_with_no_scales_is_its_tensor(torch_ranks):
    torch_ranks.run(2, no_scales)
