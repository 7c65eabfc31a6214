"""PyTorch's fills and its allocator never get ahead of a call, on whatever stream each of them runs."""

import contextlib
from unittest import mock

import pytest

from support import internals
from support.serving import HIDDEN, STYLES, Batch, serving_exchange
from support.streams import overwrite_freed_memory, side_stream

pytestmark = pytest.mark.sanitized_on_one_node


@contextlib.contextmanager
def late_fills(me):
    """Deterministic mode, in which each allocation queues a fill. A delay before each makes it land late."""
    import torch

    allocate = torch.empty_strided

    def slow_allocate(*arguments, **options):
        me.delay(0.003)
        return allocate(*arguments, **options)

    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty_strided((3,), (1,), device=me.device).isnan().all()
        with internals.with_c_functions(False), mock.patch("torch.empty_strided", slow_allocate):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def now(me):
    import torch

    return torch.cuda.current_stream().record_event() if me.on_gpu else None


class Asynchronous:
    """An exchange whose plain calls are its asynchronous ones, waited for at once."""

    def __init__(self, me, ep, after_an_event):
        self._me, self._ep, self._after_an_event = me, ep, after_an_event

    def __getattr__(self, name):
        def call(*arguments, **options):
            after = now(self._me) if self._after_an_event else None
            result, event = getattr(self._ep, f"{name}_async")(*arguments, after=after, **options)
            event.wait()
            return result

        return call if name in ("dispatch", "combine") else getattr(self._ep, name)


def every_call_under_late_fills(me, form):
    with serving_exchange(me) as ep:
        caller = ep if form == "plain" else Asynchronous(me, ep, form == "after an event")
        for stream in (contextlib.nullcontext, lambda: side_stream(me)):
            with stream():
                for batch in [Batch(me, caller, style) for style in STYLES]:
                    with late_fills(me):
                        batch.queue()
                    batch.verify()
                    rows = batch.got.host_counts or me.get(batch.got.counts).tolist()
                    assert me.get(batch.got.counts).tolist() == rows
                    assert 0 < int(batch.got.used) <= sum(rows)
                del batch


@pytest.mark.parametrize("form", ["plain", "asynchronous", "after an event"])
def test_no_fill_lands_on_an_output(torch_ranks, gpu_ranks, form):
    pool = gpu_ranks if torch_ranks.backend == "cuda" and not torch_ranks.spread else torch_ranks
    pool.run(2, every_call_under_late_fills, form)


def out_made_after_the_event(me):
    import torch

    with serving_exchange(me) as ep:
        batch = Batch(me, Asynchronous(me, ep, after_an_event=True), "expert slots")
        batch.run()  # creates the communication stream, which would outlast the delay
        with late_fills(me):
            event = now(me)
            me.delay(0.3)
            out = torch.empty((batch.style.tokens, HIDDEN), device=me.device)
            batch.out, combined = ep.combine_async(
                batch.got.rows, batch.got.route, weighted=False, out=out, after=event
            )
        combined.wait()
        batch.verify()


@pytest.mark.gpu
def test_no_fill_lands_on_an_out_that_is_younger_than_the_event(gpu_ranks):
    gpu_ranks.run(2, out_made_after_the_event)


def dropped_while_another_stream_needs_it(me, dropped):
    """Tensors are made on one stream and used in a call that is held up on another."""
    import torch

    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "hooked" if dropped == "a hook's tensors" else "rank rings")
        batch.run()
        torch.cuda.empty_cache()
        overwrite_freed_memory(me)  # loads its kernel
        batch.dispatch()
        batch.compute()
        receive = batch.send_back() if batch.style.hooked else None
        with side_stream(me):
            me.delay(0.5)
            if dropped == "inputs":
                batch.queue()
            else:
                (receive or batch.send_back())()
        del batch.inputs[1:]  # the routing; PyTorch's own addition is still to read the rows
        batch.got = receive = None
        _held = overwrite_freed_memory(me)
        torch.cuda.synchronize()
        ep.check()
        batch.verify()


@pytest.mark.gpu
@pytest.mark.parametrize("dropped", ["inputs", "a route", "a hook's tensors"])
def test_the_allocator_does_not_reuse_what_a_call_on_another_stream_needs(gpu_ranks, dropped):
    gpu_ranks.run(2, dropped_while_another_stream_needs_it, dropped)


def output_used_on_a_third_stream(me):
    import torch

    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "expert slots")
        batch.run()
        torch.cuda.empty_cache()
        overwrite_freed_memory(me)  # loads its kernel
        out, event = ep.combine_async(batch.got.rows, batch.got.route, weighted=False)
        with side_stream(me):
            event.wait()
            me.delay(0.5)
            batch.out = out.clone()
        event.wait()
        del out, event
        _held = overwrite_freed_memory(me)
        torch.cuda.synchronize()
        batch.verify()


@pytest.mark.gpu
def test_the_allocator_does_not_reuse_an_output_that_a_waiting_stream_needs(gpu_ranks):
    gpu_ranks.run(2, output_used_on_a_third_stream)


def arena_block_is_handed_out_again(me):
    import torch

    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "rank arena")
        batch.run()
        torch.ones(1, device=me.device).zero_()  # loading a kernel would wait for the other stream
        batch.dispatch()
        batch.compute()
        shape, address = batch.options["out"].shape, batch.options["out"].data_ptr()
        with side_stream(me):
            me.delay(0.5)
            batch.send_back()()
        batch.options = batch.got = None
        assert ep.empty(shape, torch.float32).zero_().data_ptr() == address
        torch.cuda.synchronize()
        batch.verify()


@pytest.mark.gpu
def test_the_arena_does_not_hand_out_a_block_ahead_of_a_call_on_another_stream(gpu_ranks):
    gpu_ranks.run(2, arena_block_is_handed_out_again)
