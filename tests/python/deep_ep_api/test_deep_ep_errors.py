"""`deep_ep` rewrites the library's messages into DeepEP's words. Each case fails if the original words change."""

import dataclasses
import functools
from pathlib import Path

import pytest
import torch

import deep_ep
import ferry
from support import internals
from support.deep_ep_v1 import NormalBatch, fails, low_latency_buffer, opened


def own_mistakes(me):
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=me.device)
    ids, weights = torch.tensor([[0], [1]], device=me.device), torch.ones(2, 1, device=me.device)
    with opened(low_latency_buffer(me)) as buffer:
        dispatch = functools.partial(buffer.low_latency_dispatch, x, use_fp8=False, num_experts=2)
        rows, _, handle, *_ = dispatch(ids, 4)
        combine = functools.partial(buffer.low_latency_combine, topk_idx=ids, topk_weights=weights, handle=handle)
        for words, call in {
            "low_latency_dispatch: topk_idx has dtype": lambda: dispatch(weights, 4),
            ": cumulative_local_expert_recv_stats has": lambda: dispatch(
                ids, 4, cumulative_local_expert_recv_stats=ids
            ),
            ": x_global_scale has": lambda: dispatch(ids, 4, use_nvfp4=True, x_global_scale=ids),
            "low_latency_combine: x has shape": lambda: combine(rows[:, :1]),
            ": src_signals or comp_signal has": lambda: combine(rows, overlap=True, src_signals=weights),
        }.items():
            with fails(me, buffer, (ferry.InvalidValue, ferry.InvalidType), words):
                call()
    with pytest.raises(RuntimeError, match="the buffer is closed"):
        dispatch(ids, 4)


def mistakes_together(me):
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=me.device)
    ids = torch.tensor([[0], [1]], device=me.device)
    with opened(low_latency_buffer(me)) as buffer:
        with fails(me, buffer, ferry.Mismatch, "disagree on ranks times num_max_dispatch_tokens_per_rank"):
            buffer.low_latency_dispatch(x, ids, 4 + me.rank, 2)
        with fails(me, buffer, ferry.Overflow, "Raise num_worst_tokens"):
            NormalBatch(me, tokens=(19,)).dispatch(buffer, num_worst_tokens=1)

    with opened(deep_ep.ElasticBuffer(me.group, 2 << 20, explicitly_destroy=True)) as buffer:
        dispatch = functools.partial(buffer.dispatch, x, ids, num_experts=2, num_max_tokens_per_rank=2, do_expand=True)
        with pytest.raises(ferry.Mismatch, match="disagree on the alignment"):
            dispatch(expert_alignment=1 + me.rank)
        rows, _, _, handle, _ = dispatch()
        edited = dataclasses.replace(handle, recv_src_metadata=handle.recv_src_metadata.float())
        with pytest.raises(ferry.InvalidType, match=r"combine: handle\.recv_src_metadata has dtype"):
            buffer.combine(rows, edited)
        with pytest.raises(ferry.InvalidValue, match="with the tokens that handle was made for"):
            buffer.dispatch(x[:1], handle=handle)
        if me.rank == 0:
            with pytest.raises(ferry.PeerLost, match="To go on, create a new buffer"):
                dispatch()


@pytest.mark.one_node
def test_a_ranks_own_mistake_names_deep_eps_argument(torch_ranks):
    torch_ranks.run(1, own_mistakes)


@pytest.mark.one_node
def test_so_do_the_errors_that_all_ranks_get(torch_ranks):
    torch_ranks.run(2, mistakes_together)


def test_the_library_still_has_the_words_that_are_hard_to_provoke():
    library = Path(internals.NATIVE_FILE).read_bytes()
    assert b"To go on, call take_back" in library
    assert b"the exchange that made the route" in library
