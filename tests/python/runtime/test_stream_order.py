"""Which stream waits for which around an asynchronous call, on PyTorch's real streams with no GPU."""

import ctypes

import pytest
import torch

import deep_ep
from support import fake_cuda, internals


def waits():
    """Since the last call: (the stream that waits, the stream on which the event was recorded)."""
    runtime = ctypes.CDLL(fake_cuda.NAME)
    count = ctypes.c_int.in_dll(runtime, "num_waits")
    log, count.value = (ctypes.c_long * (2 * count.value)).in_dll(runtime, "waits"), 0
    return list(zip(log[::2], log[1::2], strict=True))


def current():
    return torch.cuda.current_stream().cuda_stream


def as_the_native_call(scope):
    """Returns its stream, the one that it follows after each output, and the one that its output is from."""
    scope.made.append(torch.empty(4, device="cuda"))
    return scope.stream, scope.allocation_stream, current()


def fail(_):
    raise KeyError


def ferry_orders(caller, third):
    stream = internals.communication_stream()
    (own, follows, pool), event = stream.run(as_the_native_call, [], None, False)
    assert own not in (caller, third.cuda_stream)
    assert (follows, pool, current(), waits()) == (caller, caller, caller, [(own, caller)])
    event.wait()
    assert waits() == [(caller, own)]

    for after, source in ((third.record_event(), third.cuda_stream), (event, own)):
        assert stream.run(as_the_native_call, [], after, False)[0] == (own, None, own)
        assert (current(), waits()) == (caller, [(own, source)])
    torch.use_deterministic_algorithms(True)
    stream.run(lambda _: None, [], event, True)
    torch.use_deterministic_algorithms(False)
    assert waits() == [(own, own), (own, caller)]

    with pytest.raises(KeyError):
        stream.run(fail, [], third.record_event(), False)
    assert (current(), waits()[-2:]) == (caller, [(own, caller), (caller, own)])

    for overlaps, inside, expected in ((True, own, [(own, caller)]), (False, caller, [])):
        with stream.as_current([], None, overlaps) as event:
            assert (current(), waits()) == (inside, expected)
        event.wait()
        assert (current(), waits()) == (caller, [(caller, inside)])


def deep_ep_orders(caller, third):
    communication = torch.cuda.Stream()
    own = communication.cuda_stream
    with torch.cuda.stream(third):
        earlier = deep_ep.EventHandle()
    for arguments, native, before, after in [
        ((False,), (caller, None, caller), [], []),
        ((True,), (own, caller, caller), [], []),
        ((True, None, True), (own, caller, own), [], []),
        ((True, earlier), (own, None, own), [(own, third.cuda_stream)], []),
        ((False, earlier), (own, None, own), [(own, third.cuda_stream)], [(caller, own)]),
    ]:
        with internals.buffer_scope(communication) as scope:
            scope.overlap(*arguments)
            assert (as_the_native_call(scope), waits()) == (native, before), arguments
            event = scope.end(torch.empty(4, device="cuda"))
        assert (current(), waits(), event.event is not None) == (caller, after, arguments[0]), arguments
        if arguments[0]:
            event.current_stream_wait()
            assert waits() == [(caller, own)]


def on_fake_cuda():
    for caller in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(caller):
            ferry_orders(caller.cuda_stream, torch.cuda.Stream())
            deep_ep_orders(caller.cuda_stream, torch.cuda.Stream())


@pytest.mark.command
@pytest.mark.skipif(fake_cuda.real_runtime() is None, reason="this PyTorch is not built for CUDA 13")
def test_a_call_forks_from_its_callers_stream_and_joins_it(tmp_path):
    fake_cuda.run(tmp_path, on_fake_cuda)
