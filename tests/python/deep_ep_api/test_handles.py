"""A change to a tensor of a `deep_ep` handle is followed or refused, and never leads a call outside its tensors."""

import contextlib

import pytest
import torch

import deep_ep
import ferry
from support import elastic_trips, internals
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened
from support.deep_ep_v2 import finish
from support.elastic_trips import MODES, RANKS, Trip, batch
from support.faults import blames

FAR = 1 << 28


def refused_by(me, culprit, words):
    return blames(ferry.InvalidValue if me.rank == culprit else ferry.PeerRefused, [culprit], words)


def summed_by_the_caller(me, syncs, in_inference):
    """As LightLLM's prefill: each token's rows are summed first, and the table then names only that sum."""
    with elastic_trips.opened(me) as buffer, torch.inference_mode(in_inference):
        trip = Trip(me, buffer, batch(3, alignment=8), do_expand=True, do_cpu_sync=syncs).dispatch()
        trip.draw_results(weighted=False)
        sums = me.put(trip.routing.sum_on_each_rank(trip.results)[me.rank])
        followed_by_others = torch.full((len(sums) + 500, trip.hidden), 1000, dtype=sums.dtype, device=me.device)
        x = followed_by_others[: len(sums)].copy_(sums)
        table = trip.handle.recv_src_metadata.data  # as a kernel writes it, unseen by PyTorch
        table[:, 2:] = -1
        table[:, 2] = torch.arange(len(table))
        trip.check_combined(*trip.call("combine", x, trip.handle))

        trip.handle.recv_src_metadata = table[: len(sums)].clone()
        trip.handle.recv_src_metadata[:, 2:] = -1
        assert not trip.call("combine", x[:0], trip.handle)[0].any()


@pytest.mark.parametrize(("syncs", "in_inference"), [(True, True), (False, False)])
def test_an_expanded_combine_takes_its_rows_from_the_handles_table(torch_ranks, syncs, in_inference):
    torch_ranks.run(RANKS, summed_by_the_caller, syncs, in_inference)


def unexpanded_by_the_caller(me):
    with elastic_trips.opened(me) as buffer:
        trip = Trip(me, buffer, batch(4), do_expand=True).dispatch()
        trip.expands = trip.handle.do_expand = False
        trip.combine()
        other = Trip(me, buffer, batch(5)).dispatch()
        other.handle.do_expand = me.rank == 2
        with refused_by(me, 2, "do_expand"):
            other.buffer.combine(other.draw_results()[0], other.handle)
            finish(buffer)


def test_a_combine_follows_do_expand_where_it_can(torch_ranks):
    torch_ranks.run(RANKS, unexpanded_by_the_caller)


@contextlib.contextmanager
def changed(tensor, index, value):
    before = tensor[index].clone()
    tensor[index] = value
    yield
    tensor[index] = before


def bad_tables(me, sums_on_each_rank):
    with elastic_trips.opened(me, allow_multiple_reduction=sums_on_each_rank) as buffer:
        trip = Trip(me, buffer, batch(6, holes=0), do_expand=True).dispatch()
        handle, (x, _, _), (rows, _) = trip.handle, trip.draw_results(), trip.draw()
        table, used = handle.recv_src_metadata.data, 2 + int(trip.side.kept[0].argmax())

        def combine():
            buffer.combine(x, handle)

        def dispatch_with_weights():
            buffer.dispatch(rows, None, torch.ones(len(rows), 5, device=me.device), handle=handle, do_expand=True)

        edits = [(combine, used, len(x), "x has too few rows"), (combine, used, FAR, "x has too few rows")]
        edits += [(combine, 0, FAR, "has been changed"), (combine, 1, -5, "has been changed")]
        edits += [(dispatch_with_weights, used, FAR, "has been changed")]
        edits += [] if sums_on_each_rank else [(combine, used, -1, "has been changed")]
        for turn, (call, column, value, words) in enumerate(edits):
            culprit = turn % me.size
            edit = changed(table, (0, column), value) if me.rank == culprit else contextlib.nullcontext()
            with edit, refused_by(me, culprit, words):
                call()
                finish(buffer)
            trip.combine()

        handle.recv_src_metadata = table[: 1 if me.rank == 0 else None].clone()
        with refused_by(me, 0, "has been changed"):
            combine()
            finish(buffer)


@pytest.mark.parametrize("sums_on_each_rank", [True, False])
def test_a_table_that_cannot_be_followed_is_refused_on_every_rank(torch_ranks, sums_on_each_rank):
    torch_ranks.run(RANKS, bad_tables, sums_on_each_rank)


def restored_from_a_copy(me):
    with elastic_trips.opened(me) as buffer:
        trip = Trip(me, buffer, batch(6), do_expand=True, do_cpu_sync=False).dispatch()
        handle, (rows, _) = trip.handle, trip.draw()
        weights = torch.arange(5.0 * len(rows), device=me.device).reshape(-1, 5) + 1

        def results():
            _, _, by_row, _, _ = buffer.dispatch(rows, None, weights, handle=handle, do_expand=True)
            _, ids, _, _, _ = buffer.dispatch(rows, handle=handle)
            finish(buffer)
            return by_row.tolist(), ids.tolist()

        before, table = results(), handle.recv_src_metadata
        handle.recv_src_metadata = table.clone()
        table[:, 2:] = 0
        handle.psum_num_recv_tokens_per_expert.data.zero_()
        assert results() == before

        assert handle.recv_src_metadata[-1, 0] == -1
        handle.recv_src_metadata[-1, 2] += me.rank == 1
        with refused_by(me, 1, "has been changed"):
            results()


def test_a_dispatch_goes_by_the_table_that_the_handle_has_now(torch_ranks):
    torch_ranks.run(RANKS, restored_from_a_copy)


def other_fields(me, in_inference):
    fields = ["topk_idx", "psum_num_recv_tokens_per_scaleup_rank", "recv_src_metadata"]
    with elastic_trips.opened(me) as buffer, torch.inference_mode(in_inference):
        for turn, name in enumerate(fields):
            trip = Trip(me, buffer, batch(turn), **MODES[turn % 2]).dispatch()
            tensor = getattr(trip.handle, name)
            setattr(trip.handle, name, tensor.clone())
            trip.combine()
            for edited in (getattr(trip.handle, name), tensor):
                setattr(trip.handle, name, edited)
                if me.rank == 1:
                    edited += 1
                with refused_by(me, 1, f"handle.{name} has been changed"):
                    buffer.combine(trip.draw_results()[0], trip.handle)
                    finish(buffer)

        trip = Trip(me, buffer, batch(7), do_expand=True).dispatch()
        trip.handle.dst_buffer_slot_idx.fill_(FAR)
        if me.rank == 0:
            trip.handle.psum_num_recv_tokens_per_expert.zero_()
        trip.combine()
        with refused_by(me, 0, "psum_num_recv_tokens_per_expert has been changed"):
            buffer.dispatch(trip.draw()[0], handle=trip.handle)
            finish(buffer)


@pytest.mark.parametrize("in_inference", [False, True])
def test_other_changes_to_an_ep_handle_are_refused_and_equal_copies_are_not(torch_ranks, in_inference):
    torch_ranks.run(RANKS, other_fields, in_inference)


def ids_in_a_shared_buffer(me):
    with elastic_trips.opened(me, deep_ep.EPBuffer) as buffer:
        trip = Trip(me, buffer, batch(8))
        ids = trip.plan()["topk_idx"]
        both = torch.cat([ids, ids])
        trip.dispatch(topk_idx=both[: len(ids)])
        both[len(ids) :] = 0  # the next batch's
        trip.combine()
        both[0, 0] += me.rank == 2
        with refused_by(me, 2, "topk_idx has been changed"):
            buffer.combine(trip.draw_results()[0], trip.handle)
            finish(buffer)


def test_the_callers_own_ids_are_refused_only_if_their_values_have_changed(torch_ranks):
    torch_ranks.run(RANKS, ids_in_a_shared_buffer)


def shared_ids_in_a_graph(me):
    with elastic_trips.opened(me, deep_ep.EPBuffer) as buffer:
        x = torch.ones(2, 256, dtype=torch.bfloat16, device=me.device)
        both = torch.zeros(4, 1, dtype=torch.int64, device=me.device)

        def layer():
            sizes = {"num_experts": me.size, "num_max_tokens_per_rank": 2}
            rows, _, _, handle, _ = buffer.dispatch(x, both[:2], do_cpu_sync=False, **sizes)
            both[2:].zero_()  # the next batch's
            return buffer.combine(rows, handle)[0]

        layer()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer()
        graph.replay()
        assert torch.equal(out, x)


def test_nor_are_they_refused_in_a_capture(cuda_ranks):
    cuda_ranks.run(RANKS, shared_ids_in_a_graph)


def normal_handles(me):
    with opened(deep_ep.Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(700, 30, 26)).run(buffer)
        original = batch.handle
        for turn, (field, index, value) in enumerate(
            [(0, (0, 0), FAR), (1, ..., FAR), (1, ..., -FAR), (2, ..., FAR), (2, 5, 1), (3, -1, FAR), (5, -1, FAR)]
        ):
            culprit = turn % me.size
            batch.handle = handle = tuple(each.clone() for each in original) if turn % 2 else original
            kind = ferry.InvalidValue if me.rank == culprit else ferry.PeerRefused
            if field == 2 and index == 5:
                value += int(handle[2][5])
            with changed(handle[field].data, index, value) if me.rank == culprit else contextlib.nullcontext():
                with fails(me, buffer, kind, "handle has been changed", [culprit]):
                    batch.combine(buffer)
                with fails(me, buffer, kind, "handle has been changed", [culprit]):
                    buffer.dispatch(batch.x, handle)
            batch.combine(buffer)
            batch.verify_combine()

        batch.handle = handle = original
        if me.rank == 1:
            handle[4].logical_not_()
        batch.combine(buffer)  # DeepEP's does not read it either
        batch.verify_combine()
        with fails(me, buffer, ferry.Mismatch if me.rank != 1 else ferry.InvalidValue, "has been changed", [1]):
            buffer.dispatch(batch.x, handle)

        shorter = (*handle[:3], handle[3][:-1], *handle[4:])
        with fails(me, buffer, ferry.Mismatch if me.rank != 0 else ferry.InvalidValue, "has been changed", [0]):
            buffer.combine(*((batch.answers[:-1], shorter) if me.rank == 0 else (batch.answers, handle)))


def test_any_change_to_a_normal_handle_or_to_a_copy_of_one_is_refused(torch_ranks):
    torch_ranks.run(3, normal_handles)


def low_latency_handles(me, in_inference):
    with opened(low_latency_buffer(me)) as buffer, torch.inference_mode(in_inference):
        for turn, change in enumerate(
            [
                lambda handle: (handle[0].add_(1), *handle[1:]),
                lambda handle: (handle[0], handle[1].zero_(), *handle[2:]),
                lambda handle: (handle[0], torch.zeros_like(handle[1]), *handle[2:]),
                lambda handle: (handle[0][1:], *handle[1:]),
            ]
        ):
            batch, culprit = LowLatencyBatch(me, turn).run(buffer), turn % me.size
            with fails(me, buffer, ferry.Error, "has been changed", [culprit]):
                batch.combine(buffer, handle=change(batch.handle) if me.rank == culprit else batch.handle)


@pytest.mark.parametrize("in_inference", [False, True])
def test_a_change_to_a_low_latency_handle_is_refused(torch_ranks, in_inference):
    torch_ranks.run(3, low_latency_handles, in_inference)


def handles_of_two_buffers(me):
    with opened(low_latency_buffer(me)) as first, opened(low_latency_buffer(me)) as second:
        for kind, options in [(NormalBatch, {}), (LowLatencyBatch, {}), (LowLatencyBatch, {"return_recv_hook": True})]:
            batches = [kind(me, seed, tokens=(7, 8)) for seed in range(2)]
            for each, buffer in zip(batches, (first, second), strict=True):
                each.dispatch(buffer)
            own = batches[me.rank]
            for buffer in (first, second):
                with fails(me, buffer, ferry.Mismatch, "the buffer that made the handle"):
                    own.combine(buffer, **options)
                    if options:
                        own.hook()
                for each in batches:
                    each.combine(buffer)
                    each.verify()

    with elastic_trips.opened(me) as first, elastic_trips.opened(me) as second:
        trips = [Trip(me, each, batch(seed, (9, 9))).dispatch() for seed, each in enumerate((first, second))]
        own = trips[me.rank]
        with blames(ferry.Mismatch, [1], "the buffer that made the handle"):
            first.combine(own.draw_results()[0], own.handle)
            finish(first)


def test_ranks_with_the_handles_of_two_buffers_get_a_mismatch(torch_ranks):
    torch_ranks.run(2, handles_of_two_buffers)


def hybrid_handles(me, in_inference):
    buffer = deep_ep.HybridEPBuffer(me.group, 16, 8, 2)
    x = torch.ones(5, 16, dtype=torch.bfloat16, device=me.device)
    everywhere = torch.ones(5, 2 * me.size, dtype=torch.bool, device=me.device)
    with torch.inference_mode(in_inference):
        for permutes, field in [(False, 3), (False, 4), (True, 3), (True, 6), (True, 7)]:
            if permutes:
                rows, *_, handle = buffer.dispatch_with_permute(hidden=x, routing_map=everywhere)
            else:
                rows, *_, handle = buffer.dispatch(x, routing_map=everywhere)
            combine = buffer.combine_with_unpermute if permutes else buffer.combine
            for private in (0, 1, 5)[: 2 + permutes]:
                handle[private].fill_(1)
            assert (combine(hidden=rows, handle=handle)[0] == me.size * (1 + permutes)).all()
            if me.rank == 1:
                handle[field].zero_()
            with refused_by(me, 1, rf"handle\[{field}\] has been changed"):
                combine(hidden=rows, handle=handle)
                internals.exchange_of(buffer).check()


@pytest.mark.parametrize("in_inference", [False, True])
def test_a_change_to_a_hybrid_handle_is_refused(torch_ranks, in_inference):
    torch_ranks.run(2, hybrid_handles, in_inference)
