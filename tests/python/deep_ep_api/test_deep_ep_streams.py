"""What surrounds the calls of `deep_ep.Buffer`: names, events, streams and teardown."""

import contextlib
import functools
import gc
import hashlib
import importlib
import inspect
import itertools
import os
import random
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from deep_ep import Buffer, Config, EventHandle, EventOverlap
from support.commands import run
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened, same
from support.faults import blames
from support.streams import overwrite_freed_memory, side_stream

pytestmark = pytest.mark.sanitized_on_one_node

EVENTS = "EventHandle EventOverlap"
NATIVE = "Config EventHandle topk_idx_t"
MODULES = {
    "deep_ep.buffer": f"Buffer Config {EVENTS}",
    "deep_ep.buffers.legacy": f"Buffer Config {EVENTS}",
    "deep_ep.utils": EVENTS,
    "deep_ep.utils.event": EVENTS,
    "deep_ep.utils.envs": "get_physical_domain_size get_logical_domain_size",
    "deep_ep._C": NATIVE,
    "deep_ep_cpp": NATIVE,
}


def test_a_name_is_one_object_by_every_path():
    for module, names in MODULES.items():
        for name in names.split():
            assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name), (module, name)
    for name in ("Buffer", "is_sm90_compiled", "get_low_latency_rdma_size_hint"):
        assert getattr(sys.modules["deep_ep_cpp"], name) is getattr(deep_ep._C, name)
    assert deep_ep.utils.check_nvlink_connections is deep_ep.utils.envs.check_nvlink_connections
    assert deep_ep.utils.envs.check_torch_deterministic() is None
    assert (deep_ep.__version__, deep_ep.topk_idx_t, Buffer.is_sm90_compiled()) == ("2.1.0", torch.int64, True)
    assert isinstance(None, Config | EventOverlap | None)


STREAM_OPTIONS = "previous_event=None async_finish=False allocate_on_comm_stream=False"
SIGNATURES = {
    Buffer: "group num_nvl_bytes=0 num_rdma_bytes=0 low_latency_mode=False num_qps_per_rank=24 "
    "allow_nvlink_for_low_latency_mode=True allow_mnnvl=False use_fabric=False explicitly_destroy=False "
    "enable_shrink=False comm=None",
    Config: "num_sms=20 num_max_nvl_chunked_send_tokens=6 num_max_nvl_chunked_recv_tokens=256 "
    "num_max_rdma_chunked_send_tokens=6 num_max_rdma_chunked_recv_tokens=256",
    EventOverlap: "event=None extra_tensors=None",
    Buffer.get_low_latency_rdma_size_hint: "num_max_dispatch_tokens_per_rank hidden num_ranks num_experts",
    Buffer.get_local_buffer_tensor: "self dtype size=None offset=0 use_rdma_buffer=False",
    Buffer.get_dispatch_layout: f"self topk_idx num_experts {STREAM_OPTIONS}",
    Buffer.dispatch: "self x handle=None num_tokens_per_rank=None num_tokens_per_rdma_rank=None is_token_in_rank=None "
    "num_tokens_per_expert=None topk_idx=None topk_weights=None expert_alignment=1 num_worst_tokens=0 config=None "
    + STREAM_OPTIONS,
    Buffer.combine: f"self x handle topk_weights=None bias=None config=None {STREAM_OPTIONS}",
    Buffer.low_latency_dispatch: "self x topk_idx num_max_dispatch_tokens_per_rank num_experts "
    "cumulative_local_expert_recv_stats=None dispatch_wait_recv_cost_stats=None use_fp8=True round_scale=False "
    "use_ue8m0=False async_finish=False return_recv_hook=False",
    Buffer.low_latency_combine: "self x topk_idx topk_weights handle use_logfmt=False zero_copy=False "
    "async_finish=False return_recv_hook=False out=None combine_wait_recv_cost_stats=None",
    Buffer.clean_low_latency_buffer: "self num_max_dispatch_tokens_per_rank hidden num_experts",
    Buffer.low_latency_update_mask_buffer: "self rank_to_mask mask=False",
}


def test_signatures_have_deep_eps_positions_and_defaults_and_no_catch_all():
    for function, expected in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        words = [str(each.replace(annotation=each.empty)) for each in parameters if each.kind != each.KEYWORD_ONLY]
        assert words == expected.split()


@pytest.mark.gpu
def test_importing_events_and_hints_start_no_cuda():
    code = "import deep_ep, deep_ep_cpp, torch; B = deep_ep.Buffer; B.capture().current_stream_wait(); "
    code += "B.get_low_latency_rdma_size_hint(8, 128, 2, 4); B.get_dispatch_config(2).get_nvl_buffer_size_hint(64, 2); "
    code += "import ctypes; count = ctypes.c_int(); "
    code += "print(torch.cuda.is_initialized(), ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(count)))"
    not_initialised = 3
    assert run(sys.executable, "-c", code).stdout.split() == ["False", str(not_initialised)]


def test_size_hints_are_multiples_of_128_that_never_fall():
    sizes = [(1, 2, 128, 129), (7, 128, 2040, 2048, 7168), (1, 3, 8, 32, 33, 160), (1, 8, 33, 256, 4096)]
    hints = np.reshape(
        list(itertools.starmap(Buffer.get_low_latency_rdma_size_hint, itertools.product(*sizes))), list(map(len, sizes))
    )
    assert (hints > 0).all()
    assert (hints % 128 == 0).all()
    for axis in range(hints.ndim):
        assert (np.diff(hints, axis=axis) >= 0).all(), f"it falls as argument {axis} grows"
    for ranks, config in itertools.product((1, 3, 8, 16), (Buffer.get_dispatch_config, Buffer.get_combine_config)):
        nvl, rdma = (
            config(ranks).get_nvl_buffer_size_hint(14, ranks),
            config(ranks).get_rdma_buffer_size_hint(14, ranks),
        )
        assert (nvl > 0, nvl % 128, rdma > 0, rdma % 128) == (True, 0, ranks > 8, 0)


def test_num_sms_is_class_wide_and_even():
    assert Buffer.num_sms == 20
    with mock.patch.object(Buffer, "num_sms", 20):
        Buffer.set_num_sms(8)
        with pytest.raises(RuntimeError, match="new_num_sms is 7"):
            Buffer.set_num_sms(7)
        assert Buffer.num_sms == 8


def test_an_event_overlap_waits_then_runs_its_hook_once_and_may_release_its_event():
    seen = mock.Mock()
    event = EventOverlap(seen.event, ["kept"])
    event.register_hook_after_wait(seen.hook)
    with pytest.raises(AssertionError, match="has a hook already"):
        event.register_hook_after_wait(print)
    with event as entered:
        assert (entered, event.extra_tensors, seen.mock_calls) == (event, ["kept"], [])
    event.current_stream_wait()
    with event(release_handle=True):
        pass
    with event:
        pass
    wait = "event.current_stream_wait"
    assert [call[0] for call in seen.mock_calls] == [wait, "hook", wait, wait]
    assert (event.event, event.hook_after_wait) == (None, None)
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()


def housekeeping(me):
    with pytest.raises(ValueError, match="group is None"):
        Buffer(None)
    with blames(ferry.Mismatch, [1], "disagree on low_latency_mode"):
        Buffer(me.group, low_latency_mode=me.rank == 1)
    with blames(ferry.PeerRefused if me.rank else ferry.InvalidValue, [0], "num_rdma_bytes"):
        Buffer(me.group, 0, 128 if me.rank else -1, True)

    echoed = {"num_nvl_bytes": 1001, "num_rdma_bytes": 77, "low_latency_mode": False, "explicitly_destroy": True}
    with opened(Buffer(me.group, **echoed, allow_nvlink_for_normal_mode=False, use_fabric=True)) as buffer:
        echoed |= {"group": me.group, "rank": me.rank, "group_size": me.size, "enable_shrink": False}
        assert {name: getattr(buffer, name) for name in echoed} == echoed
        batch, runtime = NormalBatch(me).run(buffer), buffer.runtime
        assert isinstance(runtime, deep_ep._C.Buffer)
        assert (runtime.is_available(), runtime.get_num_rdma_ranks(), runtime.get_rdma_rank()) == (True, 1, 0)
        if me.on_gpu:
            assert runtime.get_local_device_id() == torch.cuda.current_device()
            assert buffer.get_comm_stream() == buffer.get_comm_stream() != torch.cuda.current_stream()
            assert buffer.get_comm_stream().priority < 0

        raw = buffer.get_local_buffer_tensor(torch.uint8).zero_()
        assert buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), offset=8).fill_(-1).shape == (2, 3)
        same(me, "the raw buffer", raw, np.repeat(np.uint8([0, 255, 0]), [8, 24, 969]))
        assert buffer.get_local_buffer_tensor(torch.int16, use_rdma_buffer=True).shape == (38,)
        with pytest.raises(RuntimeError, match="1001 bytes"):
            buffer.get_local_buffer_tensor(torch.int32, torch.Size([250]), offset=4)

        for asynchronous in (False, True):
            for call, none in [(batch.lay_out, None), (batch.dispatch, EventOverlap()), (batch.combine, object())]:
                event = call(buffer, async_finish=asynchronous, previous_event=none)
                with event:
                    assert type(event) is EventOverlap
                    assert isinstance(event.event, EventHandle) if asynchronous else event.event is None
            batch.verify()


def test_a_buffer_echoes_its_settings_lends_scratch_memory_and_returns_events(torch_ranks):
    torch_ranks.run(3, housekeeping)


def stream_options(form, event=None):
    options = {"async_finish": "async" in form, "allocate_on_comm_stream": "own pool" in form}
    if "event" in form:
        options["previous_event"] = event if event and event.event else Buffer.capture()
    return options


def queue_normal(buffer, batch, form):
    """As Megatron does, with a cached dispatch at the end. Nothing but the first dispatch makes the host wait."""
    options = functools.partial(stream_options, form)
    with batch.dispatch(buffer, **options(batch.lay_out(buffer, **options()))):
        pass
    with batch.combine(buffer, **options()):
        pass
    batch.again, *_, event = buffer.dispatch(batch.x, batch.handle, **options())
    with event:
        pass


def verify_normal(batch):
    batch.verify_layout()
    batch.verify()
    same(batch.me, "recv_x along the handle", batch.again, batch.received(batch.all_x))


NORMAL_FORMS = ["plain", "async", "event", "async, event", "async, event, own pool", "async, own pool"]
LOW_LATENCY_FORMS = [{}, {"async_finish": True}, {"return_recv_hook": True}]


def under_random_delays(me):
    """Batches are queued back to back, and looked at only afterwards."""
    hashes = []
    with opened(low_latency_buffer(me)) as buffer:
        normal = [NormalBatch(me, seed, tokens=(30, 17, 9), topk=5) for seed in range(len(NORMAL_FORMS))]
        padded = [LowLatencyBatch(me, seed, tokens=(8, 3, 6)) for seed in range(len(NORMAL_FORMS))]
        for repeat in range(4):
            rng = random.Random(100 * repeat + me.rank)

            def delayed(method, *arguments, rng=rng, **options):
                me.delay(rng.choice([0, 0, 0.0005, 0.002]))
                return method(*arguments, **options)

            names = "get_dispatch_layout", "dispatch", "combine", "low_latency_dispatch", "low_latency_combine"
            slow = SimpleNamespace(**{name: functools.partial(delayed, getattr(buffer, name)) for name in names})
            for turn, (first, second) in enumerate(zip(normal, padded, strict=True), repeat):
                second.dispatch(slow, "fp8", **LOW_LATENCY_FORMS[turn % 3])
                queue_normal(slow, first, NORMAL_FORMS[turn % len(NORMAL_FORMS)])
                second.finish()
                second.combine(slow, **LOW_LATENCY_FORMS[turn % 3])
                second.finish()
            digest = hashlib.sha256()
            for first, second in zip(normal, padded, strict=True):
                tokens = [second.handle[0][index, :count] for index, count in enumerate(second.counts)]
                for tensor in (
                    *first.got,
                    first.again,
                    first.combined,
                    first.combined_weights,
                    *tokens,
                    second.combined,
                ):
                    digest.update(me.get(tensor).tobytes())
            hashes.append(digest.hexdigest())
        assert len(set(hashes)) == 1
        for first, second in zip(normal, padded, strict=True):
            verify_normal(first)
            second.verify()


def test_results_have_the_same_bits_in_the_same_order_whatever_the_timing(torch_ranks):
    torch_ranks.run(3, under_random_delays)


def on_another_thread(me):
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me).run(buffer)
        if me.rank == 1:
            me.barrier()
            queue_normal(buffer, batch, "async, event")
        else:
            # The peer calls only after this thread has run, which it cannot while the other holds the interpreter.
            has_begun = threading.Event()

            def backward():
                if me.on_gpu:
                    torch.cuda.set_device(me.device)
                has_begun.set()
                queue_normal(buffer, batch, "async, event")

            thread = threading.Thread(target=backward)
            thread.start()
            has_begun.wait()
            thread.join(0.05)
            me.barrier()
            thread.join()
        verify_normal(batch)


def test_another_thread_may_make_the_calls_and_does_not_hold_the_interpreter_while_it_waits(torch_ranks):
    torch_ranks.run(2, on_another_thread)


@contextlib.contextmanager
def late_fills(me):
    """Deterministic mode, in which each allocation queues a fill. On a GPU a delay before each makes it land late."""

    def slowly(allocate):
        def call(*arguments, **options):
            if me.on_gpu:
                me.delay(0.002)
            return allocate(*arguments, **options)

        return call

    # The public switch would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert torch.empty(3, dtype=torch.float32, device=me.device).isnan().all()
        with mock.patch.multiple(torch, empty=slowly(torch.empty), empty_strided=slowly(torch.empty_strided)):
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def under_late_fills(me):
    with opened(low_latency_buffer(me)) as buffer:
        for stream in (contextlib.nullcontext, lambda: side_stream(me)):
            with stream():
                for seed, form in enumerate(NORMAL_FORMS):
                    batch = NormalBatch(me, seed, tokens=(19, 26))
                    with late_fills(me):
                        queue_normal(buffer, batch, form)
                    verify_normal(batch)
                for seed, (cast, form) in enumerate(itertools.product((None, "fp8"), LOW_LATENCY_FORMS)):
                    batch = LowLatencyBatch(me, seed, tokens=(7, 8))
                    with late_fills(me):
                        batch.queue(buffer, cast, **form)
                    batch.verify()


def test_no_fill_of_deterministic_mode_lands_on_an_output(torch_ranks, gpu_ranks):
    (gpu_ranks if torch_ranks.backend == "cuda" and not torch_ranks.spread else torch_ranks).run(2, under_late_fills)


def written_late(me, *tensors):
    """Spoils the tensors, and queues their repair behind a delay."""
    copies = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()
    torch.cuda.synchronize()
    me.delay(0.05)
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def late_inputs_and_late_peers(me):
    """Rank 0's inputs are late, and so rank 1's outputs are. Both read their outputs at once, on their own stream."""
    with opened(low_latency_buffer(me)) as buffer:
        for seed, form in enumerate(NORMAL_FORMS * 2):  # the first turn loads the kernels
            batch = NormalBatch(me, seed, tokens=(19, 26))
            if me.rank == 0:
                written_late(me, batch.x, *batch.topk.values())
            with batch.dispatch(buffer, **stream_options(form, batch.lay_out(buffer, **stream_options(form)))):
                pass
            batch.verify_dispatch()
            if me.rank == 0:
                written_late(me, batch.answers, batch.gradients)
            with batch.combine(buffer, **stream_options(form)):
                pass
            batch.verify_combine()
        for seed, form in enumerate(LOW_LATENCY_FORMS * 2):
            batch = LowLatencyBatch(me, seed, tokens=(7, 8))
            if me.rank == 0:
                written_late(me, batch.x, batch.ids)
            batch.dispatch(buffer, **form)
            batch.finish()
            batch.verify_dispatch()
            if me.rank == 0:
                written_late(me, batch.answers, batch.weights)
            batch.combine(buffer, **form)
            batch.finish()
            batch.verify_combine()


@pytest.mark.gpu
def test_a_call_follows_its_inputs_and_the_callers_stream_follows_the_call(gpu_ranks):
    gpu_ranks.run(2, late_inputs_and_late_peers)


def dropped_inputs(me):
    """The communication stream is held up while the caller lets go of the inputs and takes their memory again."""

    def let_go(batch, names, resizes):
        for name in names:
            held = getattr(batch, name)
            tensors = held.values() if isinstance(held, dict) else held if isinstance(held, tuple) else [held]
            for tensor in tensors:
                if resizes and tensor is not None:
                    tensor.untyped_storage().resize_(0)
            setattr(batch, name, None)

    def held_up(call, batch, names, resizes=False):
        torch.cuda.synchronize()
        with torch.cuda.stream(buffer.get_comm_stream()):
            me.delay(0.15)
        event = call()
        let_go(batch, names, resizes)
        _taken = overwrite_freed_memory(me)
        (event or batch.event).current_stream_wait()
        torch.cuda.synchronize()

    with opened(low_latency_buffer(me)) as buffer:
        NormalBatch(me).run(buffer)
        torch.cuda.empty_cache()
        overwrite_freed_memory(me)  # loads its kernel
        for resizes, captures in itertools.product((False, True), repeat=2):
            batch = NormalBatch(me, tokens=(19, 26))
            batch.give_room(64)

            def call(method, captures=captures, **options):
                event = buffer.capture() if captures else None
                return lambda: method(
                    buffer, previous_event=event, async_finish=True, allocate_on_comm_stream=captures, **options
                )

            held_up(call(batch.dispatch, num_worst_tokens=64), batch, ["x", "topk", "layout"], resizes)
            batch.verify_dispatch(64)
            held_up(call(batch.combine), batch, ["answers", "gradients", "handle"], resizes)
            batch.verify_combine()

        batch = LowLatencyBatch(me, tokens=(7, 8))
        held_up(lambda: batch.dispatch(buffer, async_finish=True), batch, ["x"])
        batch.verify_dispatch()
        held_up(lambda: batch.combine(buffer, async_finish=True), batch, ["answers", "ids", "weights", "handle"])
        batch.verify_combine()


@pytest.mark.gpu
def test_inputs_may_be_dropped_or_resized_to_nothing_after_an_asynchronous_call(gpu_ranks):
    gpu_ranks.run(2, dropped_inputs)


def output_dropped_early(me):
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(19, 26))
        queue_normal(buffer, batch, "async, event, own pool")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        overwrite_freed_memory(me)  # loads its kernel
        copy = batch.combined.clone()
        copy.zero_()
        me.delay(0.3)
        copy.copy_(batch.combined)
        batch.combined = copy
        with torch.cuda.stream(buffer.get_comm_stream()):
            _taken = overwrite_freed_memory(me)
        torch.cuda.synchronize()
        batch.verify_combine()


@pytest.mark.gpu
def test_the_communication_stream_does_not_reuse_an_output_that_the_caller_still_reads(gpu_ranks):
    gpu_ranks.run(2, output_dropped_early)


def overlaps_later_work(me):
    """The caller's stream is held by another buffer's combine, whose signal is set only after the calls have ended."""
    alone = me.among([me.rank])
    alone.device = me.device
    torch.cuda.set_device(me.device)
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="10"):  # ends the test if the calls do wait
        other = low_latency_buffer(alone)
    with opened(Buffer(me.group)) as buffer, opened(other):
        batch, blocker = NormalBatch(me, tokens=(19, 26)), LowLatencyBatch(alone, topk=2).run(other)
        queue_normal(buffer, batch, "async, event, own pool")  # fills the allocator's pools
        batch.got = batch.combined = batch.combined_weights = batch.again = batch.handle = None
        signals = torch.zeros(blocker.local, dtype=torch.int32, device=me.device)
        signals.fill_(0)  # loads its kernel
        torch.cuda.synchronize()
        me.barrier()

        event = buffer.capture()
        blocker.combine(other, overlap=True, src_signals=signals, src_signal_expect_value=1, num_sms=1)
        blocked = torch.cuda.current_stream().record_event()
        options = {"async_finish": True, "allocate_on_comm_stream": True}
        event = batch.lay_out(buffer, previous_event=event, **options)
        event = batch.dispatch(buffer, previous_event=event, **options)
        batch.combine(buffer, previous_event=event, **options)
        buffer.get_comm_stream().synchronize()
        assert not blocked.query()
        with torch.cuda.stream(buffer.get_comm_stream()):
            signals.fill_(1)
        torch.cuda.synchronize()
        batch.verify()
        blocker.verify_combine()


@pytest.mark.gpu
def test_a_call_after_previous_event_does_not_wait_for_later_work(gpu_ranks):
    gpu_ranks.run(2, overlaps_later_work)


def first_to_end(me):
    """On a GPU the first rank's last calls are still queued as it ends. On CPUs only the hook lets it get ahead."""
    for first, ending in enumerate(["destroy", "drop", "cycle"]):
        buffer = low_latency_buffer(me, explicitly_destroy=ending == "cycle")
        normal, padded = NormalBatch(me, first), LowLatencyBatch(me, first, tokens=(7, 8))
        padded.dispatch(buffer)
        lent = buffer.get_next_low_latency_combine_buffer(padded.handle).copy_(padded.answers)
        scratch = buffer.get_local_buffer_tensor(torch.int32).fill_(3)
        if me.rank != first:
            me.delay(0.02)
        queue_normal(buffer, normal, "async, event")
        padded.combine(buffer, zero_copy=True, return_recv_hook=True)
        if me.rank == first:
            padded.finish()
            if ending == "destroy":
                buffer.destroy()
            gone, buffer.itself = weakref.ref(buffer), buffer if ending == "cycle" else None
            buffer = None
            if ending == "cycle":
                gc.collect()
            assert gone() is None
        me.barrier()
        if me.rank != first:
            padded.finish()
            with fails(me, buffer, ferry.PeerLost, "which closed", [first]):
                normal.dispatch(buffer)
            with fails(me, buffer, ferry.PeerLost, "which closed", [first]):
                LowLatencyBatch(me).dispatch(buffer)
        me.barrier()
        if me.rank != first:
            for _ in range(2):
                buffer.destroy()
            assert buffer.runtime is None
            for batch in (NormalBatch(me), LowLatencyBatch(me)):
                with pytest.raises(RuntimeError, match="the buffer is closed"):
                    batch.dispatch(buffer)
        verify_normal(normal)
        padded.verify()
        same(me, "the zero-copy buffer", lent, me.get(padded.answers))
        assert scratch[-1].item() == 3


def test_a_rank_may_destroy_or_drop_its_buffer_first_and_tensors_outlive_it(torch_ranks):
    torch_ranks.run(3, first_to_end)


def replaced_as_megatron_does(me):
    batch, buffer = NormalBatch(me), Buffer(me.group, 128)
    batch.dispatch(buffer, async_finish=True).current_stream_wait()
    old, buffer = weakref.ref(buffer), Buffer(me.group, 256)
    assert old() is None
    with opened(buffer):
        batch.combine(buffer)
        batch.verify()


def test_a_handle_outlives_a_buffer_that_is_replaced_with_no_destroy(torch_ranks):
    torch_ranks.run(3, replaced_as_megatron_does)
